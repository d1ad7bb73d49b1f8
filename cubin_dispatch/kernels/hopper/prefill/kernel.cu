// Prefill: ragged queries over paged or plain K and V, in one persistent launch.
// Bound by the tensor cores. A CTA takes 128 or 192 query rows of one KV head at a time.
//
// The first warpgroup feeds the math warps, which begin by planning the work: one warp dispatches
// it and loads queries, and three load K and V. A last warpgroup may widen 8-bit tiles.
#include "hopper/prefill/attend.cuh"
#include "hopper/prefill/dispatcher.cuh"
#include "hopper/prefill/loader.cuh"
#include "hopper/prefill/standby.cuh"

namespace prefill {

__device__ inline void init_barriers(Shared& smem) {
  const int ctas = cluster_size();
  barrier_init(smem.wants_work, ctas);
  barrier_init(smem.has_work_index, 1);
  barrier_init(smem.has_records, 1);
  barrier_init(smem.has_survey, 32 * kMathWarps);
  barrier_init(smem.has_plan, 32 * kMathWarps);
  smem.work_barriers.init(32, 32 * kLoaderWarps + 128 * kHasWideners + kMathWarps);
  smem.query_barriers.init(1, kMathWarps);
  const auto init_feed = [&](bool is_rewritten, RingBarriers<kStages>& ring,
                             RingBarriers<kRawStages>& landing) {
    if (is_rewritten) {
      landing.init(kFillArrivals * kLoaderWarps, kRewriterWarps * (32 + ctas - 1));
      ring.init(kRewriterWarps, kMathWarps);
    } else {
      ring.init(kFillArrivals * kLoaderWarps, kMathWarps * ctas);
    }
  };
  init_feed(kRewritesKeys, smem.key_barriers, smem.raw_key_barriers);
  init_feed(kRewritesValues, smem.value_barriers, smem.raw_value_barriers);
  if constexpr (kSplitsColumns) {
    for (RingBarriers<1>& inbox : smem.inbox_barriers) inbox.init(1, 1);
  }
  fence_barrier_init();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ Params p) {
  if (kSharesPrefixes && leaves_step_to_decode(p)) return;
  Shared& smem = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    init_barriers(smem);
    prefetch_tensor_map(p.q_map);
    if (!gathers_keys(p)) {
      prefetch_tensor_map(p.k_map);
      prefetch_tensor_map(p.v_map);
    }
  }
  __syncwarp();
  arrive_in_cluster();  // each warp waits for the barriers only when it needs them
  if (static_cast<uint32_t>(math_warp_index()) < kMathWarps) make_plan(p, smem);
  __syncwarp();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers_to<kFeederRegisters>();
    if (warp == kLoaderWarps) {
      run_dispatcher(p, fresh_dynamic_shared<Shared>());
    } else {
      await_inputs();
      if (blockIdx.x == 0 && warp == 1) WorkCounter(p).open(p.num_records > 0);
      __syncwarp();
      wait_for_cluster();
      run_loader(p, smem, warp);
    }
  } else if (kHasWideners && warp >= 4 + kMathWarps) {
    shrink_registers_to<kWidenerRegisters>();
    await_inputs();
    wait_for_cluster();
    run_widener(p, smem, warp % 4);
  } else {
    grow_registers_to<kMathRegisters>();
    run_math(p, fresh_dynamic_shared<Shared>());
  }
  __syncwarp();
  sync_cluster();  // the other CTA may still be freeing slots here
}

}  // namespace prefill
