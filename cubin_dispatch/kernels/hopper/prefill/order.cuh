// The order of the work, so that the last tiles are short and K and V are reused from L2.
//
// Each kind of work has its own order. Jobs go longest piece first, in classes a factor of two
// apart. A job's heads go in sections whose K and V fit in L2, and a section's tokens from the
// last, which see the most keys.
#pragma once
#include "common/page_table.cuh"
#include "common/scales.cuh"
#include "hopper/prefill/custom_mask.cuh"
#include "hopper/prefill/job.cuh"

namespace prefill {

// Runs on one whole warp. One kind's work indices must come together, and must not decrease.
class WorkOrder {
 public:
  // A guess puts the kinds in one order, thin first. It needs no tally, but a batch of one window.
  static constexpr int kGuess = -1;

  __device__ WorkOrder(const Params& params, const Shared& shared) : p(params), smem(shared) {}

  // Writes the work for `work_index`, if there is that much.
  __device__ bool find(int kind, int work_index, WorkTile& work) {
    const bool guesses = kind == kGuess;
    const Plan& plan = smem.plan;
    const Cuts& cuts = guesses ? smem.no_cuts : plan;
    if (guesses) {
      classes = ~0u;
    } else if (const uint32_t of_kind = 0xffffu << 16 * kind; !(classes & of_kind)) {
      classes = of_kind & __reduce_or_sync(kAllLanes, plan.tally.window_classes[lane_index()]);
      window = passed = 0;
    }
    while (classes) {
      uint32_t longest = 0x80000000u >> __clz(classes);
      if (guesses || plan.tally.window_classes[window % 32] & longest) {
        const Job job(p, cuts, window * 32 + lane_index());
        const int splits = job.splits(p, cuts);
        const uint32_t its_class = job.class_bit(p, splits);
        const int its_work = job.work_tiles(p) * splits;
        if (guesses) {
          classes &= __reduce_or_sync(kAllLanes, its_class);
          if (!classes) break;
          longest = 0x80000000u >> __clz(classes);
        }
        const int amount = its_class == longest ? its_work : 0;
        const int end = passed + inclusive_sum(amount);
        const bool holds = end - amount <= work_index && work_index < end;
        if (__any_sync(kAllLanes, holds)) {
          const int records = job.own_records(splits);
          if (holds) describe(cuts, job, splits, work_index - (end - amount), work);
          if (__any_sync(kAllLanes, holds && records > 0)) {
            const int first = first_record(plan, window, records);
            if (holds) work.first_record += first;
          }
          if (guesses) classes = 0;
          return true;
        }
        passed = __shfl_sync(kAllLanes, end, 31);
      }
      if (++window * 32 >= p.batch_size + cuts.num_groups) {
        window = 0;
        classes ^= longest;
      }
    }
    return false;
  }

 private:
  const Params& p;
  const Shared& smem;
  uint32_t classes = 0;  // those not yet passed
  uint32_t window = 0;   // of the 32 jobs that the lanes look at
  int passed = 0;        // work before them

  // What all work tiles of a job have in common.
  __device__ void describe_job(const Job& job, WorkTile& work) const {
    work.request = job.request;
    work.kv_start = job.keys.start;
    work.live = job.live(p);
    work.is_group = job.is_group;
    work.sharers = job.pairs_heads(p) ? 1 : cluster_size();
    bool is_corrupt = job.corrupt;
    if (p.q_offsets && !job.is_group) {
      is_corrupt |= is_cut_short(p, job.query.start, p.q_offsets[job.request + 1]);
    }
    if (p.page_offsets) {
      const Entries entries(p, job.request);
      work.kv_start = entries.first;
      is_corrupt |= job.keys.length > int64_t{entries.count} * p.tokens_per_page;
    }
    work.corrupt = is_corrupt;
  }

  __device__ void describe(const Cuts& cuts, const Job& job, uint32_t splits, uint32_t index,
                           WorkTile& work) const {
    describe_job(job, work);
    const KeyRange live = job.live(p);
    const uint32_t head_tile_work = job.token_tiles(p) * splits;
    const int heads_in_l2 = fmaxf(p.l2_keys * fast_reciprocal(live.end - live.begin + 1), 1);
    const uint32_t head_tiles = p.head_tiles >> job.pairs_heads(p);
    const uint32_t section_kv_heads = min(0x80000000u >> __clz(heads_in_l2), head_tiles);
    const uint32_t section = min(section_kv_heads * p.head_tiles_per_kv_head, head_tiles);
    const uint32_t section_start = index / (section * head_tile_work) * section;
    const uint32_t width = min(section, head_tiles - section_start);
    index -= section_start * head_tile_work;
    uint32_t head_tile = section_start + index % width;
    if (job.pairs_heads(p)) head_tile = 2 * head_tile + cluster_rank();
    const uint32_t from_last = head_tile_work - 1 - index / width, split = from_last % splits;
    const int cluster_begin = from_last / splits * cluster_tokens(p);
    const int cluster_end =
        min(cluster_begin + static_cast<int>(cluster_tokens(p)), job.query.length);
    const auto seen_from = [&](int token) {
      return keys_seen_from(p, job.position_of(token), live.end);
    };
    const KeyRange needed = {max(seen_from(cluster_begin).begin, job.shared_keys),
                             seen_from(cluster_end - 1).end};
    const int first_key = needed.begin - needed.begin % static_cast<uint32_t>(p.key_alignment);
    const uint32_t tiles =
        needed.end > needed.begin ? (needed.end - first_key - 1) / kTileKeys + 1 : 0;
    const uint32_t each = tiles / splits, longer = tiles - each * splits;
    const int token = cluster_begin + (job.pairs_heads(p) ? 0 : cluster_rank() * p.tokens_per_tile);
    const int num_tokens = min(cluster_end - token, static_cast<int>(p.tokens_per_tile));
    const int kv_head = head_tile / p.head_tiles_per_kv_head;
    work.first_token = job.query.start + token;
    work.num_tokens = num_tokens;
    work.first_position = job.position_of(token);
    work.first_head = head_tile * p.heads_per_tile;
    work.kv_head = kv_head;
    work.plain = {seen_from(token + num_tokens - 1).begin, seen_from(token).end};
    work.first_key = first_key + (split * each + min(split, longer)) * kTileKeys;
    work.num_tiles = work.corrupt ? 0 : each + (split < longer);
    work.is_streamed = head_tile_work == splits && p.head_tiles_per_kv_head == 1 &&
                       (cuts.keys_seen_twice == 0 || cuts.num_groups > 0);
    const int piece = split;
    // A request's count from its own first, which takes the whole warp to find.
    work.first_record = job.is_group ? job.query.start + piece * cuts.shared_tokens + token
                        : job.own_records(splits) ? piece * job.query.length + token
                                                  : -1;
    work.logit_scale = logit_scale_of_kv_head(p, kv_head);
    work.out_scale = out_scale_of_kv_head(p, kv_head);
    if constexpr (kHasCustomMask) locate_custom_mask(p, token, job.query.length, work);
  }
};

}  // namespace prefill
