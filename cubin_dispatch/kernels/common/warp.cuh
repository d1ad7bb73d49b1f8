// Small things that the lanes of a warp do together.
#pragma once
#include "ptx/sm80.cuh"

__device__ inline int lane_index() { return threadIdx.x % 32; }

// The shuffle shows the compiler that all lanes agree, so that it can use uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_index() { return uniform(threadIdx.x / 32); }

// Only the first `lanes` get the right sum. Fewer save steps.
template <class Integer>
__device__ inline Integer inclusive_sum(Integer value, int lanes = 32, int lane = lane_index()) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) break;
    const Integer below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += below;
  }
  return value;
}

// Over each aligned run of `lanes`, a power of two.
template <class Combine>
__device__ inline float across_lanes(float value, int lanes, Combine combine) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}
