// What the scorers of both kernels do alike: they post the segments, keep each row's reference
// logit, find what it sees, and tell how a segment ends.
// The accumulators watch a scorer's waits, since they in turn wait for all that it does.
#pragma once
#include "common/mask.cuh"
#include "hopper/mla/loader.cuh"
#include "hopper/mla/rows.cuh"
#include "hopper/mla/schedule.cuh"

namespace mla {

// A row's reference logit moves only when a logit exceeds it by this much, so that the accumulators
// seldom rescale. Weights then reach 2^8, which is well within fp16.
constexpr float kHeadroomLog2 = 8;

// Returns the exponent of the factor for earlier weights. `highest` is not below the reference.
__device__ inline uint32_t raise_reference(float& reference, float highest) {
  const float rise = fminf(ceilf(highest - reference), Rescale::kOne);
  const uint32_t exponent = Rescale::kOne - static_cast<uint32_t>(rise);
  reference = exponent ? reference + rise : highest;
  return exponent;
}

__device__ inline int first_masked_tile(const Params& p, const Request& request) {
  return uniform(keys_seen_by_all(p, request).end / kTileKeys);
}

// A bit for each of the tile's keys.
__device__ inline uint64_t seen_by_row(const Params& p, const Request& request, int row, int tile) {
  const int token = max(min(QueryRow(p, row).token, request.q_len - 1), 0);
  return visible_keys(p, request, token, tile * kTileKeys);
}

// Unused slots may hold anything, and a zero weight would not cancel a NaN.
__device__ inline void clear_values_from(Stage& stage, int first_key) {
  constexpr int kHalfChunks = kHalfBytes / 16, kChunks = 2 * kHalfChunks;
  const int chunk = threadIdx.x % kChunks;
#pragma unroll 1
  for (int first = uniform(first_key); first < kTileKeys; first += kGroupThreads / kChunks) {
    const int key = first + threadIdx.x % kGroupThreads / kChunks;
    const uint32_t offset = Stage::offset_of(chunk / kHalfChunks, key, chunk % kHalfChunks * 16);
    if (key < kTileKeys) reinterpret_cast<uint4&>(stage.bytes[offset]) = {};
  }
}

__device__ inline Segment next_segment(Schedule& schedule) {
  Segment segment = {{-1}};
  schedule.next(segment);
  return segment;
}

// Runs on one warp. The slot is free: the accumulators have taken a later segment's ending.
__device__ inline void post_segment(Shared& smem, const Segment& segment, Progress progress,
                                    uint32_t number) {
  __syncwarp();
  // Every lane stores: a branch here would cost the tile loop its uniform registers.
  smem.segments[number % kQueuedSegments] = segment;
  smem.progress = progress;
  __syncwarp();
  barrier_arrive(smem.posted[number % kQueuedSegments]);
}

// Returns whether this is the warp that posts the segments. That is the last, since the first ones
// may have a query to fetch. Another runs the same code early, to guess what to prefetch.
__device__ inline bool post_first_segments(const Params& p, Shared& smem) {
  const bool schedules = uniform(warp_in_group()) == kGroupWarps - 1;
  const bool guesses = uniform(warp_in_group()) == kGroupWarps - 2 && p.prefetch_tiles;
  if (!guesses) wait_for_previous_grid();
  if (schedules || guesses) {
    Schedule schedule(p, guesses);
#pragma unroll 1
    for (int number = 0; number < kSegmentsAhead; ++number) {
      const Segment segment = next_segment(schedule);
      if (guesses) {
        if (segment.request.index >= 0) warm_l2(p, segment);
        break;
      }
      if (!kFixedChunks && number == 0) smem.remainder = Remainder::of(segment);
      post_segment(smem, segment, schedule, number);
    }
  }
  __syncwarp();
  wait_for_previous_grid();
  return schedules;
}

// No 8-bit value exceeds `largest`, so no average does. With 16 bits the accumulators choose units.
__device__ inline void end_row(const Params& p, const Segment& segment, int row, Partial total,
                               float largest, float (&factors)[kTileRows]) {
  if (segment.request.corrupt) total.sum = not_a_number();
  if (row >= live_rows(p, segment.request)) return;
  if (segment.is_split()) {
    RowSummary& summary = summary_of(p, segment, row);
    summary.lse = total.lse();
    const Fp16Unit unit(largest);
    for (int half = 0; half < 2 && kIsFp8; ++half) summary.set_unit(half, unit.value());
    factors[row] = total.normalised(kIsFp8 ? unit.inverse() : 1).x;
  } else {
    factors[row] = finish_row(p, segment.request, row, total.max, total.sum, true);
  }
}

// `end_rows` calls end_row for each row.
template <class EndRows>
__device__ inline void end_segment(const Params& p, Shared& smem, uint32_t number, bool schedules,
                                   EndRows end_rows) {
  const RingCursor<1> ending{smem.ending_barriers, 0, number % 2};
  barrier_wait_watched(ending.barriers.free[0], ending.lap_parity ^ 1);
  end_rows();
  __syncwarp();
  barrier_arrive(ending.full());
  if (!schedules) return;
  Schedule schedule(p, smem.progress);
  const Segment segment = next_segment(schedule);
  post_segment(smem, segment, schedule, number + kSegmentsAhead);
}

}  // namespace mla
