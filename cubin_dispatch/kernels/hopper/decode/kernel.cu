// Paged decode, in one launch. A grid row attends some KV heads' query rows; its CTAs divide the
// keys of the whole batch evenly. Bound by memory bandwidth: every K and V byte is read once.
//
// One loader warp streams pages through a ring of stages, across request boundaries. Four math
// warps consume them, and meet only when a piece of work ends. The loader watches their waits.
#include "hopper/decode/finish.cuh"
#include "hopper/decode/loader.cuh"

namespace decode {

__device__ inline void run_math(const Params& p, Shared& smem, int warp) {
  const WarpAssignment assigned(p, warp);
  RingCursor<kQueuedWork> queue{smem.work_barriers};
  RingCursor<kStages> ring{smem.stage_barriers};
  if (threadIdx.x == 0 && gridDim.x > 1) Scratch(p).retract();
  constexpr bool kIsWidest = kRowBlocks * kHeadDim >= 512;  // no registers to keep the scales in
  float logit_scale = logit_scale_of_kv_head(p, assigned.kv_head);
  float out_scale = out_scale_of_kv_head(p, assigned.kv_head);

  for (int chunk = 0;;) {
    queue.wait_until_full_watched();
    const SplitWork& work = smem.work[queue.slot];
    const Request request = work.request;
    if (request.index < 0) return;

    if constexpr (kIsWidest) logit_scale = logit_scale_of_kv_head(p, assigned.kv_head);
    const Query query(p, assigned, request, logit_scale);
    const bool has_rows = assigned.first_row < request.q_len * p.group_size;
    const int num_slices = has_rows ? assigned.num_slices : 0;
    Accumulator acc;
    int corrupt = request.corrupt;
    const int begin = work.tiles.begin + chunk * work.chunk_tiles;
    for (int tile = begin, end = min(begin + work.chunk_tiles, work.tiles.end); tile < end;
         ++tile) {
      const int first_key =
          (tile << p.tile_tokens_log2) + assigned.key_split * assigned.num_slices * kSliceTokens;
      ring.wait_until_full_watched();
      corrupt |= smem.bad_page[ring.slot];
#pragma unroll 1
      for (int i = 0; i < num_slices; ++i) {
        attend_slice(p, assigned, request, query, smem.stages[ring.slot], assigned.first_slice + i,
                     first_key + i * kSliceTokens, acc);
      }
      // TMA writes here next. No fence is needed, since each ldmatrix has already fed an mma.
      ring.release_and_advance();
    }
    if constexpr (kIsWidest) out_scale = out_scale_of_kv_head(p, assigned.kv_head);
    finish(p, smem.exchange, assigned, work, chunk, acc, corrupt, out_scale);
    if (++chunk >= work.num_chunks) {
      chunk = 0;
      queue.release_and_advance();
    }
  }
}

extern "C" __global__ void __maxnreg__(kRegisters) KERNEL_NAME(const __grid_constant__ Params p) {
  Shared& smem = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    smem.stage_barriers.init(stage_arrivals(p), kMathThreads);
    smem.work_barriers.init(1, kMathThreads);
    barrier_init(smem.has_inputs, 1);
    barrier_init(smem.has_glances, kMathThreads);
    fence_barrier_init();
    if (uses_tma(p)) {
      prefetch_tensor_map(p.k_map);
      prefetch_tensor_map(p.v_map);
    }
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= kMathWarps) return Loader(p, smem, warp == kMathWarps).run();
  if (!p.verdict) {
    await_inputs(smem);
  } else if (!reach_verdict(p, smem, warp)) {
    return digest_tables(p, warp);
  }
  run_math(p, smem, warp);
}

}  // namespace decode
