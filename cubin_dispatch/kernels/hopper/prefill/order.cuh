// The order of the work, so that the last tiles are short and K and V are reused from L2.
//
// Each kind of work has its own order. Jobs go longest piece first, in classes a factor of two
// apart. A job's heads go in sections whose K and V fit in L2, and a section's tokens from the
// last, which see the most keys.
#pragma once
#include "hopper/prefill/custom_mask.cuh"
#include "hopper/prefill/job.cuh"

namespace prefill {

// Writes the heads of a job's work tile number `index`. Returns its number among those with the
// same heads, from the first tokens and keys.
__device__ inline uint32_t describe_heads(const Params& p, const Job& job, uint32_t head_tile_work,
                                          uint32_t index, WorkTile& work) {
  const KeyRange live = job.live(p);
  const int heads_in_l2 = fmaxf(p.l2_keys * fast_reciprocal(live.end - live.begin + 1), 1);
  const uint32_t head_tiles = p.head_tiles >> job.pairs_heads(p);
  const uint32_t section_kv_heads = min(0x80000000u >> __clz(heads_in_l2), head_tiles);
  const uint32_t section = min(section_kv_heads * p.head_tiles_per_kv_head, head_tiles);
  const uint32_t section_start = index / (section * head_tile_work) * section;
  const uint32_t width = min(section, head_tiles - section_start);
  index -= section_start * head_tile_work;
  uint32_t head_tile = section_start + index % width;
  if (job.pairs_heads(p)) head_tile = 2 * head_tile + cluster_rank();
  work.first_head = head_tile * p.heads_per_tile;
  work.kv_head = head_tile / p.head_tiles_per_kv_head;
  return head_tile_work - 1 - index / width;
}

// Each field is written as soon as it is known, since registers are few.
__device__ inline void describe_work(const Params& p, const Plan& plan, const Job& job,
                                     uint32_t splits, uint32_t index, WorkTile& work) {
  work.request = job.request;
  work.kv_start = job.keys.start;
  work.live = job.live(p);
  work.is_group = job.is_group;
  work.sharers = job.pairs_heads(p) ? 1 : token_parts();
  work.corrupt = job.corrupt;
  work.is_streamed = job.token_tiles(p) == 1 && p.head_tiles_per_kv_head == 1 &&
                     (plan.keys_seen_twice == 0 || plan.num_groups > 0);
  index = describe_heads(p, job, job.token_tiles(p) * splits, index, work);

  const int split = index % splits, cluster_begin = index / splits * cluster_tokens(p);
  const int cluster_end =
      min(cluster_begin + static_cast<int>(cluster_tokens(p)), job.query.length);
  const int token = cluster_begin + (job.pairs_heads(p) ? 0 : token_part() * p.tokens_per_tile);
  const int num_tokens = min(cluster_end - token, static_cast<int>(p.tokens_per_tile));
  work.first_token = job.query.start + token;
  work.num_tokens = num_tokens;
  work.first_position = job.position_of(token);
  // A request's count from its own first, which takes the whole warp to find.
  work.first_record = job.is_group ? job.query.start + split * plan.shared_tokens + token
                      : job.own_records(splits) ? split * job.query.length + token
                                                : -1;

  const auto seen_from = [&](int token) {
    return keys_seen_from(p, job.position_of(token), job.keys.length);
  };
  work.plain = {seen_from(token + num_tokens - 1).begin, seen_from(token).end};
  const KeyRange needed = {max(seen_from(cluster_begin).begin, job.shared_keys),
                           seen_from(cluster_end - 1).end};
  const int first_key = needed.begin - needed.begin % static_cast<uint32_t>(p.key_alignment);
  const uint32_t tiles =
      needed.end > needed.begin ? (needed.end - first_key - 1) / kTileKeys + 1 : 0;
  const int each = tiles / splits, longer = tiles - each * splits;
  work.first_key = first_key + (split * each + min(split, longer)) * kTileKeys;
  work.num_tiles = each + (split < longer);
  if constexpr (kHasCustomMask) locate_custom_mask(p, token, job.query.length, work);
}

// Runs on one whole warp, and goes on from the last call's place if it can.
__device__ inline void find_work(const Params& p, Shared& smem, int kind, int index,
                                 WorkTile& work) {
  const Plan& plan = smem.plan;
  OrderCursor at = smem.progress.order;
  if (const uint32_t of_kind = 0xffffu << 16 * kind; !(at.classes & of_kind) || index < at.passed)
    at = {of_kind & __reduce_or_sync(kAllLanes, plan.tally.window_classes[fresh_lane_index()])};
  while (at.classes) {
    const uint32_t longest = 0x80000000u >> __clz(at.classes);
    if (plan.tally.window_classes[at.window % 32] & longest) {
      const Job job = job_in_window(p, plan, at.window);
      const int splits = job.splits(p, plan);
      const int amount = job.class_bit(p, splits) == longest ? job.work_tiles(p) * splits : 0;
      const int end = at.passed + inclusive_sum(amount);
      bool holds = end - amount <= index && index < end;
      if (__any_sync(kAllLanes, holds)) {
        __syncwarp();
        const int records = job.own_records(splits);
        uint32_t in_job = index - (end - amount);
        // Requests that share keys but may not be grouped go head by head, to meet in L2.
        if (kind == kThin && p.num_records == 0 && looks_shared(p, plan.keys_seen_twice)) {
          const uint32_t jobs = __ballot_sync(kAllLanes, amount > 0), in_window = index - at.passed;
          in_job = in_window / __popc(jobs);
          holds = amount > 0 &&
                  end - amount - at.passed == (in_window - in_job * __popc(jobs)) * amount;
        }
        if (holds) {
          smem.progress.order = at;
          describe_work(p, plan, job, splits, in_job, work);
        }
        if (__any_sync(kAllLanes, holds && records > 0)) {
          const int first = first_record(plan, at.window, records);
          if (holds) work.first_record += first;
        }
        return __syncwarp();
      }
      at.passed = __shfl_sync(kAllLanes, end, 31);
    }
    if (++at.window * 32 >= num_jobs(p, plan)) {
      at.window = 0;
      at.classes ^= longest;
    }
  }
  trap();  // the lengths have changed since the plan
}

}  // namespace prefill
