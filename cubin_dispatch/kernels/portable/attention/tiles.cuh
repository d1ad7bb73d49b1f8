// The loop over a work's tiles of keys.
#pragma once
#include "portable/attention/loader.cuh"
#include "portable/attention/products.cuh"
#include "portable/attention/weights.cuh"

namespace portable {

// Where a CTA stands in its keys.
struct Position {
  int key;         // the tile's first
  uint32_t stage;  // its address
};

// The stage that follows, or with kCount = kStages - 1 the one that was used last.
template <int kCount>
__device__ inline uint32_t stage_after(const Shared& smem, uint32_t stage) {
  const uint32_t first = shared_address(smem.stages), next = stage + kCount * kStageBytes;
  if (kStages <= 2) return 2 * first + (kStages - 1) * kStageBytes - stage;
  return next >= first + sizeof(smem.stages) ? next - sizeof(smem.stages) : next;
}

// The copies of this tile have been started, and so have those of the lead but for the last.
template <bool kIsPlain, class TileLoader>
__device__ inline void attend_tile(const Params& p, Shared& smem, const Query& query,
                                   TileLoader& loader, Accumulator& acc, uint32_t thread,
                                   Position& at) {
  // The plain loop's copies hide among its products. Others have no registers or no time for that.
  constexpr int kCopyStep = kIsPlain ? kKeySteps / 4 : 0;
  Work& work = smem.work;
  const uint32_t free_stage = stage_after<kStages - 1>(smem, at.stage);
  if constexpr (kStages > 1) loader.find_rows(p, work, at.key + kLeadKeys);
  wait_for_copies_but<kTilesAhead - 1>();
  __syncthreads();
  if constexpr (kStages == 1) {
    loader.copy_values(p, free_stage);
    loader.find_rows(p, work, at.key + kTileKeys);
  }
  Logits logits = {};
  multiply_keys(p, smem, query, thread, at.stage, logits, [&](int step) {
    if (kStages == 1 || step != kCopyStep) return;
    if (kTileRows > 16 || at.key + kLeadKeys < work.keys.end) {  // a short split would notice
      loader.copy_keys(p, work, free_stage);
      loader.copy_values(p, free_stage);
    }
    commit_copies();
  });
  constexpr bool kHasOneScale = kIsPlain && !kKvIs8Bit;
  RowScales scales =
      kHasOneScale ? RowScales::all(smem.logit_scales[0].of[0]) : logit_scales(smem, thread);
  sum_over_column_warps(smem, thread, logits);
  if constexpr (kStages == 1) {
    wait_for_copies();
    __syncthreads();
    loader.copy_keys(p, work, free_stage);
    commit_copies();
  }
  if constexpr (!kIsPlain) {
    adjust_logits(p, work, at.key + key_warp(thread) * kWarpKeys, scales, logits);
  }
  constexpr bool kGuesses = kIsPlain && kRowBlocks > 1;  // with fewer rows it gains nothing
  Weights weights;
  update_softmax<kGuesses>(acc, scales, logits, weights);
  multiply_values(p, weights, thread, at.stage, acc.out);
  at = {at.key + kTileKeys, stage_after<1>(smem, at.stage)};
}

__device__ inline void attend_plain_tiles(const Params& p, Shared& smem, const Query& query,
                                          Accumulator& acc, Position& at) {
  Work& work = smem.work;
  RunLoader loader(p, work, at.key + kLeadKeys);
  const uint32_t thread = thread_index();
  const int end = uniform(work.plain_tiles.end);
  if constexpr (kStages == 1) loader.find_rows(p, work, at.key);
#pragma unroll 1
  do {
    attend_tile<true>(p, smem, query, loader, acc, thread, at);
  } while (at.key < end);
  set_shared_if(loader.met_bad_page, work.met_bad_page);
}

// Up to the plain ones, or else to the end.
__device__ inline void attend_general_tiles(const Params& p, Shared& smem, const Query& query,
                                            Loader& loader, Accumulator& acc, Position& at) {
  const Work& work = smem.work;
  if constexpr (kStages == 1) loader.find_rows(p, work, at.key);
#pragma unroll 1
  do {
    attend_tile<false>(p, smem, query, loader, acc, thread_index(), at);
  } while (at.key < work.keys.end && !(kHasPlainLoop && at.key == work.plain_tiles.begin));
}

}  // namespace portable
