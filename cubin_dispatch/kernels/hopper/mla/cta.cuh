// What a CTA of either MLA kernel does: it merges, or it gives its warpgroups their roles.
#pragma once
#include "hopper/mla/accumulator.cuh"
#include "hopper/mla/merger.cuh"

namespace mla {

__device__ inline void init_barriers(Shared& smem) {
  for (int half = 0; half < 2; ++half) {
    // The second half is free only when both are: it may hold the weights, and brings the query.
    smem.halves[half].init(kGroupWarps * (kGathers ? kFillArrivals : 1),
                           (1 + half) * kGroupWarps * (kGathers ? 32 : cluster_size()));
    for (Barrier& barrier : smem.scored[half]) barrier_init(barrier, kGroupThreads);
  }
  for (Barrier& barrier : smem.posted) barrier_init(barrier, 32);
  smem.ending_barriers.init(kGroupThreads, 2 * kGroupThreads);
  fence_barrier_init();
}

template <int kRegisters>
__device__ inline void change_registers_to() {
  if constexpr (kRegisters > kLaunchRegisters) {
    grow_registers_to<kRegisters>();
  } else {
    shrink_registers_to<kRegisters>();
  }
}

template <void run_scorer(const Params&, Shared&)>
__device__ inline void run_cta(const Params& p) {
  let_next_grid_start();  // it finds no room before this grid's CTAs leave
  if (!kFixedChunks && blockIdx.z == 1) {
    run_merger(p, dynamic_shared<MergerShared>());
    return;
  }
  Shared& smem = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    init_barriers(smem);
  }
  sync_cluster();
  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group < 2) {
    change_registers_to<kAccumulatorRegisters>();
    run_accumulator(p, smem, group);
  } else {
    change_registers_to<kScorerRegisters>();
    run_scorer(p, smem);
  }
}

}  // namespace mla
