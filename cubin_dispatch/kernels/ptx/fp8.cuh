// Rounding to the 8-bit floats on any GPU: one instruction from sm_89 on, and arithmetic before it.
// Both round to nearest even, keep NaN, and take everything larger, infinity too, to the largest.
#pragma once
#include "generated/types.cuh"

template <DType kType>
__device__ inline uint32_t round_to_fp8_by_arithmetic(float value) {
  constexpr bool kIsE4m3 = kType == DType::kE4m3;
  constexpr int kFractionBits = kIsE4m3 ? 3 : 2, kBias = kIsE4m3 ? 7 : 15;
  constexpr int kDropped = 23 - kFractionBits;
  constexpr float kLargest = kIsE4m3 ? 448 : 57344, kLeastNormal = 1.0f / (1 << (kBias - 1));
  if (value != value) return 0x7f;
  const uint32_t sign = __float_as_uint(value) >> 31 << 7;
  const float size = fminf(fabsf(value), kLargest);
  // Subnormals count equal steps, and the step after the last is the first normal number.
  if (size < kLeastNormal)
    return sign | __float2int_rn(size * ((1 << kFractionBits) / kLeastNormal));
  const uint32_t bits = __float_as_uint(size) - ((127 - kBias) << 23);
  return sign | (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

// Two bytes, `low` at the lower address.
template <DType kType>
__device__ inline uint32_t round_pair_to_fp8(float low, float high) {
  static_assert(kType == DType::kE4m3 || kType == DType::kE5m2);
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  if constexpr (kType == DType::kE4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return round_to_fp8_by_arithmetic<kType>(low) | round_to_fp8_by_arithmetic<kType>(high) << 8;
#endif
}
