// Attention from mma.sync and cp.async alone: decode, prefill and MLA, by the shape in config.cuh.
//
// All warps both load and multiply. A CTA takes every gridDim.x-th item of schedule.cuh, which is
// a tile of one KV head's query rows over one split of their keys.
#include "portable/attention/finish.cuh"
#include "portable/attention/tiles.cuh"
#include "portable/attention/work.cuh"

namespace portable {

__device__ inline void attend(const Params& p, Shared& smem) {
  Work& work = smem.work;
  Position at = {uniform(work.keys.begin) & -kTileKeys, shared_address(smem.stages)};
  Loader first_loader(p, work, at.key);
  Query query(p, work);
#pragma unroll 1
  for (int i = 0; i < kTilesAhead; ++i) {
    first_loader.find_rows(p, work, at.key + i * kTileKeys);
    first_loader.copy_keys(p, work, at.stage + i * kStageBytes);
    if constexpr (kStages > 1) first_loader.copy_values(p, at.stage + i * kStageBytes);
    commit_copies();
  }
  query.prepare(p, smem);
  Accumulator acc;
  if constexpr (kHasPlainLoop) {
#pragma unroll 1
    while (at.key < work.keys.end) {
      if (uniform(work.plain_tiles.contains(at.key))) attend_plain_tiles(p, smem, query, acc, at);
      Loader loader(p, work, at.key + kLeadKeys);
      attend_general_tiles(p, smem, query, loader, acc, at);
    }
  } else if (at.key < work.keys.end) {
    static_assert(kHasPlainLoop || kStages > 1, "with one stage, the loader has gone too far");
    attend_general_tiles(p, smem, query, first_loader, acc, at);
  }
  finish(p, smem, acc);
}

// From sm_90 on its address comes from a slow register, which the loop would otherwise read anew.
__device__ inline Shared& shared_memory() {
  Shared& smem = dynamic_shared<Shared>();
  if (!kHasPlainLoop) return smem;
  void* address = __cvta_shared_to_generic(uniform(shared_address(&smem)));
  return *static_cast<Shared*>(__builtin_assume_aligned(address, alignof(Shared)));
}

extern "C" __global__ void __launch_bounds__(kThreads, MOST_CTAS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  Shared& smem = shared_memory();
  if (warp_index() == 0) take_first_work(p, smem);
#pragma unroll 1
  while (true) {
    __syncthreads();
    if (!smem.work.exists) return;
    attend(p, smem);
    if (smem.next_item >= smem.cursor.most_items) return;
    __syncthreads();
    if (uniform(fresh_thread_index() / 32) == 0) take_next_work(p, smem);
  }
}

}  // namespace portable
