// Turns a tile of logits into softmax weights.
#pragma once
#include "common/scales.cuh"
#include "hopper/prefill/custom_mask.cuh"
#include "ptx/sm90a.cuh"

namespace prefill {

constexpr int kLogits = kTileKeys / 2;
using Logits = float[kLogits];
using Output = float[kValueDim / 2];

// 8-bit weights are scaled up, to keep small ones from vanishing.
constexpr float kWeightScaleLog2 = kWeightBytes == 1 ? 8 : 0;

__device__ inline int tile_row(int math_warp, int half) {
  return math_warp * 16 + half * 8 + lane_index() / 4;
}

struct RowState {
  float scale[2];  // from a product to a base-2 logit
  // A weight is 2^(logit - max). It is near enough to the largest logit, less kWeightScaleLog2.
  float max[2] = {kLowestLogit, kLowestLogit};
  float sum[2] = {0, 0};  // over this thread's keys alone
  float rescale[2];       // what the output must be multiplied by, if `must_rescale`
  bool must_rescale;
  bool is_plain;        // the scale can wait until the exponent, and nothing else is applied
  float late_scale[2];  // what of it is left for the exponent
  uint32_t mask_bits[2];

  __device__ RowState(const Params& p, const WorkTile& work, int math_warp) {
    set_scales(p, work, math_warp, {1, 1});
  }

  // `query_units` are what a 1 in each of the two rows of Q is worth.
  __device__ void set_scales(const Params& p, const WorkTile& work, int math_warp,
                             float2 query_units) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row(p, work, tile_row(math_warp, half));
      scale[half] = with_query_head_scale(p, work.logit_scale, row.head) *
                    (half ? query_units.y : query_units.x);
      // A row past the last token may hold anything, and would slow its warp if it were large.
      if (row.token >= work.num_tokens) scale[half] = 1e-37f;
    }
    is_plain = __all_sync(kAllLanes, scale[0] > 0 && scale[1] > 0) && p.soft_cap == 0 && !p.alibi;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      late_scale[half] = is_plain ? scale[half] : 1;
      // Changes nothing, but where registers allow, keeps it from being chosen again in each tile.
      if (kMathRegisters >= 224) late_scale[half] = __shfl_sync(kAllLanes, late_scale[half], 0, 4);
    }
  }

  // Such a row takes its weights the slow way in every tile: see kLargeLogit.
  __device__ bool is_large(int half) const {
    return fabsf(max[half]) >= kLargeLogit && fabsf(max[half]) < -kLowestLogit;
  }
};

__device__ inline void shape_logits(const Params& p, const WorkTile& work, const RowState& rows,
                                    int math_warp, int first_key, Logits& logits) {
#pragma unroll
  for (int i = 0; i < kLogits; ++i) logits[i] *= rows.scale[row_of(i)];
  if (p.soft_cap > 0) {
    const float cap = p.soft_cap * kLog2E;
    float inverse = fast_reciprocal(cap);
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      logits[i] = cap_logit(logits[i], cap, inverse);
      // Changes nothing, but keeps the compiler from starting them all at once and then spilling.
      if (i % 8 == 7) inverse = fminf(inverse, fabsf(logits[i - 3]) + inverse);
    }
  }
  if (p.alibi) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow row(p, work, tile_row(math_warp, half));
      const float slope = alibi_slope_log2(p, row.head, num_heads(p));
      const float distance = first_key + first_column_of_lane() - work.first_position - row.token;
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        if (row_of(i) == half) logits[i] += slope * (distance + column_of(i));
      }
      pin_registers(logits);  // one row at a time, or the compiler spills
    }
  }
}

// Each of the four lanes that share a row takes the bits of 32 keys, while the products still run.
__device__ inline void fetch_custom_mask(const Params& p, const WorkTile& work, RowState& rows,
                                         int math_warp, int first_key) {
  static_assert(kTileKeys <= 4 * 32);
  if constexpr (kHasCustomMask) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = QueryRow(p, work, tile_row(math_warp, half)).token;
      rows.mask_bits[half] = custom_mask_bits(p, work, token, first_key + lane_index() % 4 * 32);
    }
  }
}

__device__ inline void apply_custom_mask(const RowState& rows, Logits& logits) {
#pragma unroll
  for (int i = 0; i < kLogits; i += 16) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bits =
          __shfl_sync(kAllLanes, rows.mask_bits[half], i / 16, 4) >> first_column_of_lane();
#pragma unroll
      for (int n = 0; n < 16 && i + n < kLogits; ++n) {
        if (row_of(n) == half && !(bits >> column_of(n) & 1)) {
          logits[i + n] = minus_infinity();
        }
      }
    }
  }
}

__device__ inline void mask_logits(const Params& p, const WorkTile& work, int math_warp,
                                   int first_key, Logits& logits) {
  const bool has_left_edge = first_key < work.plain.begin;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int position = work.first_position + QueryRow(p, work, tile_row(math_warp, half)).token;
    const KeyRange seen = keys_seen_from(p, position, work.live.end);
    const int origin = first_key + first_column_of_lane();
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      if (row_of(i) == half && column_of(i) >= seen.end - origin) logits[i] = minus_infinity();
    }
    if (has_left_edge) {
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        if (row_of(i) == half && column_of(i) < seen.begin - origin) {
          logits[i] = minus_infinity();
        }
      }
    }
  }
}

// The weights as wgmma's A operand. x and z belong to a thread's first row, y and w to its second.
struct Weights {
  static constexpr int kSteps = kTileKeys * kWeightBytes / 32;
  uint4 steps[kSteps];

  template <class Exponent>
  __device__ void take(Exponent exponent_of, float (&sum)[2]) {
    float sums[4] = {};
    const auto weight = [&](int i) {
      const float w = fast_exp2(exponent_of(i));
      sums[i % 4] = i < 4 ? w : sums[i % 4] + w;
      return w;
    };
    const auto word = [&](int i) {
      const float a = weight(i), b = weight(i + 1);
      if constexpr (kWeightBytes == 1) {
        const float c = weight(i + 4), d = weight(i + 5);
        return pack_four_e4m3(a, b, c, d);
      } else {
        return pack_pair<kWeightType>(a, b);
      }
    };
    constexpr int kStride = 8 / kWeightBytes;
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const int i = 2 * kStride * s;
      steps[s] = {word(i), word(i + 2), word(i + kStride), word(i + kStride + 2)};
    }
    sum[0] = sums[0] + sums[1];
    sum[1] = sums[2] + sums[3];
  }

  // Whether this thread has a weight in the row that its type might not hold.
  __device__ bool overflows(int half, float sum) const {
    if constexpr (kWeightBytes == 2) return sum > 4096;
    uint32_t carries = 0;  // 0x7e is the largest e4m3, and what every larger value became
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const uint4 w = steps[s];
      carries |= ((half ? w.y : w.x) + 0x02020202) | ((half ? w.w : w.z) + 0x02020202);
    }
    return carries & 0x80808080;
  }
};

// e4m3 has no range to spare, so how far to stand above a tile's maximum is a trade. A maximum that
// towers over the rest, like an attention sink's, is unlikely to be passed, and the rest need all
// the range below it. One among equals will be passed. Whole steps keep its own weight exact.
__device__ inline float headroom(float top, float top_of_lane) {
  float least = fminf(top_of_lane, __shfl_xor_sync(kAllLanes, top_of_lane, 1));
  least = fminf(least, __shfl_xor_sync(kAllLanes, least, 2));
  return ceilf(fmaxf(least + 5 - top, 0));
}

__device__ inline void raise_max(const Params& p, RowState& rows, const Logits& logits,
                                 const float (&scale)[2], const uint32_t (&lanes_asking)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float tops[4];
#pragma unroll
    for (int n = 0; n < kLogits / 2; ++n) {
      const float logit = logits[element_of(half, n)];
      tops[n % 4] = n < 4 ? logit : fmaxf(tops[n % 4], logit);
    }
    const float mine = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])) * scale[half];
    float top = max_over_row(mine);
    if (kWeightBytes == 1 && !p.softmax_stats) top += headroom(top, mine);
    if (kWeightBytes == 1) top = __fadd_ru(top, -kWeightScaleLog2);
    const bool is_asked = lanes_asking[half] >> (lane_index() & ~3) & 15;
    const float max = is_asked ? fmaxf(top, rows.max[half]) : rows.max[half];
    rows.rescale[half] = fast_exp2(rows.max[half] - max);
    rows.sum[half] *= rows.rescale[half];
    rows.max[half] = max;
  }
}

// Finding the maximum is a quarter of the work, and an earlier tile's nearly always serves. So the
// weights are first taken against that, and taken again only if they overflow. Each row decides
// alone, so that its bits do not depend on its neighbours.
__device__ inline void exponentiate(const Params& p, RowState& rows, const Logits& logits,
                                    bool wants_max, Weights& weights) {
  const float scale[2] = {rows.late_scale[0], rows.late_scale[1]};
  uint32_t asking[2] = {kAllLanes, kAllLanes};
  float sum[2];
  if (!wants_max) {
    weights.take([&](int i) { return fmaf(logits[i], scale[row_of(i)], -rows.max[row_of(i)]); },
                 sum);
    asking[0] = __ballot_sync(kAllLanes, weights.overflows(0, sum[0]) | rows.is_large(0));
    asking[1] = __ballot_sync(kAllLanes, weights.overflows(1, sum[1]) | rows.is_large(1));
  }
  rows.must_rescale = asking[0] | asking[1];
  if (rows.must_rescale) {
    raise_max(p, rows, logits, scale, asking);
    // A large row's product is rounded, as its maximum was. The others keep their bits.
    const float first[] = {rows.is_large(0) ? scale[0] : 1, rows.is_large(1) ? scale[1] : 1};
    const float second[] = {rows.is_large(0) ? 1 : scale[0], rows.is_large(1) ? 1 : scale[1]};
    const auto exponent_of = [&](int i) {
      return fmaf(logits[i] * first[row_of(i)], second[row_of(i)], -rows.max[row_of(i)]);
    };
    weights.take(exponent_of, sum);
  }
  rows.sum[0] += sum[0];
  rows.sum[1] += sum[1];
}

__device__ inline void take_weights(const Params& p, const WorkTile& work, RowState& rows,
                                    int math_warp, int first_key, bool is_first, bool needs_mask,
                                    Logits& logits, Weights& weights) {
  // Most tiles need none of this, and one jump past it all costs them less than two.
  if (__builtin_expect(!rows.is_plain | needs_mask | kHasCustomMask, 0)) {
    if (!rows.is_plain) shape_logits(p, work, rows, math_warp, first_key, logits);
    if constexpr (kHasCustomMask) apply_custom_mask(rows, logits);
    if (needs_mask) mask_logits(p, work, math_warp, first_key, logits);
  }
  exponentiate(p, rows, logits, is_first || p.finds_every_max, weights);
}

}  // namespace prefill
