// A CTA of the grid's second layer: merges its patch of a request that has many segments.
//
// It waits only for CTAs of the first layer, which wait only for earlier ones. Assuming that the
// GPU starts them earlier, the wait ends even when the grid is not resident all at once; where
// that fails, it traps.
#pragma once
#include "hopper/mla/rows.cuh"
#include "hopper/mla/schedule.cuh"

namespace mla {

// Enough for one row of as many segments as there can be ranks, and for the share of 64 rows that
// falls to a merger with any smaller number of segments.
constexpr int kMergedRows = kMaxRanks;
static_assert(kMergedRows >= 2 * kTileRows + 2);

struct MergerShared {
  uint4 chunks[kMergedRows * (kLatentDim / 8 + 1)];  // of eight columns; by segment, then by row
  float weights[2][kMergedRows];                     // of each half, by row, then by segment
  uint16_t* destination[kTileRows];
  Barrier landed;
};
static_assert(sizeof(MergerShared) <= kSharedBytes);

// Whole rows, or some columns of one row.
struct Patch {
  int first_row, rows, first_column, row_chunks_log2;

  __device__ Patch(const SegmentRecords& records, int live_rows, int merger) {
    const int parts_log2 = records.column_parts_log2();
    const int band = merger >> parts_log2, bands = records.num_mergers() >> parts_log2;
    first_row = band * live_rows / bands;
    rows = (band + 1) * live_rows / bands - first_row;
    row_chunks_log2 = 31 - __clz(kLatentDim / 8) - parts_log2;
    first_column = (merger - (band << parts_log2)) * 8 << row_chunks_log2;
  }

  __device__ int chunks() const { return rows << row_chunks_log2; }

  // The padding puts the same chunk of different segments in different banks.
  __device__ int start_of(int segment) const { return segment * (chunks() + 1); }
};

// Finds how much each segment counts in each row. More segments mean fewer rows, and more lanes a
// row.
__device__ inline void weigh_segments(const Params& p, const Segment& segment, const Patch& patch,
                                      MergerShared& smem) {
  constexpr int kPerLane = (kMaxRanks + 31) / 32;
  const SegmentRecords records(p, segment);
  const int lanes_log2 = records.num_segments() <= 4 * kPerLane ? 2 : 5, lanes = 1 << lanes_log2;
  const int row = threadIdx.x >> lanes_log2, first = threadIdx.x & (lanes - 1);
  const int num_segments = row < patch.rows ? records.num_segments() : 0;
  RowSummary summaries[kPerLane];
  float weights[kPerLane], top = kLowestLogit, sum = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int mine = first + i * lanes;
    summaries[i] = RowSummary::of_no_keys();
    if (mine < num_segments) {
      summaries[i] =
          RowSummary::load(records.summary_of(segment.first_rank + mine, patch.first_row + row));
    }
    weights[i] = summaries[i].lse;
  }
#pragma unroll
  for (float lse : weights) top = fmaxf(top, lse);
  top = across_lanes(top, lanes, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (float& weight : weights) sum += weight = fast_exp2(weight - top);
  sum = across_lanes(sum, lanes, [](float a, float b) { return a + b; });
  if (first >= num_segments) return;
  const bool writes_lse = first == 0 && patch.first_column == 0;
  const float factor = finish_row(p, segment.request, patch.first_row + row, top, sum, writes_lse);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int mine = first + i * lanes;
    if (mine >= num_segments) break;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      smem.weights[half][row * num_segments + mine] = weights[i] * factor * summaries[i].unit(half);
    }
  }
}

// A thread sums one chunk, or with few chunks, some segments of one. The order is fixed, so that
// results repeat bit for bit.
__device__ inline void mix_segments(const Params& p, const Patch& patch, int num_segments,
                                    const MergerShared& smem) {
  const int lanes_log2 = min(max(__clz(patch.chunks() - 1) - 24, 0), 5), lanes = 1 << lanes_log2;
  const int first = threadIdx.x & (lanes - 1);
#pragma unroll 1
  for (int round = 0; round < patch.chunks(); round += kThreads >> lanes_log2) {
    const int wanted = round + (threadIdx.x >> lanes_log2), chunk = min(wanted, patch.chunks() - 1);
    const int row = chunk >> patch.row_chunks_log2;
    const int column = patch.first_column + 8 * (chunk - (row << patch.row_chunks_log2));
    const float* weights = smem.weights[column >= kLatentDim / 2] + row * num_segments;
    WeightedSum sums;
#pragma unroll 2
    for (int i = first; i < num_segments; i += lanes) {
      sums.add(smem.chunks[patch.start_of(i) + chunk], weights[i]);
    }
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (float& sum : sums.columns) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (first == 0 && wanted == chunk) {
      __stwb(reinterpret_cast<uint4*>(smem.destination[row] + column), sums.packed(p));
    }
  }
}

__device__ inline void run_merger(const Params& p, MergerShared& smem) {
  wait_for_previous_grid();
  Segment segment;
  if (!Schedule(p).next(segment)) return;
  const SegmentRecords records(p, segment);
  const int merger = blockIdx.y - segment.first_rank - 1;
  if (records.are_few() || merger < 0 || merger >= records.num_mergers()) return;
  const Patch patch(records, live_rows(p, segment.request), merger);
  if (threadIdx.x == 0) {
    barrier_init(smem.landed, records.num_segments());
    fence_barrier_init();
  }
  __syncthreads();

  // The segments are dealt over all warps, since a warp starts its lanes' copies one by one.
  const int mine = lane_index() * (kThreads / 32) + threadIdx.x / 32;
  if (mine < records.num_segments()) {
    const int rank = segment.first_rank + mine;
    records.claim(rank);
    fence_global_async_proxy();
    barrier_arrive_expecting(smem.landed, 16 * patch.chunks());
    copy_bytes_async(shared_address(smem.chunks + patch.start_of(mine)),
                     records.row_of(rank, patch.first_row) + patch.first_column,
                     16 * patch.chunks(), smem.landed);
  }
  __syncthreads();
  // The last warps, which seldom have a row to weigh.
  if (const int row = kThreads - 1 - threadIdx.x; row < patch.rows) {
    smem.destination[row] = output_row(p, segment.request, patch.first_row + row);
  }
  weigh_segments(p, segment, patch, smem);
  __syncthreads();
  barrier_wait(smem.landed, 0);
  mix_segments(p, patch, records.num_segments(), smem);
}

}  // namespace mla
