// Ends a piece of work: merges a team's partial rows through shared memory, then either hands
// them to the owning CTA, or merges in the helpers' and writes the output.
#pragma once
#include "decode/attend.cuh"
#include "output.cuh"
#include "partials.cuh"

using Scratch = Records<kHeadDim>;

// As many records in flight as fit beside the accumulators that are still waiting their turn.
constexpr int kMergeBatch = kRowBlocks == 1 ? 16 : 8;

__device__ inline void sync_math_warps() { sync_threads<1, kMathThreads>(); }

__device__ inline void deposit_rows(Exchange& exchange, const Accumulator& acc, int rows,
                                    bool corrupt) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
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

__device__ inline Partial merge_team(Exchange& exchange, const WarpSeat& seat, int row, int column) {
  Partial members[kMathWarps];
#pragma unroll
  for (int member = 0; member < kMathWarps; ++member) {
    if (member < seat.team_size) {
      const int warp = seat.team * seat.team_size + member;
      const float2 statistics = exchange.max_and_sum[warp][row];
      members[member] = {statistics.x, statistics.y,
                         reinterpret_cast<const float4&>(exchange.at(warp, row, column))};
    }
  }
  Partial total;
  total.merge(members);
  return total;
}

// Each thread of a team takes four columns of one of the eight deposited rows at a time.
__device__ inline void drain_rows(const KernelParams& p, Exchange& exchange, const WarpSeat& seat,
                                  const Work& work, int rows, float out_scale) {
  constexpr int kQuadsPerRow = kHeadDim / 4;
  const int live_rows = min(work.request.q_len * p.group_size - seat.first_row - rows * 8, 8);
#pragma unroll 1
  for (int quad = seat.member * 32 + threadIdx.x % 32; quad < live_rows * kQuadsPerRow;
       quad += seat.team_size * 32) {
    const int row = quad / kQuadsPerRow, column = quad % kQuadsPerRow * 4;
    if (column >= p.head_dim_v) continue;
    Partial total = merge_team(exchange, seat, row, column);
    const int record_row = seat.team * kWarpRows + rows * 8 + row;
    if (work.is_helper) {
      Scratch(p).write(record_row, column, total);
    } else {
      const QueryRow at(p, seat, rows * 8 + row);
      Scratch(p).merge_helpers<kMergeBatch>(work.num_helpers, record_row, column, total);
      write_output(p, work.request.q_start + at.token, at.head, column, total, out_scale);
    }
  }
}

__device__ inline void finish(const KernelParams& p, Exchange& exchange, const WarpSeat& seat,
                              const Work& work, const Accumulator& acc, bool corrupt,
                              float out_scale) {
#pragma unroll
  for (int rows = 0; rows < kRowBlocks; ++rows) {
    deposit_rows(exchange, acc, rows, corrupt);
    if (rows == 0) {
      for (int helper = threadIdx.x; helper < work.num_helpers; helper += kMathThreads) {
        Scratch(p).claim(helper);
      }
    }
    sync_math_warps();
    drain_rows(p, exchange, seat, work, rows, out_scale);
    sync_math_warps();
  }
  if (work.is_helper && threadIdx.x == 0) Scratch(p).publish();
}
