// Makes the Plan, from the real lengths. Every CTA makes the same one for itself, before its warps
// take up their roles, with a thread for each job.
#pragma once
#include "hopper/prefill/prefixes.cuh"
#include "hopper/prefill/splits.cuh"

namespace prefill {

// Calls visit(window, job) on whole warps.
template <class Visit>
__device__ inline void for_each_window(const Params& p, const Plan& plan, Visit visit) {
#pragma unroll 1
  for (int window = warp_index(); window * 32 < p.batch_size + plan.num_groups;
       window += kPlannerWarps) {
    visit(window, Job(p, plan, window * 32 + lane_index()));
  }
}

__device__ inline void add_window(const Params& p, Plan& plan, int window, const Job& job) {
  // The sum stays in range, and a job this large evens out by itself.
  const float most_cost = 2e9f * fast_reciprocal(2 * p.batch_size);
  Tally& tally = plan.tally;
  const bool leads = lane_index() == 0;
  const auto add = [&](int& total, int value) {
    const int sum = __reduce_add_sync(kAllLanes, value);
    if (leads && sum) atomicAdd(&total, sum);
  };
  const auto raise = [&](int& most, int value) {
    const int largest = __reduce_max_sync(kAllLanes, value);
    if (leads && largest) atomicMax(&most, largest);
  };
  const int splits = job.splits(p, plan), tiles = job.token_tiles(p) * p.head_tiles * splits;
  const float cost = fminf(static_cast<float>(tiles) * (job.mean_tiles(p) + kStartCost), most_cost);
#pragma unroll 1
  for (int kind = 0; kind < kKinds; ++kind) {
    const bool counts = tiles > 0 && job.kind(p) == kind;
    if (!__any_sync(kAllLanes, counts)) continue;
    Load& load = tally.loads[kind];
    add(load.tiles, counts ? tiles : 0);
    add(load.cost, counts ? cost : 0);
    raise(load.longest, counts ? job.most_tiles(p) : 0);
    raise(load.longest_group, counts && job.is_group ? job.most_tiles(p) : 0);
  }
  const uint32_t classes = __reduce_or_sync(kAllLanes, job.class_bit(p, splits));
  if (leads) atomicOr(&tally.window_classes[window % 32], classes);
  const int records = job.own_records(splits);
  if (!__any_sync(kAllLanes, records > 0 || job.is_group)) return;
  add(tally.pieces, records > 0 || job.is_group ? tiles * cluster_size() : 0);
  raise(tally.group_splits, job.is_group ? splits : 0);
  add(tally.window_records[window % 32], records);
  add(tally.window_tokens[window % 32], records > 0 ? job.query.length : 0);
}

// How many clusters the thin work would keep busy for as long as the rest takes the others.
__device__ inline int thin_share(const Tally& tally) {
  const float thin = tally.loads[kThin].cost, all = thin + tally.loads[kFull].cost;
  return min(__float2int_ru(num_clusters() * thin * fast_reciprocal(all + 1)), num_clusters());
}

// Returns whether any keys are to be cut, and then leaves the tally empty.
__device__ inline bool choose_densities(const Params& p, Shared& smem) {
  Plan& plan = smem.plan;
  const int thin_clusters = thin_share(plan.tally);
  const int full_clusters = max(num_clusters() - min(thin_clusters, p.saturating_clusters), 1);
  const auto choice_for = [&](int kind) {
    return SplitChoice(plan.tally.loads[kind], kind, kind == kThin ? thin_clusters : full_clusters,
                       kind == kThin ? p.saturating_clusters : full_clusters);
  };
  const bool may_cut_full = choice_for(kFull).is_open();
  if (!may_cut_full && !choice_for(kThin).is_open()) return false;

  // Sums of floats go in a fixed order, so that every CTA and every run agrees.
  using Outcomes = Outcome[kKinds][kPlannerWarps][32];
  static_assert(sizeof(Outcomes) <= sizeof(smem.output));
  auto& outcomes = reinterpret_cast<Outcomes&>(smem.output);
  const int warps = min((p.batch_size + plan.num_groups + 31) / 32, kPlannerWarps);
  int room = p.num_records - 2 * plan.shared_tokens;
  float densities[kKinds] = {};
#pragma unroll 1
  for (int kind = kKinds - 1; kind >= 0; --kind) {
    const SplitChoice choice = choice_for(kind);
    if (!choice.is_open()) continue;
    Outcome sum = {};
    for_each_window(p, plan, [&](int, const Job& job) { choice.add(p, job, sum); });
    outcomes[kind][threadIdx.x / 32][lane_index()] = sum;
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
  if (threadIdx.x < kKinds) plan.density[threadIdx.x] = threadIdx.x ? densities[1] : densities[0];
  if (threadIdx.x == 0) plan.thin_share = thin_clusters;
  clear(plan.tally);
  sync_planners();
  return true;
}

// `smem.plan` starts as zeros.
__device__ inline void make_plan(const Params& p, Shared& smem) {
  if (kSharesPrefixes && p.finds_prefixes) get_shared_prefixes(p, smem);
  Plan& plan = smem.plan;
#pragma unroll 1
  for (bool is_cut = false;; is_cut = true) {
    for_each_window(p, plan, [&](int window, const Job& job) { add_window(p, plan, window, job); });
    sync_planners();
    if (is_cut || p.num_records == 0 || !choose_densities(p, smem)) return;
  }
}

// How many clusters start on thin work. Thin tiles that cannot be cut must start early.
__device__ inline int thin_clusters_of(const Params& p, const Plan& plan) {
  const int share = plan.density[kThin] + plan.density[kFull] > 0 ? plan.thin_share
                    : p.num_records > 0                           ? thin_share(plan.tally)
                                                                  : num_clusters();
  const int spare = num_clusters() - plan.tally.loads[kFull].tiles;
  const int most = min(p.saturating_clusters, num_clusters() - 1);
  return min(max(min(share, most), spare), plan.tally.loads[kThin].tiles);
}

}  // namespace prefill
