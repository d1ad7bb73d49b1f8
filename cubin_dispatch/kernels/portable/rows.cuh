// Where a finished row goes.
#pragma once
#include "common/scales.cuh"
#include "generated/portable_params.cuh"
#include "ptx/fp8.cuh"

namespace portable {

// Adds the sink to the `max` and `sum` of all a row's keys, and writes the LSE if `writes_lse`.
// Returns the factor that turns the sum of weighted values into the output.
__device__ inline float conclude_row(const Params& p, int token, int head, int kv_head, float max,
                                     float sum, bool writes_lse) {
  Partial total = {max, sum, {1, 0, 0, 0}};
  if (p.sinks) total.add_sink(sink_of(p, head));
  if (p.lse && writes_lse) {
    p.lse[token * p.lse_token_stride + head * p.lse_head_stride] = total.lse() * p.lse_unit;
  }
  return total.normalised(out_scale_of_kv_head(p, kv_head)).x;
}

__device__ inline int64_t first_element(const Params& p, int token, int head) {
  return token * p.out_token_stride + head * p.out_head_stride;
}

template <class Pair, int kPairs, class Round>
__device__ inline void store_pairs(void* out, int64_t first_pair, const float2 (&values)[kPairs],
                                   Round round) {
  struct alignas(sizeof(Pair[kPairs])) Vector {
    Pair pairs[kPairs];
  } vector;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) vector.pairs[i] = round(values[i].x, values[i].y);
  Pair* target = static_cast<Pair*>(out) + first_pair;
  if (reinterpret_cast<uint64_t>(target) % sizeof(Vector) == 0) {
    *reinterpret_cast<Vector*>(target) = vector;
  } else {  // the host guarantees only that pairs are aligned; volatile keeps the branches apart
#pragma unroll
    for (int i = 0; i < kPairs; ++i) static_cast<volatile Pair*>(target)[i] = vector.pairs[i];
  }
}

// Writes neighbouring columns of a row.
template <int kPairs>
__device__ inline void store_columns(const Params& p, int64_t element, float factor,
                                     const float2 (&values)[kPairs]) {
  const int64_t first = element >> 1;
  float2 scaled[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) scaled[i] = {values[i].x * factor, values[i].y * factor};
  if (__builtin_expect(p.out_dtype == DType::kE4m3, 0)) {
    store_pairs<uint16_t>(p.out, first, scaled, round_pair_to_fp8<DType::kE4m3>);
  } else {
    store_pairs<uint32_t>(p.out, first, scaled, [&](float a, float b) {
      return p.out_dtype == DType::kBf16 ? pack_pair<DType::kBf16>(a, b)
                                         : pack_pair<DType::kFp16>(a, b);
    });
  }
}

}  // namespace portable
