// Gives every CTA's plan the groups of requests that share a prefix. Each CTA glances at a few
// entries of each table. If enough of them agree, CTA 0 searches for all.
#pragma once
#include "common/ready_flag.cuh"
#include "hopper/prefill/prefix_search.cuh"

namespace prefill {

// Counts the keys that neighbours in the batch seem to share. The last warps start, since the first
// have the jobs to count.
__device__ inline void glance_at_tables(const Params& p, Plan& plan) {
#pragma unroll 1
  for (int first = 32 * (kMathWarps - 1 - math_warp_index()); first < searched_requests(p);
       first += 32 * kMathWarps) {
    const int request = first + lane_index();
    const Candidate candidate(p, min(request, p.batch_size - 1));
    const auto repeats = [&](int page) {
      if (request >= p.batch_size) page = -1;
      return (__match_any_sync(kAllLanes, page) & low_bits(lane_index())) && page >= 0;
    };
    if (!__any_sync(kAllLanes, repeats(candidate.probe(p, 0)))) continue;
    int pages[kDepths], saved = 0;
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) pages[depth] = candidate.probe(p, depth);
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      if (repeats(pages[depth])) saved = kLeastPrefixKeys << depth;
    }
    saved = __reduce_add_sync(kAllLanes, saved);
    if (lane_index() == 0 && saved) atomicAdd(&plan.keys_seen_twice, saved);
  }
}

// Whether that is enough to pay for a search and a merge.
__device__ inline bool looks_shared(const Params& p, const Plan& plan) {
  constexpr float kLeastSavedKeys = 100'000;  // over all heads
  return static_cast<float>(plan.keys_seen_twice) * p.head_tiles >= kLeastSavedKeys;
}

// Out of line, to keep it from between the instructions that every launch must fetch.
__device__ __noinline__ void search_prefixes(const Params& p) {
  static_assert(sizeof(PrefixSearch) <= kTileMemoryBytes || !kSharesPrefixes);
  reinterpret_cast<PrefixSearch&>(dynamic_shared<Shared>()).run(p);
}

// No stage is filled before the flag is set, by this CTA or by the other of its cluster.
__device__ inline void get_shared_prefixes(const Params& p, Shared& smem) {
  Scratch& scratch = scratch_of(p);
  if (blockIdx.x == 0) {
    search_prefixes(p);
    fence_async_proxy();
    sync_planners();
    if (planner_index() == 0) store_release(&scratch.prefixes_flag, ready_value());
  }
  if (planner_index() == 0) {
    await_flag(&scratch.prefixes_flag);
    smem.plan.num_groups = scratch.num_groups;
    smem.plan.shared_tokens = scratch.shared_tokens;
  }
  __syncwarp();  // or the compiler takes the warp for divergent ever after, and spills
}

}  // namespace prefill
