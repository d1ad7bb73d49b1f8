// A warp's two products with one stage.
#pragma once
#include "portable/attention/query.cuh"

namespace portable {

// The even or the odd two of four 8-bit floats, as fp16; exact. sm_80 has no instruction for this,
// so the bits are moved into place, where an e4m3 is worth 2^-8 of itself. The host's scales make
// up for that. The sum carries into the exponent's top bit for e4m3's NaN alone.
template <bool kOdd>
__device__ inline uint32_t widen_two(const Params& p, uint32_t four) {
  const uint32_t pair = extend_bytes<kOdd>(four) * p.widening_factor & p.widening_mask;
  return pair | (pair + p.widening_carry) & 0x40004000;
}

// Where a lane points ldmatrix, for the warp's 16 keys by 32 bytes at each step along the columns.
template <class Tile>
class MatrixAddress {
 public:
  __device__ MatrixAddress(uint32_t tile, uint32_t thread, int key, int byte)
      : first(tile + Tile::offset_of(key_warp(thread) * kWarpKeys + key,
                                     column_warp(thread) * 32 + byte)) {}

  __device__ uint32_t at(int key_block, int step) const {
    constexpr int kPanel = Tile::kPanelBytes;
    static_assert(32 * kColumnWarps <= kPanel);
    const int byte = step * 32 * kColumnWarps;
    return (first ^ byte % kPanel) + (byte / kPanel * kTileKeys + 16 * key_block) * kPanel;
  }

 private:
  uint32_t first;
};

constexpr int kBlocksInStep = 2 / kKvBytes, kKeySteps = kKeyDimBlocks / kBlocksInStep;

// Calls before(step) for each of kKeySteps, for work that is to hide among the products.
template <class Before>
__device__ inline void multiply_keys(const Params& p, const Shared& smem, const Query& query,
                                     uint32_t thread, uint32_t stage, Logits& logits,
                                     Before before) {
  const uint32_t lane = thread % 32;
  const MatrixAddress<KeyTile> address(stage, thread, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    before(step);
    uint4 q[kRowBlocks][kBlocksInStep];
#pragma unroll
    for (int i = 0; i < kRowBlocks * kBlocksInStep; ++i) {
      const int rows = i % kRowBlocks, block = i / kRowBlocks;
      q[rows][block] = query.fragment(smem, thread, rows, step * kBlocksInStep + block);
    }
    const auto multiply = [&](int eight_keys, int block, uint2 keys) {
#pragma unroll
      for (int rows = 0; rows < kRowBlocks; ++rows) {
        mma_16x8x16<kMathType>(logits[rows][eight_keys], q[rows][block], keys);
      }
    };
#pragma unroll
    for (int keys = 0; keys < kWarpKeys / 16; ++keys) {
      const uint4 m = load_matrices(address.at(keys, step));
      if constexpr (kKvIs8Bit) {
        const auto widened = [&](uint32_t four) {
          return uint2{widen_two<false>(p, four), widen_two<true>(p, four)};
        };
        multiply(2 * keys, 0, widened(m.x));
        multiply(2 * keys + 1, 0, widened(m.z));
        multiply(2 * keys, kBlocksInStep - 1, widened(m.y));
        multiply(2 * keys + 1, kBlocksInStep - 1, widened(m.w));
      } else {
        multiply(2 * keys, 0, {m.x, m.y});
        multiply(2 * keys + 1, 0, {m.z, m.w});
      }
    }
  }
}

// Each column warp has a part of every product. All add them in one order, and so agree.
__device__ inline void sum_over_column_warps(Shared& smem, uint32_t thread, Logits& logits) {
#if COLUMN_WARPS > 1
  constexpr int kBlocks = kWarpKeys / 8;
#pragma unroll
  for (int i = 0; i < kRowBlocks * kBlocks; ++i) {
    const float (&mine)[4] = logits[i / kBlocks][i % kBlocks];
    smem.logits[i][thread] = {mine[0], mine[1], mine[2], mine[3]};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRowBlocks * kBlocks; ++i) {
    float (&sum)[4] = logits[i / kBlocks][i % kBlocks];
    const auto part = [&](int distance) { return smem.logits[i][thread ^ 32 * distance]; };
    const float4 near = part(1);
    sum[0] += near.x, sum[1] += near.y, sum[2] += near.z, sum[3] += near.w;
    if constexpr (kColumnWarps == 4) {
      const float4 a = part(2), b = part(3);
      sum[0] += a.x + b.x, sum[1] += a.y + b.y, sum[2] += a.z + b.z, sum[3] += a.w + b.w;
    }
  }
#endif
}

// Of each 16 columns of an 8-bit V, one block of `out` gets the even ones and the next the odd.
__device__ inline void multiply_values(const Params& p, const Weights& weights, uint32_t thread,
                                       uint32_t stage, Output& out) {
  const MatrixAddress<ValueTile> address(stage + kValueOffset, thread, thread % 16, thread & 16);
#pragma unroll
  for (int keys = 0; keys < kWarpKeys / 16; ++keys) {
    const auto multiply = [&](int block, uint2 values) {
#pragma unroll
      for (int rows = 0; rows < kRowBlocks; ++rows) {
        mma_16x8x16<kMathType>(out[rows][block], weights[keys][rows], values);
      }
    };
#pragma unroll
    for (int step = 0; step < kValueDimBlocks * kKvBytes / 2; ++step) {
      const uint4 m = load_matrices_transposed(address.at(keys, step));
      if constexpr (kKvIs8Bit) {
        multiply(4 * step, {widen_two<false>(p, m.x), widen_two<false>(p, m.y)});
        multiply(4 * step + 1, {widen_two<true>(p, m.x), widen_two<true>(p, m.y)});
        multiply(4 * step + 2, {widen_two<false>(p, m.z), widen_two<false>(p, m.w)});
        multiply(4 * step + 3, {widen_two<true>(p, m.z), widen_two<true>(p, m.w)});
      } else {
        multiply(2 * step, {m.x, m.y});
        multiply(2 * step + 1, {m.z, m.w});
      }
    }
  }
}

}  // namespace portable
