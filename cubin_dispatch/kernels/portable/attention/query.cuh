// A warp's query rows, as the A operands of Q K^T. Where registers are short, each thread keeps
// some of its own fragments in shared memory instead.
#pragma once
#include "common/fp16_unit.cuh"
#include "common/scales.cuh"
#include "portable/attention/config.cuh"

namespace portable {

class Query {
 public:
  // Also sets the logit scales, which hold from the next barrier on.
  __device__ Query(const Params& p, Shared& smem) {
    const Work& work = smem.work;
    const float scale = logit_scale_of_kv_head(p, work.kv_head);
    float scales[2 * kRowBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const QueryRow row(p, work, warp_row_of(i));
      const int64_t token = work.request.q_start + row.token;
      const uint32_t* pairs = p.query + (token * p.q_token_stride + row.head * p.q_head_stride) / 2;
      scales[i] = with_query_head_scale(p, scale, row.head);
      load_row(rows[i], pairs, p.head_dim_qk);
    }
    if constexpr (kKvIs8Bit) {
#pragma unroll
      for (int i = 0; i < 2 * kRowBlocks; ++i) scales[i] *= match_8_bit_keys(p, rows[i]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const uint32_t signs = scales[i] < 0 ? 0x80008000 : 0;
#pragma unroll
      for (uint2& four : rows[i]) four = {four.x ^ signs, four.y ^ signs};
      if (threadIdx.x == 0) smem.ones.of[i] = 1;
      if (threadIdx.x % 4 == 0 && key_warp() == 0 && column_warp() == 0) {
        logit_scales(smem).of[i] = scales[i] == 0 ? kLeastScale : fabsf(scales[i]);
      }
    }
#if SHARED_QUERY_BLOCKS
#pragma unroll
    for (int i = 0; i < kSharedQueryBlocks * kRowBlocks; ++i) {
      smem.query[i][threadIdx.x] = held(i % kRowBlocks, i / kRowBlocks);
    }
#endif
  }

  __device__ uint4 fragment(const Shared& smem, int row_block, int dim_block) const {
#if SHARED_QUERY_BLOCKS
    if (dim_block < kSharedQueryBlocks) {
      return smem.query[dim_block * kRowBlocks + row_block][threadIdx.x];
    }
#endif
    return held(row_block, dim_block);
  }

 private:
  static constexpr float kLeastScale = 1e-37f;  // zero would turn a hidden key into NaN
  using Row = uint2[kKeyDimBlocks];
  Row rows[2 * kRowBlocks];

  __device__ uint4 held(int row_block, int dim_block) const {
    const uint2 upper = rows[2 * row_block][dim_block], lower = rows[2 * row_block + 1][dim_block];
    return {upper.x, lower.x, upper.y, lower.y};
  }

  // Of an 8-bit K, ldmatrix hands a thread four neighbouring columns, so Q is dealt out likewise.
  __device__ static void load_row(Row& row, const uint32_t* pairs, int width) {
    pairs += threadIdx.x % 4 * (kKvIs8Bit ? 2 : 1);
#pragma unroll
    for (int block = 0; block < kKeyDimBlocks; ++block) {
      const int column = first_column_of_block(block);
      row[block].x = load_if(column < width, pairs + column / 2);
      row[block].y = load_if(column + 8 < width, pairs + column / 2 + (kKvIs8Bit ? 1 : 4));
    }
  }

  // Such keys become fp16, the even columns first. Returns what one unit of the row is then worth.
  __device__ static float match_8_bit_keys(const Params& p, Row& row) {
    static_assert(!kKvIs8Bit || kColumnWarps == 1, "a row has one unit");
    uint32_t largest = 0;  // the magnitudes of bf16 values order like their bits
#pragma unroll
    for (uint2& four : row) {
      four = {__byte_perm(four.x, four.y, 0x5410), __byte_perm(four.x, four.y, 0x7632)};
      largest = max(largest, max(four.x & 0x7fff0000, four.y & 0x7fff0000));
      largest = max(largest, max(four.x << 16 & 0x7fff0000, four.y << 16 & 0x7fff0000));
    }
    if (p.q_dtype != DType::kBf16) return 1;
    const Fp16Unit unit(max_over_row(fmaxf(__uint_as_float(largest), 1e-30f)));
    const auto convert = [&](uint32_t pair) {
      const float2 two = unpack_pair<DType::kBf16>(pair);
      return pack_pair<DType::kFp16>(two.x * unit.inverse(), two.y * unit.inverse());
    };
#pragma unroll
    for (uint2& four : row) four = {convert(four.x), convert(four.y)};
    return unit.value();
  }
};

}  // namespace portable
