// From a tile's transposed logits to its weights in shared memory. A query row's keys are spread
// over all four warps, which compare their maxima only when a reference must move.
#pragma once
#include "hopper/mla/scoring.cuh"
#include "hopper/mla/widening/keys.cuh"

namespace mla {

constexpr int kThreadRows = kTileRows / 4;

// Number n of this thread's query rows.
__device__ inline int query_row_of_thread(int n) {
  return column_of(element_of(0, n)) + first_column_of_lane();
}

// The row that this thread looks after, if it is below kTileRows.
__device__ inline int own_row() { return threadIdx.x % kGroupThreads; }

// A key's scaled values may lie outside fp16, so they are counted in a power of two. Its weights
// make up for that: they come from logits that are higher by the unit's logarithm.
struct KeyUnits {
  float log2[2] = {}, inverse[2] = {1, 1};
  float largest = kLargestE4m3;  // that a value of this thread's keys can be

  // Leaves the accumulators their scales. Each of a key's four lanes takes a block.
  __device__ void choose(KeyScales& scales) {
    constexpr float kLeastBound = 0x1p-46f;  // keeps a sum of weights over units finite
    const int block = lane_index() % 4;
    const float* of_key[] = {scales.of_key[key_of_thread(0)], scales.of_key[key_of_thread(1)]};
    const float4 all[] = {load_four_shared(of_key[0]), load_four_shared(of_key[1])};
    const float mine[] = {of_key[0][block], of_key[1][block]};
    largest = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float most =
          fmaxf(fmaxf(fabsf(all[i].x), fabsf(all[i].y)), fmaxf(fabsf(all[i].z), fabsf(all[i].w)));
      const float bound = fmaxf(most * kLargestE4m3, kLeastBound);
      const Fp16Unit unit(bound);
      log2[i] = static_cast<int>(__float_as_uint(unit.value()) >> 23) - 127;
      inverse[i] = unit.inverse();
      largest = fmaxf(largest, bound);
      scales.relative[block][KeyScales::place_of(key_of_thread(i))] =
          pack_pair<DType::kFp16>(mine[i] * unit.inverse(), 0);
    }
  }
};

__device__ inline void scale_logits(Logits& logits, const KeyUnits& units, const Scratchpad& pad) {
#pragma unroll
  for (int i = 0; i < kTileRows / 2; ++i) {
    // The product is rounded, as the reference will be: see kLargeLogit.
    const float scale = pad.scales[column_of(i) + first_column_of_lane()];
    logits[i] = kHasScales ? __fmaf_rn(logits[i], scale, units.log2[row_of(i)])
                           : __fmul_rn(logits[i], scale);
  }
}

// `visible(row)` has a bit for each of the tile's keys.
template <class Visible>
__device__ inline void hide_keys(Logits& logits, Visible visible) {
#pragma unroll
  for (int n = 0; n < kThreadRows; ++n) {
    const uint32_t bits = visible(query_row_of_thread(n)) >> key_of_thread(0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!(bits >> 8 * i & 1)) logits[element_of(i, n)] = minus_infinity();
    }
  }
}

class Softmax {
 public:
  // The caller's warps must meet before the first update.
  __device__ explicit Softmax(Scratchpad& scratchpad) : pad(scratchpad) {
    if (own_row() < kTileRows) pad.references[own_row()] = kLowestLogit;
  }

  // Turns logits into weights, and leaves in `by` the factor for the earlier ones. The warps meet.
  __device__ void update(Logits& logits, const KeyUnits& units, Rescale& by) {
    float references[kThreadRows];
    bool must_move = false;
#pragma unroll
    for (int n = 0; n < kThreadRows; ++n) {
      references[n] = pad.references[query_row_of_thread(n)];
      must_move |= top_of(logits, n) - references[n] > kHeadroomLog2;
    }
    if (own_row() < kTileRows) by.exponents[own_row()] = Rescale::kOne;
    if (sync_threads_any<kAmongScorers, kGroupThreads>(must_move)) {
      move_references(logits, by);
#pragma unroll
      for (int n = 0; n < kThreadRows; ++n) {
        references[n] = pad.references[query_row_of_thread(n)];
        sums[n] *= by.factor(query_row_of_thread(n));
      }
    }
#pragma unroll
    for (int n = 0; n < kThreadRows; ++n) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float& logit = logits[element_of(i, n)];
        logit = fast_exp2(logit - references[n]);
        sums[n] = fmaf(logit, units.inverse[i], sums[n]);
      }
    }
    largest = fmaxf(largest, units.largest);
  }

  __device__ void end_rows(const Params& p, const Segment& segment, float (&factors)[kTileRows]) {
    const uint32_t warps_largest = __reduce_max_sync(kAllLanes, __float_as_uint(largest));
    if (lane_index() == 0) pad.largest_of_warp[warp_in_group()] = __uint_as_float(warps_largest);
    const float sum =
        over_keys([&](int n) { return sums[n]; }, [](float a, float b) { return a + b; });
    if (own_row() >= kTileRows) return;
    float bound = 0;
#pragma unroll
    for (const float each : pad.largest_of_warp) bound = fmaxf(bound, each);
    end_row(p, segment, own_row(), {pad.references[own_row()], sum, {1}}, bound, factors);
  }

 private:
  Scratchpad& pad;
  float sums[kThreadRows] = {};  // over this thread's keys alone
  float largest = 0;

  __device__ static float top_of(const Logits& logits, int n) {
    return fmaxf(logits[element_of(0, n)], logits[element_of(1, n)]);
  }

  // Combines all threads' `part(n)` for each row, and returns the result for `own_row()`.
  template <class Part, class Combine>
  __device__ float over_keys(Part part, Combine combine) {
#pragma unroll
    for (int n = 0; n < kThreadRows; ++n) {
      float value = part(n);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) {
        value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
      }
      if (lane_index() < 4) pad.of_warp[warp_in_group()][query_row_of_thread(n)] = value;
    }
    sync_threads<kAmongScorers, kGroupThreads>();
    const auto of = [&](int warp) { return pad.of_warp[warp][own_row() % kTileRows]; };
    return combine(combine(of(0), of(1)), combine(of(2), of(3)));
  }

  __device__ void move_references(const Logits& logits, Rescale& by) {
    const float top = over_keys([&](int n) { return top_of(logits, n); },
                                [](float a, float b) { return fmaxf(a, b); });
    if (own_row() < kTileRows) {
      float& reference = pad.references[own_row()];
      by.exponents[own_row()] = raise_reference(reference, fmaxf(top, reference));
    }
    sync_threads<kAmongScorers, kGroupThreads>();
  }
};

__device__ inline void store_weights(uint32_t stage, const Logits& weights) {
  const int row = lane_index() / 16 * 8 + lane_index() % 8;
  const uint32_t first =
      stage + Weights::offset_of(row, warp_in_group() * kWarpRows + (lane_index() & 8));
#pragma unroll
  for (int step = 0; step < kTileRows / 16; ++step) {
    const auto pair = [&](int i) {
      return pack_pair<kWeightType>(weights[8 * step + i], weights[8 * step + i + 1]);
    };
    store_matrices_transposed(first + 2 * step * Weights::kGroupBytes,
                              {pair(0), pair(2), pair(4), pair(6)});
  }
}

}  // namespace mla
