// Ends a chunk of work: merges a row group's partial rows through shared memory, then hands them to
// the owning CTA, or keeps them for the next chunk, or merges in the helpers' and writes the
// output.
#pragma once
#include "common/output.cuh"
#include "hopper/decode/attend.cuh"
#include "hopper/decode/drain_wide.cuh"

namespace decode {

// As many records in flight as fit beside the accumulators that are still waiting their turn.
constexpr int kAppendBatch = kRowBlocks == 1 ? 16 : 8;
constexpr int kRowLanes = kHeadDim > 64 ? 32 : 16;
// A batch takes its time even when half empty, so 32 would slow the shortest launches by 5%.
constexpr int kMergeBatch = kRowBlocks > 1 ? 12 : 16;

__device__ inline void deposit_rows(Exchange& exchange, const Accumulator& acc, int rows,
                                    bool corrupt) {
  const int warp = threadIdx.x / 32, lane = lane_index();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = lane % 4 * 2 + i;
    float sum = corrupt ? not_a_number() : acc.sum[rows][i];
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
    if (lane < 4) exchange.max_and_sum[warp][row] = {acc.max[rows][i], sum};
#pragma unroll
    for (int block = 0; block < kDimBlocks; ++block) {
      exchange.at(warp, row, acc.column_of(block, i)) = acc.out[rows][block][i];
      exchange.at(warp, row, acc.column_of(block, i + 2)) = acc.out[rows][block][i + 2];
    }
  }
}

__device__ inline Partial merge_key_splits(Exchange& exchange, const WarpAssignment& assigned,
                                           int row, int column) {
  Partial parts[kMathWarps];
#pragma unroll
  for (int key_split = 0; key_split < kMathWarps; ++key_split) {
    if (key_split < assigned.key_splits) {
      const int warp = assigned.row_group * assigned.key_splits + key_split;
      const float2 statistics = exchange.max_and_sum[warp][row];
      parts[key_split] = {statistics.x, statistics.y,
                          reinterpret_cast<const float4&>(exchange.at(warp, row, column))};
    }
  }
  Partial total;
  total.merge(parts);
  return total;
}

// Each thread of a row group takes four columns of one of the eight deposited rows at a time.
__device__ inline void drain_rows(const Params& p, Exchange& exchange,
                                  const WarpAssignment& assigned, const SplitWork& work, int chunk,
                                  int rows, float out_scale) {
  constexpr int kQuadsPerRow = kHeadDim / 4;
  const int live_rows = min(work.request.q_len * p.group_size - assigned.first_row - rows * 8, 8);
#pragma unroll 1
  for (int first = assigned.key_split * 32; first < live_rows * kQuadsPerRow;
       first += assigned.key_splits * 32) {
    const int quad = first + lane_index();
    const int row = quad / kQuadsPerRow, column = quad % kQuadsPerRow * 4;
    const bool is_live = row < live_rows && column < p.head_dim_v;
    const int record_row = assigned.row_group * kWarpRows + rows * 8 + row;
    Partial total = merge_key_splits(exchange, assigned, row, column);
    if (!work.is_helper && chunk > 0 && is_live) {
      const Partial latest = total;
      total = Scratch(p).read(running_record(work, chunk - 1), record_row, column);
      total.append(latest);
    }
    if (work.is_helper || chunk + 1 < work.num_chunks) {
      const int record = record_after(work, chunk);
      if (is_live && work.num_chunks > 0) Scratch(p).write(record, record_row, column, total);
      continue;
    }
    const QueryRow at(p, assigned, rows * 8 + row);
    if (rows == 0 && first == assigned.key_split * 32) Scratch(p).await(work.num_helpers);
    const int theirs = work.first_record + work.num_chunks, count = work.later_records;
    if (!p.chunk_tiles) {
      Scratch(p).merge_into<kMergeBatch, kRowLanes>(total, theirs, count, record_row, column,
                                                    row < live_rows);
    } else if (is_live) {
      Scratch(p).append_to<kAppendBatch>(total, theirs, count, record_row, column);
    }
    if (is_live)
      write_output(p, work.request.q_start + at.token, at.head, column, total, out_scale);
  }
}

__device__ inline void finish(const Params& p, Exchange& exchange, const WarpAssignment& assigned,
                              const SplitWork& work, int chunk, const Accumulator& acc,
                              bool corrupt, float out_scale) {
#pragma unroll
  for (int rows = 0; rows < kRowBlocks; ++rows) {
    deposit_rows(exchange, acc, rows, corrupt);
    sync_math_warps();
    if constexpr (kSplitsColumns) {
      drain_wide_rows(p, exchange, assigned, work, chunk, rows, out_scale);
      __syncwarp();
    } else {
      drain_rows(p, exchange, assigned, work, chunk, rows, out_scale);
    }
    sync_math_warps();
  }
  if (chunk + 1 < work.num_chunks) return;
  if (work.is_helper && threadIdx.x == 0) Scratch(p).publish();
  if (threadIdx.x < 32) Scratch(p).clear_flags(work.num_helpers);
}

}  // namespace decode
