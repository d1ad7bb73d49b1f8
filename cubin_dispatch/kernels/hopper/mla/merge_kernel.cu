// Merges the chunks that batch-invariant MLA leaves, in order. A warp takes one query row.
// The grid is (tiles of 64 query rows, requests, runs of a tile's rows).
#include "hopper/mla/rows.cuh"
#include "hopper/mla/schedule.cuh"

namespace mla {

constexpr int kMergeThreads = THREADS, kChunksPerLane = MOST_CHUNKS / 32;
constexpr int kLaneVectors = kLatentDim / 8 / 32;

__device__ inline void merge_row(const Params& p, const Request& request, int row, int num_chunks) {
  constexpr int kBatch = 4;  // chunks in flight
  const ChunkRecords records(p, request, row);
  RowSummary summaries[kChunksPerLane];
  float weights[kChunksPerLane], top = kLowestLogit, sum = 0;
#pragma unroll
  for (int i = 0; i < kChunksPerLane; ++i) {
    const int chunk = 32 * i + lane_index();
    summaries[i] =
        chunk < num_chunks ? RowSummary::load(records.summary_of(chunk)) : RowSummary::of_no_keys();
    weights[i] = summaries[i].lse;
  }
  uint4 batch[kBatch][kLaneVectors];
  const auto load_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kBatch * kLaneVectors; ++i) {
      const int chunk = first + i / kLaneVectors, vector = i % kLaneVectors;
      const auto* values = reinterpret_cast<const uint4*>(records.row_of(chunk)) + lane_index();
      batch[i / kLaneVectors][vector] =
          chunk < num_chunks ? load_coherent(values + 32 * vector) : uint4{};
    }
  };
  load_batch(0);
#pragma unroll
  for (float lse : weights) top = fmaxf(top, lse);
  top = across_lanes(top, 32, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (float& weight : weights) sum += weight = fast_exp2(weight - top);
  sum = across_lanes(sum, 32, [](float a, float b) { return a + b; });
  const float factor = finish_row(p, request, row, top, sum, lane_index() == 0);

  WeightedSum sums[kLaneVectors];
#pragma unroll 1
  for (int first = 0; first < num_chunks; first += kBatch) {
    static_assert(kChunksPerLane == 2);
    const auto mine = [&](int half) {
      return first < 32 ? weights[0] * factor * summaries[0].unit(half)
                        : weights[1] * factor * summaries[1].unit(half);
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float left = __shfl_sync(kAllLanes, mine(0), (first + i) % 32);
      const float right = __shfl_sync(kAllLanes, mine(1), (first + i) % 32);
#pragma unroll
      for (int v = 0; v < kLaneVectors; ++v) {
        sums[v].add(batch[i][v], 8 * (32 * v + lane_index()) < kLatentDim / 2 ? left : right);
      }
    }
    load_batch(first + kBatch);
  }
  uint4* out = reinterpret_cast<uint4*>(output_row(p, request, row)) + lane_index();
#pragma unroll
  for (int v = 0; v < kLaneVectors; ++v) out[32 * v] = sums[v].packed(p);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads)
    KERNEL_NAME(const __grid_constant__ Params p) {
  wait_for_previous_grid();
  let_next_grid_start();
  const int row = (blockIdx.z * kMergeThreads + threadIdx.x) / 32;
#pragma unroll 1
  for (int index = blockIdx.y; index < num_requests(p); index += gridDim.y) {
    const Request request = read_mla_request(p, index);
    const int num_chunks = KvChunks(p, count_tiles(p, request), p.chunk_tiles).count;
    if (num_chunks > 1 && row < live_rows(p, request)) merge_row(p, request, row, num_chunks);
  }
}

}  // namespace mla
