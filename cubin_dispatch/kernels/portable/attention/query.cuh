// A warp's query rows, as the A operands of Q K^T. Where registers are short, each thread keeps
// some of its own fragments in shared memory instead.
#pragma once
#include "common/fp16_unit.cuh"
#include "common/scales.cuh"
#include "portable/attention/config.cuh"

namespace portable {

// Where a query row lies. The blocks of an MLA row that follow V's have a place of their own.
class Source {
 public:
  Source() = default;

  __device__ Source(const Params& p, int64_t token, int head)
      : first(p.query + (token * p.q_token_stride + head * p.q_head_stride >> 1)),
        second(p.q_rotary +
               (token * p.q_rotary_token_stride + head * p.q_rotary_head_stride >> 1)) {}

  __device__ Source of_row(int row) const {
    Source source = *this;
    source.first = from_owner(row, first);
    if constexpr (kValueIsInKey) source.second = from_owner(row, second);
    return source;
  }

  __device__ static bool has_aligned_vectors(const Params& p) {
    const auto bits = [](const uint32_t* start, int64_t token_stride, int64_t head_stride) {
      return reinterpret_cast<int64_t>(start) | 2 * (token_stride | head_stride);
    };
    const int64_t rotary = bits(p.q_rotary, p.q_rotary_token_stride, p.q_rotary_head_stride);
    return (bits(p.query, p.q_token_stride, p.q_head_stride) | rotary * kValueIsInKey) % 16 == 0;
  }

  // `column` is the row's, and lies in that block of the warp.
  __device__ static bool has(const Params& p, int block, int column) {
    return is_second(block) ? column - kValueDim < p.rotary_dim : column < p.head_dim_qk;
  }

  __device__ const uint32_t* pair_at(int block, uint32_t column) const {
    return (is_second(block) ? second - kValueDim / 2 : first) + column / 2;
  }

 private:
  const uint32_t *first, *second;

  __device__ static bool is_second(int block) { return kValueIsInKey && block >= kValueDimBlocks; }
};

class Query {
 public:
  // Only starts the loads.
  __device__ Query(const Params& p, const Work& work)
      : is_transposed(kLoadsVectors && Source::has_aligned_vectors(p)) {
    const QueryRow row(p, work, warp_row_of(own_row()));
    const Source own(p, work.request.q_start + row.token, row.head);
    Source sources[2 * kRowBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) sources[i] = own.of_row(i);
    if (is_transposed) {
      load_vectors(p, sources);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kRowBlocks; ++i) load_row(p, rows[i], sources[i]);
    }
    own_scale = with_query_head_scale(p, logit_scale_of_kv_head(p, work.kv_head), row.head);
  }

  // Also sets the logit scales, which hold from the next barrier on.
  __device__ void prepare(const Params& p, Shared& smem) {
    if (is_transposed) transpose_quads();
    float scales[2 * kRowBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) scales[i] = from_owner(i, own_scale);
    if constexpr (kKvIs8Bit) {
#pragma unroll
      for (int i = 0; i < 2 * kRowBlocks; ++i) scales[i] *= match_8_bit_keys(p, smem, i);
    }
    RowScales positive;
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      // Behind a branch, this would no longer put the fragments in the order that mma needs.
      const uint32_t signs = scales[i] < 0 ? 0x80008000 : 0;
#pragma unroll
      for (uint2& four : rows[i]) four = {four.x ^ signs, four.y ^ signs};
      positive.of[i] = scales[i] == 0 ? kLeastScale : fabsf(scales[i]);
    }
    const uint32_t thread = thread_index();
    if (thread % 4 == 0 && thread / 32 % (kKeyWarps * kColumnWarps) == 0) {
      logit_scales(smem, thread) = positive;
    }
#if SHARED_QUERY_BLOCKS
#pragma unroll
    for (int i = 0; i < kSharedQueryBlocks * kRowBlocks; ++i) {
      smem.query[i][thread] = held(i % kRowBlocks, i / kRowBlocks);
    }
#endif
  }

  __device__ uint4 fragment(const Shared& smem, uint32_t thread, int row_block,
                            int dim_block) const {
#if SHARED_QUERY_BLOCKS
    if (dim_block < kSharedQueryBlocks) {
      return smem.query[dim_block * kRowBlocks + row_block][thread];
    }
#endif
    return held(row_block, dim_block);
  }

 private:
  static constexpr float kLeastScale = 1e-37f;  // zero would turn a hidden key into NaN
  static constexpr bool kLoadsVectors = kTileRows > 16 && !kKvIs8Bit;
  using Row = uint2[kKeyDimBlocks];
  Row rows[2 * kRowBlocks];
  float own_scale;
  bool is_transposed;

  __device__ uint4 held(int row_block, int dim_block) const {
    const uint2 upper = rows[2 * row_block][dim_block], lower = rows[2 * row_block + 1][dim_block];
    return {upper.x, lower.x, upper.y, lower.y};
  }

  // A quarter as many loads, which leave each quad's four vectors to be transposed.
  __device__ void load_vectors(const Params& p, const Source (&sources)[2 * kRowBlocks]) {
    const uint32_t thread = thread_index(), quad = thread % 4;
#pragma unroll
    for (int block = 0; block + 1 < kKeyDimBlocks; block += 2) {
      const int column = first_column_of_block(thread, block + quad / 2) + quad % 2 * 8;
#pragma unroll
      for (int i = 0; i < 2 * kRowBlocks; ++i) {
        const auto vector = reinterpret_cast<const uint4*>(sources[i].pair_at(block, column));
        const uint4 v = Source::has(p, block, column) ? __ldg(vector) : uint4{0, 0, 0, 0};
        rows[i][block] = {v.x, v.y}, rows[i][block + 1] = {v.z, v.w};
      }
    }
  }

  __device__ void transpose_quads() {
    const int quad = thread_index() % 4;
#pragma unroll
    for (int block = 0; block + 1 < kKeyDimBlocks; block += 2) {
#pragma unroll
      for (Row& row : rows) {
        uint2 &a = row[block], &b = row[block + 1];
        trade_in_quad(quad, 1, a.x, a.y), trade_in_quad(quad, 1, b.x, b.y);
        trade_in_quad(quad, 2, a.x, b.x), trade_in_quad(quad, 2, a.y, b.y);
      }
    }
  }

  // Of an 8-bit K, ldmatrix hands a thread four neighbouring columns, so Q is dealt out likewise.
  __device__ static void load_row(const Params& p, Row& row, const Source& source) {
    const uint32_t thread = thread_index();
#pragma unroll
    for (int block = 0; block < kKeyDimBlocks; ++block) {
      const int column = first_column_of_block(thread, block);
      const uint32_t* pair = source.pair_at(block, column) + thread % 4 * (kKvIs8Bit ? 2 : 1);
      row[block].x = load_if(Source::has(p, block, column), pair);
      row[block].y = load_if(Source::has(p, block, column + 8), pair + (kKvIs8Bit ? 1 : 4));
    }
  }

  // Such keys become fp16, the even columns first. Returns what one unit of the row is then worth.
  __device__ float match_8_bit_keys(const Params& p, Shared& smem, int index) {
    Row& row = rows[index];
    uint32_t largest = 0;  // the magnitudes of bf16 values order like their bits
#pragma unroll
    for (uint2& four : row) {
      four = {__byte_perm(four.x, four.y, 0x5410), __byte_perm(four.x, four.y, 0x7632)};
      largest = max(largest, max(four.x & 0x7fff0000, four.y & 0x7fff0000));
      largest = max(largest, max(four.x << 16 & 0x7fff0000, four.y << 16 & 0x7fff0000));
    }
    if (p.q_dtype != DType::kBf16) return 1;
    float top = max_over_row(fmaxf(__uint_as_float(largest), 1e-30f));
#if COLUMN_WARPS > 1  // they add their products up, and so need one unit
    const uint32_t thread = thread_index();
    smem.logits[index][thread].x = top;
    __syncthreads();
#pragma unroll
    for (int i = 1; i < kColumnWarps; ++i) top = fmaxf(top, smem.logits[index][thread ^ 32 * i].x);
#endif
    const Fp16Unit unit(top);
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
