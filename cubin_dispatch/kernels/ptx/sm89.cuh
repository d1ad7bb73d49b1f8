// The 8-bit float conversions that sm_89 adds.
#pragma once
#include "ptx/sm80.cuh"

constexpr float kLargestE4m3 = 448;

template <>
__device__ inline uint32_t pack_pair<DType::kE4m3>(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline uint32_t pack_four_e4m3(float a, float b, float c, float d) {
  uint32_t four;
  asm("{ .reg .b16 low, high;"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// Four e4m3 values as two fp16 pairs; exact.
__device__ inline uint2 widen_e4m3(uint32_t four) {
  uint2 pairs;
  asm("{ .reg .b16 low, high;"
      "  mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low;"
      "  cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

// The same for either 8-bit type. An e5m2 is the top byte of an fp16.
template <DType kType>
__device__ inline uint2 widen(uint32_t four) {
  if constexpr (kType == DType::kE4m3) return widen_e4m3(four);
  return {__byte_perm(four, 0, 0x1404), __byte_perm(four, 0, 0x3424)};
}
