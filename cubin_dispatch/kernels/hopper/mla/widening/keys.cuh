// S^T = K Q^T for one tile, with K widened on its way through registers.
#pragma once
#include "hopper/mla/handover.cuh"
#include "hopper/mla/widening/query.cuh"

namespace mla {

// A thread has two keys, as the rows of a fragment, and its query rows are the columns.
using Logits = float[kTileRows / 2];

__device__ inline int key_of_thread(int i) { return row_of_thread(i); }

// Some of a warp's 16 keys, as ldmatrix gives them.
class KeyColumns {
 public:
  __device__ explicit KeyColumns(uint32_t stage) {
    const int key = warp_in_group() * kWarpRows + lane_index() % 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      starts[half] = stage + Stage::offset_of(half, key, lane_index() / 16 * 16);
    }
  }

  // 32 bytes of each row.
  __device__ uint4 read(int byte) const {
    const int half = byte >= kHalfBytes, in_half = byte - half * kHalfBytes;
    return load_matrices((starts[half] ^ in_half % kPanelBytes) +
                         in_half / kPanelBytes * kAtomBytes);
  }

 private:
  uint32_t starts[2];
};

// Starts the products of 64 columns, as one group.
template <DType kType>
__device__ inline void multiply_columns(Logits& sums, const uint4 (&steps)[4], uint64_t query,
                                        int column, bool accumulate) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint64_t rows = moved(query, QueryTile::offset_of(0, 2 * (column + 16 * i)));
    Wgmma<kType, kTileRows>::issue(sums, steps[i], rows, accumulate || i > 0);
  }
  wgmma_commit();
}

// A block's products are summed apart and scaled in float32, so that K is never rounded.
__device__ inline void add_block(Logits& logits, Logits& products, const KeyScales& scales,
                                 int block) {
  const float scale[] = {scales.of_key[key_of_thread(0)][block],
                         scales.of_key[key_of_thread(1)][block]};
  wgmma_wait<0>();
  pin_registers(products);
  pin_registers(logits);
#pragma unroll
  for (int i = 0; i < kTileRows / 2; ++i)
    logits[i] = fmaf(products[i], scale[row_of(i)], logits[i]);
  pin_registers(logits);
}

// Calls `meanwhile` while the last products are under way.
template <class Meanwhile>
__device__ inline void multiply_keys(Logits& logits, const StageCursor& ring, Handover& handover,
                                     Meanwhile meanwhile) {
  constexpr int kNarrowColumns = kLatentDim + (kHasScales ? 0 : 64);
  constexpr int kBlockColumns = KeyScales::kBlockColumns;
  const KeyColumns keys(uniform(ring.address()));
  const uint64_t query = matrix_descriptor<128>(uniform(shared_address(&ring.smem.scorer.query)));
  uint4 next[] = {keys.read(0), keys.read(32)};
  if constexpr (kHasScales) {
    const uint4 steps[] = {keys.read(kLatentDim), keys.read(kLatentDim + 32),
                           keys.read(kLatentDim + 64), keys.read(kLatentDim + 96)};
    multiply_columns<DType::kBf16>(logits, steps, query, kLatentDim, false);
    handover.reached_panel(0);
  }
  // Each 64 columns are widened while those before them are multiplied, and are read earlier still.
  Logits products;
#pragma unroll
  for (int column = 0; column < kNarrowColumns; column += 64) {
    uint4 steps[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 upper = widen_e4m3(i % 2 ? next[i / 2].z : next[i / 2].x);
      const uint2 lower = widen_e4m3(i % 2 ? next[i / 2].w : next[i / 2].y);
      steps[i] = {upper.x, lower.x, upper.y, lower.y};
    }
    const bool is_last = column + 64 == kNarrowColumns;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!is_last) next[i] = keys.read(column + 64 + 32 * i);
    }
    if constexpr (kHasScales) {
      if (column > 0 && column % kBlockColumns == 0) {
        add_block(logits, products, ring.stage().scales(), column / kBlockColumns - 1);
      }
      multiply_columns<DType::kFp16>(products, steps, query, column, column % kBlockColumns);
    } else {
      multiply_columns<DType::kFp16>(logits, steps, query, column, column > 0);
    }
    handover.reached_panel(column / 64 + kHasScales);
    if (!is_last) wgmma_wait<1>();
  }
  meanwhile();
  if constexpr (kHasScales) {
    add_block(logits, products, ring.stage().scales(), KeyScales::kBlocks - 1);
  } else {
    wgmma_wait<0>();
    pin_registers(logits);
  }
}

}  // namespace mla
