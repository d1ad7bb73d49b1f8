// Writes finished rows, in the dtype that the call asked for.
#pragma once
#include "common/scales.cuh"
#include "ptx/sm89.cuh"

// Stores go in pairs, the most that the host guarantees to be aligned.
template <DType kType, class Pair>
__device__ inline void store_four(void* base, int64_t element, float4 values) {
  Pair* pairs = static_cast<Pair*>(base) + element / 2;
  pairs[0] = pack_pair<kType>(values.x, values.y);
  pairs[1] = pack_pair<kType>(values.z, values.w);
}

template <class Params>
__device__ inline void write_output(const Params& p, int token, int head, int column, Partial row,
                                    float out_scale) {
  if (p.sinks) row.add_sink(sink_of(p, head));
  const float4 values = row.normalised(out_scale);
  const int64_t element = token * p.out_token_stride + head * p.out_head_stride + column;
  if (p.out_dtype == DType::kBf16) {
    store_four<DType::kBf16, uint32_t>(p.out, element, values);
  } else if (p.out_dtype == DType::kFp16) {
    store_four<DType::kFp16, uint32_t>(p.out, element, values);
  } else {
    store_four<DType::kE4m3, uint16_t>(p.out, element, values);
  }
  if (p.lse && column == 0) {
    p.lse[token * p.lse_token_stride + head * p.lse_head_stride] = row.lse() * p.lse_unit;
  }
}
