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

// Writes pairs of a row's columns, the most that the host guarantees to be aligned.
template <bool kIsE4m3>
struct OutputRow {
  const Params& p;
  int token, head;
  float factor;

  __device__ void operator()(int pair, float a, float b) const {
    const int64_t start = (token * p.out_token_stride + head * p.out_head_stride) / 2;
    a *= factor, b *= factor;
    if constexpr (kIsE4m3) {
      (static_cast<uint16_t*>(p.out) + start)[pair] = round_pair_to_fp8<DType::kE4m3>(a, b);
    } else {
      (static_cast<uint32_t*>(p.out) + start)[pair] = p.out_dtype == DType::kBf16
                                                          ? pack_pair<DType::kBf16>(a, b)
                                                          : pack_pair<DType::kFp16>(a, b);
    }
  }
};

}  // namespace portable
