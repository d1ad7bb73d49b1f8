// The factors that a call puts on a head's logits and on its output.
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
