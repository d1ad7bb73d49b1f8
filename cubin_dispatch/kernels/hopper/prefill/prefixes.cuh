// Gives every CTA's plan the groups of requests that share a prefix. Each CTA glances at a few
// entries of each table. If enough of them agree, CTA 0 searches for all.
#pragma once
#include "common/ready_flag.cuh"
#include "hopper/prefill/prefix_search.cuh"

namespace prefill {

// Counts the keys that a window's requests seem to share. Runs on one whole warp.
__device__ inline int glance_at_tables(const Params& p, int window, const Job& job,
                                       int first_page) {
  const int keys = window * 32 + lane_index() < p.batch_size ? sharable_keys(job) : 0;
  const auto repeats = [&](int page, int depth) {
    if (kLeastPrefixKeys << depth > keys) page = -1;
    return (__match_any_sync(kAllLanes, page) & low_bits(lane_index())) && page >= 0;
  };
  if (__builtin_expect(!__any_sync(kAllLanes, repeats(first_page, 0)), true)) return 0;
  const TableRow row(p, job.request);
  int pages[kDepths], saved = 0;
#pragma unroll
  for (int depth = 0; depth < kDepths; ++depth) pages[depth] = row.probe(p, depth);
#pragma unroll
  for (int depth = 0; depth < kDepths; ++depth) {
    if (repeats(pages[depth], depth)) saved = kLeastPrefixKeys << depth;
  }
  return __reduce_add_sync(kAllLanes, saved);
}

__device__ inline void search_prefixes(const Params& p, Shared& smem) {
  constexpr int kRoom = sizeof(Shared::output) - sizeof(WarpOutput) + sizeof(Shared::queries) +
                        sizeof(Shared::keys) + sizeof(Shared::values) + sizeof(Shared::raw);
  static_assert(sizeof(PrefixSearch) <= kRoom || !kSharesPrefixes);
  reinterpret_cast<PrefixSearch&>(smem.output[1]).run(p);
}

// No stage is filled before the flag is set, by this CTA or by the other of its cluster.
__device__ inline void get_shared_prefixes(const Params& p, Shared& smem) {
  Scratch& scratch = scratch_of(p);
  if (blockIdx.x == 0) {
    search_prefixes(p, smem);
    fence_async_proxy();
    sync_planners();
    if (planner_index() == 0) store_release(&scratch.prefixes_flag, ready_value());
  }
  if (planner_index() == 0) {
    await_flag(&scratch.prefixes_flag);
    smem.plan.num_groups = scratch.num_groups;
    smem.plan.shared_tokens = scratch.shared_tokens;
    smem.plan.fingerprint ^= scratch.groups_digest;
  }
  __syncwarp();  // or the compiler takes the warp for divergent ever after, and spills
}

}  // namespace prefill
