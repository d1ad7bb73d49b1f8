// A math warp's query rows, held in registers as the B operand of S^T = K Q^T.
#pragma once
#include "common/fp16_unit.cuh"
#include "common/fragment.cuh"
#include "common/scales.cuh"
#include "hopper/decode/config.cuh"

namespace decode {

struct Query {
  uint2 fragments[kRowBlocks][kDimBlocks];
  // This follows the accumulator layout, in which a thread has two rows of each block of eight.
  float logit_scale[kRowBlocks][2];

  __device__ Query(const Params& p, const WarpAssignment& assigned, const Request& request,
                   float scale_log2) {
    const int lane = lane_index();
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const QueryRow row(p, assigned, block * 8 + lane / 4);
      const int64_t start = (request.q_start + row.token) * p.q_token_stride +
                            row.head * p.q_head_stride + first_column_of_warp();
      const int width = row.token < request.q_len ? p.head_dim_qk - first_column_of_warp() : 0;
      if (kKvIsFp8 && p.q_dtype == DType::kE4m3) {
        load_row(fragments[block], static_cast<const uint16_t*>(p.query) + start / 2, width);
      } else {
        load_row(fragments[block], static_cast<const uint32_t*>(p.query) + start / 2, width);
      }
      const float unit = kKvIsFp8 ? convert_to_fp16(fragments[block], p.q_dtype) : 1;
      const float scale = with_query_head_scale(p, scale_log2, row.head) * unit;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        logit_scale[block][i] = __shfl_sync(kAllLanes, scale, (lane % 4 * 2 + i) * 4);
      }
    }
  }

 private:
  // ldmatrix hands a thread four consecutive 8-bit values of K, where mma expects two and two.
  // A dot product does not care, as long as Q is dealt out the same way.
  template <class Pair>
  __device__ static void load_row(uint2 (&row)[kDimBlocks], const Pair* pairs, int width) {
    pairs += threadIdx.x % 4 * (kKvIsFp8 ? 2 : 1);
#pragma unroll
    for (int block = 0; block < kDimBlocks; ++block) {
      row[block] = {0, 0};
      if (block * 16 < width) row[block].x = pairs[block * 8];
      // A 16-bit row may end in the middle of a block.
      if (block * 16 + 8 < width) row[block].y = pairs[block * 8 + (kKvIsFp8 ? 1 : 4)];
    }
  }

  // Returns what one unit of the converted row is worth.
  __device__ static float convert_to_fp16(uint2 (&row)[kDimBlocks], DType from) {
    if (from == DType::kBf16) return rescale_bf16(row);
    if (from == DType::kE4m3) {
#pragma unroll
      for (int i = 0; i < kDimBlocks; ++i) row[i] = widen_e4m3(row[i].x | row[i].y << 16);
    }
    return 1;
  }

  // All elements down to 2^-31 of the row's largest convert exactly.
  __device__ static float rescale_bf16(uint2 (&row)[kDimBlocks]) {
    float largest = 1e-30f;
#pragma unroll
    for (const uint2& four : row) {
      const float2 a = unpack_pair<DType::kBf16>(four.x), b = unpack_pair<DType::kBf16>(four.y);
      largest = fmaxf(largest, fmaxf(fabsf(a.x), fabsf(a.y)));
      largest = fmaxf(largest, fmaxf(fabsf(b.x), fabsf(b.y)));
    }
    const Fp16Unit unit(max_over_row(largest));
    const float factor = unit.inverse();
#pragma unroll
    for (uint2& four : row) {
      const float2 a = unpack_pair<DType::kBf16>(four.x), b = unpack_pair<DType::kBf16>(four.y);
      four = {pack_pair<DType::kFp16>(a.x * factor, a.y * factor),
              pack_pair<DType::kFp16>(b.x * factor, b.y * factor)};
    }
    return unit.value();
  }
};

}  // namespace decode
