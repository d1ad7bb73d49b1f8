// Makes the Plan, from the real lengths. Every CTA makes the same one for itself, on its math
// warps, with a thread for each job, unless an earlier launch has saved it.
#pragma once
#include "hopper/prefill/last_wave.cuh"
#include "hopper/prefill/survey.cuh"

namespace prefill {

// Calls visit(window, job) on whole warps.
template <class Visit>
__device__ inline void for_each_window(const Params& p, const Plan& plan, Visit visit) {
#pragma unroll 1
  for (int window = math_warp_index(); window * 32 < num_jobs(p, plan); window += kMathWarps) {
    visit(window, job_in_window(p, plan, window));
  }
}

// One warp waits for each result, so the reductions go together, with no branch between them.
__device__ inline void add_window(const Params& p, Plan& plan, int window, const Job& job) {
  // The sum stays in range, and a job this large evens out by itself.
  const float most_cost = 2e9f * fast_reciprocal(2 * p.batch_size);
  const int splits = job.splits(p, plan), tiles = job.work_tiles(p) * splits;
  const int cost = fminf(static_cast<float>(tiles) * (job.mean_tiles(p) + kStartCost), most_cost);
  const int longest = tiles > 0 ? job.most_tiles(p) : 0, records = job.own_records(splits);
  const auto sum = [](bool counts, int value) {
    return __reduce_add_sync(kAllLanes, counts ? value : 0);
  };
  const auto most = [](bool counts, int value) {
    return __reduce_max_sync(kAllLanes, counts ? value : 0);
  };
  Load loads[kKinds];
#pragma unroll
  for (int kind = 0; kind < kKinds; ++kind) {
    const bool counts = job.kind(p) == kind;
    loads[kind] = {sum(counts, tiles), sum(counts, cost), most(counts, longest),
                   most(counts && job.is_group, longest)};
  }
  const uint32_t classes = __reduce_or_sync(kAllLanes, job.class_bit(p, splits));
  const int pieces = sum(records > 0 || job.is_group, tiles * cluster_size());
  const int group_splits = most(job.is_group, splits), all_records = sum(true, records);
  const int tokens = sum(records > 0, job.query.length);
  const int depth = min(job.mean_tiles(p), 1 << 20) * kMostSplitRequests + job.request;
  const int deepest = most(tiles > 0 && job.kind(p) == kFull, depth);
  if (elect_one()) {
    Tally& tally = plan.tally;
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
      atomicAdd(&tally.loads[kind].tiles, loads[kind].tiles);
      atomicAdd(&tally.loads[kind].cost, loads[kind].cost);
      atomicMax(&tally.loads[kind].longest, loads[kind].longest);
      atomicMax(&tally.loads[kind].longest_group, loads[kind].longest_group);
    }
    atomicOr(&tally.window_classes[window % 32], classes);
    atomicAdd(&tally.pieces, pieces);
    atomicMax(&tally.group_splits, group_splits);
    atomicMax(&tally.deepest, deepest);
    atomicAdd(&tally.window_records[window % 32], all_records);
    atomicAdd(&tally.window_tokens[window % 32], tokens);
  }
  __syncwarp();
}

// How many clusters the thin work would keep busy for as long as the rest takes the others.
__device__ inline int thin_share(const Params& p, const Tally& tally) {
  const float thin = p.thin_cost * tally.loads[kThin].cost, all = thin + tally.loads[kFull].cost;
  return min(__float2int_ru(num_clusters() * thin * fast_reciprocal(all + 1)), num_clusters());
}

// Returns whether any keys are to be cut.
__device__ inline bool choose_densities(const Params& p, Shared& smem) {
  Plan& plan = smem.plan;
  const int thin_clusters = thin_share(p, plan.tally);
  const int full_clusters = max(num_clusters() - min(thin_clusters, p.saturating_clusters), 1);
  const auto choice_for = [&](int kind) {
    return SplitChoice(plan.tally.loads[kind], kind, kind == kThin ? thin_clusters : full_clusters,
                       kind == kThin ? p.saturating_clusters : full_clusters,
                       kind == kThin && 4 * thin_clusters < 3 * num_clusters());
  };
  const bool may_cut_full = choice_for(kFull).is_open();
  if (!may_cut_full && !choice_for(kThin).is_open()) return false;

  // Sums of floats go in a fixed order, so that every CTA and every run agrees.
  using Outcomes = Outcome[kKinds][kMathWarps][32];
  static_assert(sizeof(Outcomes) <= sizeof(smem.output) - sizeof(WarpOutput));
  auto& outcomes = reinterpret_cast<Outcomes&>(smem.output[1]);
  const int warps = min((num_jobs(p, plan) + 31) / 32, kMathWarps);
  int room = p.num_records - 2 * plan.shared_tokens;
  float densities[kKinds] = {};
#pragma unroll 1
  for (int kind = kKinds - 1; kind >= 0; --kind) {
    const SplitChoice choice = choice_for(kind);
    if (!choice.is_open()) continue;
    Outcome sum = {};
    for_each_window(p, plan, [&](int, const Job& job) { choice.add(p, job, sum); });
    outcomes[kind][planner_index() / 32][lane_index()] = sum;
    sync_planners();
    sum = {};
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) sum.add(outcomes[kind][warp][lane_index()]);
    const int kept = kind == kThin && may_cut_full ? room / 2 : 0;
    room -= kept;
    const float density = choice.best(plan, sum, room);
    room += kept;
    (kind == kThin ? densities[kThin] : densities[kFull]) = density;
  }
  sync_planners();
  if (densities[kThin] == 0 && densities[kFull] == 0) return false;
  if (planner_index() < kKinds)
    plan.density[planner_index()] = planner_index() ? densities[1] : densities[0];
  if (planner_index() == 0) plan.thin_share = thin_clusters;
  __syncwarp();
  return true;
}

// Full work tiles are long, so they get as many clusters as make their last wave a whole one.
__device__ inline int left_by_whole_waves(int full_tiles, int share) {
  const float waves = full_tiles * fast_reciprocal(max(num_clusters() - share, 1));
  if (waves < 1) return share;
  // With none to spare, one slow cluster would start another wave.
  const int needed = __float2int_ru(1.04f * full_tiles * fast_reciprocal(floorf(waves + 0.35f)));
  return 2 * (num_clusters() - needed) >= share ? num_clusters() - needed : share;
}

// How many clusters start on thin work. Thin tiles that cannot be cut must start early.
__device__ inline int thin_clusters_of(const Params& p, const Plan& plan) {
  const int thin_tiles = plan.tally.loads[kThin].tiles, full_tiles = plan.tally.loads[kFull].tiles;
  if (thin_tiles == 0 || full_tiles == 0) return min(thin_tiles, num_clusters());
  const bool is_cut = plan.density[kThin] + plan.density[kFull] > 0;
  const int share =
      p.num_records == 0
          ? num_clusters()
          : left_by_whole_waves(full_tiles, is_cut ? plan.thin_share : thin_share(p, plan.tally));
  const int most = min(p.saturating_clusters, num_clusters() - 1);
  return min(max(min(share, most), num_clusters() - full_tiles), thin_tiles);
}

// The jobs are counted again once they are cut.
__device__ inline void divide_work(const Params& p, Shared& smem) {
  Plan& plan = smem.plan;
  clear<Division>(plan);
#pragma unroll 1
  for (bool may_cut = p.num_records > 0;; may_cut = false) {
    sync_planners();
    for_each_window(p, plan, [&](int window, const Job& job) { add_window(p, plan, window, job); });
    sync_planners();
    if (!may_cut || !(cut_last_wave(p, plan) || choose_densities(p, smem))) break;
    clear(plan.tally);
  }
  const int thin_clusters = thin_clusters_of(p, plan);
  if (planner_index() == 0) plan.thin_clusters = thin_clusters;
  __syncwarp();
  if (saves_schedule(p) && blockIdx.x == 0 && math_warp_index() == 0)
    schedule_of(p).division.store(0, plan, plan.fingerprint);
}

// A launch prefetches only the first 64 KB of its code, and any other instruction may come from
// DRAM. So what most launches skip is out of line, where the params are slow to read unless copied.
__device__ __noinline__ void complete_plan(bool searches) {
  Shared& smem = dynamic_shared<Shared>();
  const Params& p = survey_of(smem).params;
  if (kSharesPrefixes && searches) {
    get_shared_prefixes(p, smem);
    sync_planners();
  }
  if (!saves_schedule(p) || smem.plan.fingerprint != smem.plan.saved_for) divide_work(p, smem);
}

__device__ inline void make_plan(const Params& p, Shared& smem) {
  Plan& plan = smem.plan;
  const bool recalls = saves_schedule(p) && math_warp_index() == kMathWarps - 1;
  const auto saved = recalls ? schedule_of(p).division.load() : SavedDivision::Copy{};
  survey_batch(p, smem);
  wait_for_cluster();
  barrier_arrive(smem.has_survey);
  if (recalls) {
    const uint64_t saved_for = saved.open(0, plan);
    if (lane_index() == 0) plan.saved_for = saved_for;
  }
  __syncwarp();
  barrier_wait_watched(smem.has_survey, 0);
  const int repeats = keys_seen_twice(survey_of(smem));
  const uint64_t fingerprint = fingerprint_of(survey_of(smem));
  if (planner_index() == 0) {
    plan.fingerprint = fingerprint;
    plan.keys_seen_twice = repeats;
    plan.num_groups = plan.shared_tokens = 0;
  }
  __syncwarp();
  sync_planners();
  const bool searches = p.num_records > 0 && looks_shared(p, repeats);
  if (searches || !saves_schedule(p) || fingerprint != plan.saved_for) {
    static_assert(sizeof(p) / 4 <= 32 * kMathWarps);
    if (planner_index() < sizeof(p) / 4) {
      reinterpret_cast<int*>(&survey_of(smem).params)[planner_index()] =
          reinterpret_cast<const int*>(&p)[planner_index()];
    }
    sync_planners();
    complete_plan(searches);
    sync_planners();  // before any output overwrites the params
  }
  barrier_arrive(smem.has_plan);
}

}  // namespace prefill
