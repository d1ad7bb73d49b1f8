// Half of a segment's output columns, summed over 16-bit values: O = P V.
#pragma once
#include "hopper/mla/rows.cuh"

namespace mla {

class WideOutput {
 public:
  __device__ void accumulate(uint32_t stage, int half, const Rescale& by) {
    rescale(by);
    const uint64_t weights = Weights::descriptor(stage);
    const uint32_t group_bytes = Stage::group_bytes(half);
    const uint64_t values =
        matrix_descriptor<kPanelBytes>(stage + Stage::start_of(half), kAtomBytes, group_bytes);
    pin_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      Wgmma<kWeightType, kColumns>::issue<true>(sums, moved(weights, 32 * step),
                                                moved(values, 2 * step * group_bytes), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(sums);
  }

  // Goes through this half's values in `stage`, so that whole lines are written. Calls `release`
  // as soon as the stage may be refilled.
  template <class Release>
  __device__ void store(const Params& p, const Segment& segment, const float* factors, Stage& stage,
                        int half, Release release) const {
    const int first_row = warp_in_group() * kWarpRows, my_row = first_row + lane_index() % 16;
    float factor[] = {factors[row_of_thread(0)], factors[row_of_thread(1)]};
    const bool is_split = uniform(segment.is_split()), is_fp16 = writes_fp16(p, is_split);
    const float unit = is_split ? choose_units(factor) : 1;
    if (half == 0) sync_threads<kInFirstHalf, kGroupThreads>();
    if (half == 1) sync_threads<kInSecondHalf, kGroupThreads>();
    const uint32_t first =
        shared_address(&stage) + Stage::offset_of(half, my_row, lane_index() / 16 * 16);
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const auto pair = [&](int i) {
        const float* two = sums + 8 * step + 2 * i;
        return pack_result(is_fp16, two[0] * factor[i % 2], two[1] * factor[i % 2]);
      };
      store_matrices((first ^ step % 4 * 32) + step / 4 * kAtomBytes,
                     {pair(0), pair(1), pair(2), pair(3)});
    }
    __syncwarp();

    // Eight lanes take a row, and each a chunk of every panel.
    const int chunk = lane_index() % 8, row = lane_index() / 8;
    uint4 chunks[kWarpRows / 4][kHalfPanels];
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i) {
      const uint32_t start = Stage::offset_of(half, first_row + 4 * i + row, 16 * chunk);
#pragma unroll
      for (int panel = 0; panel < kHalfPanels; ++panel) {
        chunks[i][panel] = reinterpret_cast<const uint4&>(stage.bytes[start + panel * kAtomBytes]);
      }
    }
    release();
    if (const int row = row_of_thread(lane_index() % 2);
        is_split && lane_index() % 4 < 2 && row < live_rows(p, segment.request)) {
      summary_of(p, segment, row).set_unit(half, unit);
    }
    uint16_t* mine = destination_of(p, segment, my_row);
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i) {
      uint16_t* destination = pointer_of_lane(mine, 4 * i + row);
      uint4* line = reinterpret_cast<uint4*>(destination + half * kColumns) + chunk;
#pragma unroll
      for (int panel = 0; panel < kHalfPanels; ++panel) {
        if (destination) __stwb(line + 8 * panel, chunks[i][panel]);
      }
    }
  }

 private:
  static constexpr int kColumns = kLatentDim / 2;

  float sums[kColumns / 2] = {};

  __device__ void rescale(const Rescale& by) {
    const float factors[] = {by.factor(row_of_thread(0)), by.factor(row_of_thread(1))};
    if (!__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i] *= factors[row_of(i)];
  }

  // Divides the factors by the units. Returns the first row's in even lanes, else the second's.
  __device__ float choose_units(float (&factor)[2]) const {
    float largest[4] = {}, units[2];
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      // A pair's sum will do as a bound, and the GPU adds twice as fast as it compares.
      float& bound = largest[2 * row_of(i) + i / 4 % 2];
      bound = fmaxf(bound, fabsf(sums[i]) + fabsf(sums[i + 1]));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Fp16Unit unit(max_over_row(fmaxf(largest[2 * i], largest[2 * i + 1])) * factor[i]);
      factor[i] *= unit.inverse();
      units[i] = unit.value();
    }
    return lane_index() % 2 ? units[1] : units[0];
  }
};

}  // namespace mla
