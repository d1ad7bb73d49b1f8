// The factors that a call puts on a head's logits and on its output, and its sink and slope.
#pragma once
#include "common/softmax.cuh"

// From a product of Q and K to a base-2 logit, but for a scale that each query head has.
template <class Params>
__device__ inline float logit_scale_of_kv_head(const Params& p, int kv_head) {
  return read_scale(p.qk_scale, p.qk_scale_tensor) * kLog2E * p.q_scale *
         read_scale(p.k_scale, p.k_scale_tensor, kv_head * p.k_scale_stride);
}

template <class Params>
__device__ inline float with_query_head_scale(const Params& p, float scale, int head) {
  return read_scale(scale, p.q_scale_tensor, head * p.q_scale_stride);
}

template <class Params>
__device__ inline float out_scale_of_kv_head(const Params& p, int kv_head) {
  return read_scale(p.out_scale, p.out_scale_tensor) *
         read_scale(p.v_scale, p.v_scale_tensor, kv_head * p.v_scale_stride);
}

template <class Params>
__device__ inline float sink_of(const Params& p, int head) {
  if (p.sinks_dtype == DType::kFp32) return static_cast<const float*>(p.sinks)[head];
  const uint32_t bits = static_cast<const uint16_t*>(p.sinks)[head];
  return p.sinks_dtype == DType::kBf16 ? unpack_pair<DType::kBf16>(bits).x
                                       : unpack_pair<DType::kFp16>(bits).x;
}

// The ALiBi paper's slopes interleave a second series when the head count is not a power of two.
template <class Params>
__device__ inline float alibi_slope_log2(const Params& p, int head, int num_heads) {
  const int whole = 0x80000000u >> __clz(num_heads);
  const float step = head < whole ? head + 1 : head - whole + 0.5f;
  const float standard = fast_exp2(-8 * step * fast_reciprocal(whole));
  return read_scale(p.alibi_slopes ? 1 : standard, p.alibi_slopes, head) * kLog2E;
}
