// Attention from mma.sync and cp.async alone: decode, prefill and MLA, by the shape in config.cuh.
//
// All warps both load and multiply. A CTA takes every gridDim.x-th item of schedule.cuh, which is
// a tile of one KV head's query rows over one split of their keys.
#include "portable/attention/finish.cuh"
#include "portable/attention/loader.cuh"
#include "portable/attention/products.cuh"
#include "portable/attention/work.cuh"

namespace portable {

constexpr int kTilesAhead = kStages > 1 ? kStages - 1 : 1;

// Starts on a tile's K, and on its V too unless there is only one stage.
__device__ inline void start_loading(const Params& p, Work& work, const Loader& loader,
                                     uint32_t stage) {
  loader.copy_keys(p, work, stage);
  if constexpr (kStages > 1) loader.copy_values(p, stage);
  commit_copies();
}

__device__ inline void attend(const Params& p, Shared& smem) {
  Work& work = smem.work;
  const uint32_t first_stage = shared_address(smem.stages);
  int tile_key = work.keys.begin / kTileKeys * kTileKeys;
  Loader loader(p, work, tile_key);
#pragma unroll 1
  for (int i = 0; i < kTilesAhead; ++i) {
    loader.find_rows(p, work, tile_key + i * kTileKeys);
    start_loading(p, work, loader, first_stage + i * kStageBytes);
  }
  const Query query(p, smem);
  Accumulator acc;
  uint32_t stage = first_stage;
#pragma unroll 1
  for (; tile_key < work.keys.end; tile_key += kTileKeys) {
    const uint32_t free_stage = stage + (stage == first_stage ? kStages - 1 : -1) * kStageBytes;
    if constexpr (kStages > 1) loader.find_rows(p, work, tile_key + kTilesAhead * kTileKeys);
    wait_for_copies_but<kTilesAhead - 1>();
    __syncthreads();
    if constexpr (kStages > 1) {
      start_loading(p, work, loader, free_stage);
    } else {
      loader.copy_values(p, stage);
      loader.find_rows(p, work, tile_key + kTileKeys);
    }
    Logits logits = {};
    multiply_keys(p, smem, query, stage, logits);
    sum_over_column_warps(smem, logits);
    if constexpr (kStages == 1) {
      wait_for_copies();
      __syncthreads();
      start_loading(p, work, loader, stage);
    }
    const int first_key = tile_key + key_warp() * kWarpKeys;
    const KeyRange plain = work.seen_by_all;
    const bool is_masked = (first_key < plain.begin) | (first_key + kWarpKeys > plain.end);
    if (is_masked | has_cap_or_bias(p)) {
      if (has_cap_or_bias(p)) cap_and_bias(p, smem, first_key, logits);
      if (is_masked) hide_keys(visible_to_lane(p, work, first_key), logits);
    }
    update_softmax(p, smem, acc, logits);
    multiply_values(p, logits, stage, acc.out);
    const bool is_last = kStages == 1 || stage == first_stage + (kStages - 1) * kStageBytes;
    stage = is_last ? first_stage : stage + kStageBytes;
  }
  finish(p, smem, acc);
}

extern "C" __global__ void __launch_bounds__(kThreads, MOST_CTAS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  Shared& smem = dynamic_shared<Shared>();
  if (warp_index() == 0) start_schedule(p, smem);
#pragma unroll 1
  while (true) {
    if (uniform(fresh_thread_index() / 32) == 0) take_work(p, smem);
    __syncthreads();
    if (!smem.work.exists) return;
    attend(p, smem);
    __syncthreads();
  }
}

}  // namespace portable
