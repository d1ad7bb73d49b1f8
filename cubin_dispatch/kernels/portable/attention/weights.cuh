// From a tile's products to its weights: scale, cap, bias, mask and the online softmax.
#pragma once
#include "common/scales.cuh"
#include "portable/attention/config.cuh"

namespace portable {

// A row's reference follows its maximum only once that has risen so far, in base 2. Rescaling
// then becomes rare. Thin tiles have the time to keep the true maximum, whose weight is exact.
constexpr float kReferenceSlack = kTileRows > 16 ? 4 : 0;

struct Accumulator {
  Output out = {};
  float sum[2 * kRowBlocks] = {};  // over this thread's keys alone
  float reference[2 * kRowBlocks];

  __device__ Accumulator() {
#pragma unroll
    for (float& each : reference) each = kLowestLogit;
  }

  __device__ void scale_row(int row, float factor) {
    sum[row] *= factor;
#pragma unroll
    for (auto& block : out[row / 2]) block[row % 2 * 2] *= factor, block[row % 2 * 2 + 1] *= factor;
  }
};

// Calls visit(logit, its key counted from the thread's first).
template <class Visit>
__device__ inline void for_each_in_row(Logits& logits, int row, Visit visit) {
#pragma unroll
  for (int i = 0; i < kWarpKeys / 4; ++i) {
    visit(logits[row / 2][i / 2][row % 2 * 2 + i % 2], i / 2 * 8 + i % 2);
  }
}

__device__ inline bool has_cap_or_bias(const Params& p) { return p.soft_cap > 0 || p.alibi; }

// Those need the logits scaled first. Otherwise the softmax scales them, at no cost.
__device__ inline void cap_and_bias(const Params& p, Shared& smem, int first_key, Logits& logits) {
  const Work& work = smem.work;
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    for_each_in_row(logits, row,
                    [&](float& x, int) { x = __fmul_rn(x, logit_scales(smem).of[row]); });
  }
  if (p.soft_cap > 0) {
    const float cap = p.soft_cap * kLog2E, inverse = fast_reciprocal(cap);
#pragma unroll
    for (int row = 0; row < 2 * kRowBlocks; ++row) {
      for_each_in_row(logits, row, [&](float& x, int) { x = cap_logit(x, cap, inverse); });
    }
  }
  if (p.alibi) {
    const QueryRow mine(p, work, fresh_thread_index() % kWarpRows);
    const float my_slope = alibi_slope_log2(p, mine.head, p.num_kv_heads * p.group_size);
    const int my_distance = first_key - work.request.position_of(mine.token);
#pragma unroll
    for (int row = 0; row < 2 * kRowBlocks; ++row) {
      const float slope = __shfl_sync(kAllLanes, my_slope, warp_row_of(row));
      const float distance =
          __shfl_sync(kAllLanes, my_distance, warp_row_of(row)) + first_column_of_lane();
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
    const uint64_t bits = its >> first_column_of_lane();
    for_each_in_row(logits, row, [&](float& x, int key) {
      if (!(bits >> key & 1)) x = minus_infinity();
    });
  }
}

// No row's result depends on another's: one that keeps its reference is multiplied by exactly 1.
__device__ inline void update_softmax(const Params& p, Shared& smem, Accumulator& acc,
                                      Logits& logits) {
  RowScales scales = *(has_cap_or_bias(p) ? &smem.ones : &logit_scales(smem));
  float (&scale)[2 * kRowBlocks] = scales.of;
  float top[2 * kRowBlocks];
  bool is_unusual = false;
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    for_each_in_row(logits, row,
                    [&](float x, int key) { top[row] = key ? fmaxf(top[row], x) : x; });
    is_unusual |= fmaf(top[row], scale[row], -acc.reference[row]) > kReferenceSlack;
    is_unusual |= fabsf(acc.reference[row]) > kLargeLogit;
  }
  if (__any_sync(kAllLanes, is_unusual)) {
    bool has_large = false;
#pragma unroll
    for (int row = 0; row < 2 * kRowBlocks; ++row) {
      const float highest = max_over_row(top[row]), old = acc.reference[row];
      const bool has_risen = fmaf(highest, scale[row], -old) > kReferenceSlack;
      acc.reference[row] = has_risen ? __fmul_rn(highest, scale[row]) : old;
      acc.scale_row(row, fast_exp2(old - acc.reference[row]));
      has_large |= fabsf(acc.reference[row]) > kLargeLogit;
    }
    if (has_large) {
#pragma unroll
      for (int row = 0; row < 2 * kRowBlocks; ++row) {
        if (fabsf(acc.reference[row]) <= kLargeLogit) continue;
        for_each_in_row(logits, row, [&](float& x, int) { x = __fmul_rn(x, scale[row]); });
        scale[row] = 1;
      }
    }
  }
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    for_each_in_row(logits, row, [&](float& x, int) {
      x = fast_exp2(fmaf(x, scale[row], -acc.reference[row]));
      acc.sum[row] += x;
    });
  }
}

}  // namespace portable
