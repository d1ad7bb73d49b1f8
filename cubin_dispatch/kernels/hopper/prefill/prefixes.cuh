// Gives every CTA's plan the groups of requests that share a prefix. Each CTA glances at a few
// entries of each table. If enough of them agree, CTA 0 searches for all.
#pragma once
#include "common/ready_flag.cuh"
#include "hopper/prefill/prefix_search.cuh"
#include "hopper/prefill/saved_groups.cuh"

namespace prefill {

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
    GroupKeeper keeper(p, smem);
    if (!p.stands_by || !keeper.recall()) {
      search_prefixes(p, smem);
      if (p.stands_by) {
        sync_planners();
        keeper.save();
      }
    }
    fence_async_proxy();
    sync_planners();
    if (planner_index() == 0) store_release(&scratch.prefixes_flag, ready_value());
  }
  if (planner_index() == 0) {
    await_flag(&scratch.prefixes_flag);
    smem.plan.num_groups = scratch.grouping.num_groups;
    smem.plan.shared_tokens = scratch.grouping.shared_tokens;
    smem.plan.fingerprint ^= scratch.grouping.digest;
  }
  __syncwarp();  // or the compiler takes the warp for divergent ever after, and spills
}

}  // namespace prefill
