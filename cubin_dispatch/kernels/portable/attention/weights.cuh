// From a tile's products to its weights: scale, cap, bias, mask and the online softmax.
#pragma once
#include "common/scales.cuh"
#include "portable/attention/masks.cuh"

namespace portable {

// A row's reference follows its maximum only once that has risen so far, in base 2. Rescaling
// then becomes rare. Thin tiles have the time to keep the true maximum, whose weight is exact.
constexpr int kReferenceSlack = kTileRows > 16 ? 8 : 0;

struct Accumulator {
  Output out = {};
  float sum[2 * kRowBlocks] = {};  // over this thread's keys alone
  float reference[2 * kRowBlocks];
  float most_usual_sum = -1;  // of a tile; negative while a reference is large

  __device__ Accumulator() {
#pragma unroll
    for (float& each : reference) each = kLowestLogit;
  }

  __device__ void scale_row(int row, float factor) {
    sum[row] = __fmul_rn(sum[row], factor);  // or one of the loops might fuse it, and differ
#pragma unroll
    for (auto& block : out[row / 2]) block[row % 2 * 2] *= factor, block[row % 2 * 2 + 1] *= factor;
  }
};

__device__ inline int first_key_of_lane() { return thread_index() % 4 * 2; }

// Calls visit(logit, its key counted from the thread's first).
template <class Visit>
__device__ inline void for_each_in_row(Logits& logits, int row, Visit visit) {
#pragma unroll
  for (int i = 0; i < kWarpKeys / 4; ++i) {
    visit(logits[row / 2][i / 2][row % 2 * 2 + i % 2], i / 2 * 8 + i % 2);
  }
}

// Those need the logits scaled first. Otherwise the softmax scales them, at no cost.
__device__ inline void cap_and_bias(const Params& p, const Work& work, int first_key,
                                    RowScales& scales, Logits& logits) {
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    for_each_in_row(logits, row, [&](float& x, int) { x = __fmul_rn(x, scales.of[row]); });
    scales.of[row] = 1;
  }
  if (work.soft_cap > 0) {
    const float cap = work.soft_cap * kLog2E, inverse = fast_reciprocal(cap);
#pragma unroll
    for (int row = 0; row < 2 * kRowBlocks; ++row) {
      for_each_in_row(logits, row, [&](float& x, int) { x = cap_logit(x, cap, inverse); });
    }
  }
  if (p.alibi) {
    const QueryRow mine(p, work, fresh_thread_index() % kWarpRows);
    const float my_slope = alibi_slope_log2(p, mine.head, work.num_heads);
    const int my_distance = first_key - work.request.position_of(mine.token);
#pragma unroll
    for (int row = 0; row < 2 * kRowBlocks; ++row) {
      const float slope = __shfl_sync(kAllLanes, my_slope, warp_row_of(row));
      const float distance =
          __shfl_sync(kAllLanes, my_distance, warp_row_of(row)) + first_key_of_lane();
      for_each_in_row(logits, row, [&](float& x, int key) { x = fmaf(slope, distance + key, x); });
    }
  }
}

// Each lane brings the bits of one row.
__device__ inline void hide_keys(uint64_t visible, Logits& logits) {
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    const uint64_t its =
        kWarpKeys > 32 ? __shfl_sync(kAllLanes, visible, warp_row_of(row))
                       : __shfl_sync(kAllLanes, static_cast<uint32_t>(visible), warp_row_of(row));
    const uint64_t bits = its >> first_key_of_lane();
    for_each_in_row(logits, row, [&](float& x, int key) {
      if (!(bits >> key & 1)) x = minus_infinity();
    });
  }
}

__device__ inline void adjust_logits(const Params& p, const Work& work, int first_key,
                                     RowScales& scales, Logits& logits) {
  const KeyRange plain = work.seen_by_all;
  const bool is_masked = (first_key < plain.begin) | (first_key + kWarpKeys > plain.end);
  if (is_masked | work.has_cap_or_bias) {
    if (work.has_cap_or_bias) cap_and_bias(p, work, first_key, scales, logits);
    if (is_masked) hide_keys(visible_to_lane(p, work, first_key), logits);
  }
}

// No row's result depends on another's: one that keeps its reference is multiplied by exactly 1.
template <bool kIsRare>
__device__ inline void follow_maxima(Accumulator& acc, RowScales& scales, Logits& logits) {
  float (&scale)[2 * kRowBlocks] = scales.of;
  float top[2 * kRowBlocks];
  bool is_unusual = acc.most_usual_sum < 0;
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    for_each_in_row(logits, row,
                    [&](float x, int key) { top[row] = key ? fmaxf(top[row], x) : x; });
    is_unusual |= fmaf(top[row], scale[row], -acc.reference[row]) > kReferenceSlack;
  }
  if (kIsRare && !__any_sync(kAllLanes, is_unusual)) return;
  bool has_large = false;
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    const float highest = max_over_row(top[row]), old = acc.reference[row];
    const bool has_risen = fmaf(highest, scale[row], -old) > kReferenceSlack;
    acc.reference[row] = has_risen ? __fmul_rn(highest, scale[row]) : old;
    acc.scale_row(row, fast_exp2(old - acc.reference[row]));
    has_large |= fabsf(acc.reference[row]) > kLargeLogit;
  }
  acc.most_usual_sum = has_large ? -1 : 0.99f * (1 << kReferenceSlack);
  if (!has_large) return;
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    if (fabsf(acc.reference[row]) <= kLargeLogit) continue;
    for_each_in_row(logits, row, [&](float& x, int) { x = __fmul_rn(x, scale[row]); });
    scale[row] = 1;
  }
}

__device__ inline void exponentiate(const Accumulator& acc, const RowScales& scales,
                                    const Logits& logits, Weights& weights,
                                    float (&sums)[2 * kRowBlocks]) {
#pragma unroll
  for (int keys = 0; keys < kWarpKeys / 16; ++keys) {
#pragma unroll
    for (int rows = 0; rows < kRowBlocks; ++rows) {
      const auto pair = [&](int eight, int half) {
        const int row = 2 * rows + half;
        const float* x = logits[rows][2 * keys + eight] + 2 * half;
        const float a = fast_exp2(fmaf(x[0], scales.of[row], -acc.reference[row]));
        const float b = fast_exp2(fmaf(x[1], scales.of[row], -acc.reference[row]));
        sums[row] = (keys || eight ? sums[row] + a : a) + b;
        return pack_pair<kMathType>(a, b);
      };
      weights[keys][rows] = {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
    }
  }
}

// With kGuesses, the old references are tried first, which spares finding the maxima. Sums that
// stay within the slack show that no row has risen, so both ways give the same bits.
template <bool kGuesses>
__device__ inline void update_softmax(Accumulator& acc, RowScales& scales, Logits& logits,
                                      Weights& weights) {
  float sums[2 * kRowBlocks];
  bool is_unusual = false;
  if constexpr (kGuesses) {
    exponentiate(acc, scales, logits, weights, sums);
#pragma unroll
    for (float sum : sums) is_unusual |= sum > acc.most_usual_sum;
  }
  if (!kGuesses || __builtin_expect(__any_sync(kAllLanes, is_unusual), 0)) {
    follow_maxima<!kGuesses>(acc, scales, logits);
    exponentiate(acc, scales, logits, weights, sums);
  }
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) acc.sum[row] += sums[row];
}

}  // namespace portable
