// From a tile's logits to its weights in shared memory: the masks, and the running softmax.
#pragma once
#include "hopper/mla/query.cuh"
#include "hopper/mla/scoring.cuh"

namespace mla {

struct Softmax {
  float reference[2] = {kLowestLogit, kLowestLogit};
  float sum[2] = {};  // over this thread's keys alone

  // Then the logits are scaled and rounded first, as the reference was: see kLargeLogit.
  __device__ bool is_large() const {
    return fmaxf(fabsf(reference[0]), fabsf(reference[1])) >= kLargeLogit;
  }

  // Turns logits into weights, and leaves in `by` the factor for the earlier ones.
  __device__ void update(Logits& logits, float scale_log2, Rescale& by) {
    float top[2];
    uint32_t exponent[2] = {Rescale::kOne, Rescale::kOne};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = logits[2 * row], odd = logits[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < kTileKeys / 2; i += 4) {
        even = fmaxf(even, logits[i]);
        odd = fmaxf(odd, logits[i + 1]);
      }
      top[row] = __fmul_rn(fmaxf(even, odd), scale_log2);
    }
    const float excess = fmaxf(top[0] - reference[0], top[1] - reference[1]);
    float late_scale = scale_log2;
    if (__any_sync(kAllLanes, excess > kHeadroomLog2 || is_large())) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float highest = max_over_row(fmaxf(top[row], reference[row]));
        exponent[row] = raise_reference(reference[row], highest);
        sum[row] *= __uint_as_float(exponent[row] << 23);
      }
      if (is_large()) {
#pragma unroll
        for (float& logit : logits) logit = __fmul_rn(logit, scale_log2);
        late_scale = 1;
      }
    }
    if (lane_index() % 4 == 0) {
      by.exponents[row_of_thread(0)] = exponent[0];
      by.exponents[row_of_thread(1)] = exponent[1];
    }
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      logits[i] = fast_exp2(fmaf(logits[i], late_scale, -reference[row_of(i)]));
      sum[row_of(i)] += logits[i];
    }
  }
};

__device__ inline void hide_keys(Logits& logits, int row, uint64_t visible) {
  visible >>= first_column_of_lane();
#pragma unroll
  for (int i = 0; i < kTileKeys / 4; ++i) {
    float& logit = logits[element_of(row, i)];
    if (!(visible >> column_of(element_of(row, i)) & 1)) logit = minus_infinity();
  }
}

__device__ inline void store_weights(uint32_t stage, const Logits& weights) {
  const uint32_t first =
      stage + Weights::offset_of(warp_in_group() * 16 + lane_index() % 16, lane_index() / 16 * 8);
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
    const auto pair = [&](int i) {
      return pack_pair<kWeightType>(weights[8 * step + i], weights[8 * step + i + 1]);
    };
    store_matrices(first ^ 32 * step, {pair(0), pair(2), pair(4), pair(6)});
  }
}

}  // namespace mla
