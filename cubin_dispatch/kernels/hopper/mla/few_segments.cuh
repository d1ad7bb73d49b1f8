// Merges a request of few segments in the CTA that has the last one, once its own work is done.
// That spares the start of a merger, and the CTA still waits only for earlier ones.
#pragma once
#include "hopper/mla/rows.cuh"

namespace mla {

constexpr int kRowLanes = 16, kLaneChunks = kLatentDim / 8 / kRowLanes;

// A lane takes every sixteenth chunk of eight columns, and has all its loads in flight at once.
__device__ inline void merge_few_in_row(const Params& p, const Segment& segment, int row) {
  const SegmentRecords records(p, segment);
  const int lane = threadIdx.x % kRowLanes;
  RowSummary summaries[kFewSegments];
  uint4 chunks[kFewSegments][kLaneChunks];
#pragma unroll
  for (int i = 0; i < kFewSegments; ++i) {
    const bool exists = i < 2 || i < records.num_segments();
    const int rank = segment.first_rank + i;
    const auto* values = reinterpret_cast<const uint4*>(records.row_of(rank, row)) + lane;
    summaries[i] =
        exists ? RowSummary::load(records.summary_of(rank, row)) : RowSummary::of_no_keys();
#pragma unroll
    for (int j = 0; j < kLaneChunks; ++j) {
      chunks[i][j] = exists ? load_coherent(values + j * kRowLanes) : uint4{};
    }
  }
  uint4* out = reinterpret_cast<uint4*>(output_row(p, segment.request, row)) + lane;
  float weights[kFewSegments], top = kLowestLogit, sum = 0;
#pragma unroll
  for (const RowSummary& summary : summaries) top = fmaxf(top, summary.lse);
#pragma unroll
  for (int i = 0; i < kFewSegments; ++i) sum += weights[i] = fast_exp2(summaries[i].lse - top);
  const float factor = finish_row(p, segment.request, row, top, sum, lane == 0);
#pragma unroll
  for (int j = 0; j < kLaneChunks; ++j) {
    WeightedSum sums;
#pragma unroll
    for (int i = 0; i < kFewSegments; ++i) {
      sums.add(chunks[i][j], weights[i] * factor * summaries[i].unit(j >= kLaneChunks / 2));
    }
    __stwb(out + j * kRowLanes, sums.packed(p));
  }
}

// Every accumulator thread calls this last, with the CTA's remainder.
__device__ inline void merge_few_segments(const Params& p, const Segment& segment) {
  const SegmentRecords records(p, segment);
  const int rows = live_rows(p, segment.request);
  if (rows == 0 || !records.are_few()) return;
  if (threadIdx.x < records.num_segments() - 1) records.claim(segment.first_rank + threadIdx.x);
  sync_threads<kAmongAccumulators, 2 * kGroupThreads>();
#pragma unroll 1
  for (int row = threadIdx.x / kRowLanes; row < rows; row += 2 * kGroupThreads / kRowLanes) {
    merge_few_in_row(p, segment, row);
  }
}

}  // namespace mla
