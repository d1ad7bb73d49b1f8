// Drains eight deposited rows of a wide head. Taking them in turn, as drain_rows does, would wait
// for memory eight times, so here each thread has many columns of one row.
#pragma once
#include "common/output.cuh"
#include "hopper/decode/records.cuh"

namespace decode {

// A thread's part of a row: a Partial with several quads of columns.
struct Stripe {
  static constexpr int kRowThreads = kMathThreads / 8, kStride = 4 * kRowThreads;
  static constexpr int kQuads = kHeadDim / kStride;
  float2 max_and_sum;
  float4 outs[kQuads];

  __device__ static int column_of(int quad) {
    return threadIdx.x % kRowThreads * 4 + quad * kStride;
  }

  __device__ Partial operator[](int quad) const {
    return {max_and_sum.x, max_and_sum.y, outs[quad]};
  }

  __device__ void read(Exchange& exchange, int row) {
    max_and_sum = exchange.max_and_sum[0][row];
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const int warp = i * kStride / kWarpColumns;
      outs[i] = reinterpret_cast<float4&>(exchange.at(warp, row, column_of(i) % kWarpColumns));
    }
  }

  __device__ void read(const Params& p, int record, int row) {
    max_and_sum = Scratch(p).read_quads<kStride>(outs, record, row, column_of(0));
  }

  __device__ void append(const Stripe& next) {
    Partial both;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      both = (*this)[i];
      both.append(next[i]);
      outs[i] = both.out;
    }
    max_and_sum = {both.max, both.sum};
  }

  // Each record's registers are loaded again as soon as it has been used.
  __device__ void append_records(const Params& p, int first, int count, int row) {
    constexpr int kInFlight = 4;
    Stripe ring[kInFlight] = {};
#pragma unroll 1
    for (int done = -kInFlight; done < count; done += kInFlight) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (done >= 0 && done + i < count) append(ring[i]);
        if (done + i + kInFlight < count) ring[i].read(p, first + done + i + kInFlight, row);
      }
    }
  }

  template <DType kType, class Pair>
  __device__ void store(const Params& p, int64_t first_element, float factor) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto [x, y, z, w] = outs[i];
      if (column_of(i) < p.head_dim_v) {
        store_four<kType, Pair>(p.out, first_element + column_of(i),
                                {x * factor, y * factor, z * factor, w * factor});
      }
    }
  }

  // Eight calls of write_output would be slower, since code that runs once waits to be fetched.
  __device__ void write_out(const Params& p, int token, int head, float out_scale) const {
    Partial unit = {max_and_sum.x, max_and_sum.y, {1}};
    if (p.sinks) unit.add_sink(sink_of(p, head));
    if (p.lse && column_of(0) == 0) {
      p.lse[token * p.lse_token_stride + head * p.lse_head_stride] = unit.lse() * p.lse_unit;
    }
    const float factor = unit.normalised(out_scale).x;
    const int64_t first = token * p.out_token_stride + head * p.out_head_stride;
    if (p.out_dtype == DType::kBf16) return store<DType::kBf16, uint32_t>(p, first, factor);
    if (p.out_dtype == DType::kFp16) return store<DType::kFp16, uint32_t>(p, first, factor);
    store<DType::kE4m3, uint16_t>(p, first, factor);
  }
};

__device__ inline void drain_wide_rows(const Params& p, Exchange& exchange,
                                       const WarpAssignment& assigned, const SplitWork& work,
                                       int chunk, int rows, float out_scale) {
  const bool is_last = !work.is_helper && chunk + 1 >= work.num_chunks;
  if (is_last && rows == 0) Scratch(p).await(work.num_helpers);
  const int row = threadIdx.x / Stripe::kRowThreads, record_row = rows * 8 + row;
  if (assigned.first_row + record_row >= work.request.q_len * p.group_size) return;
  Stripe total;
  total.read(exchange, row);
  if (!work.is_helper && chunk > 0) {
    const Stripe latest = total;
    total.read(p, running_record(work, chunk - 1), record_row);
    total.append(latest);
  }
  if (is_last) {
    const int theirs = work.first_record + work.num_chunks, count = work.later_records;
    if (count > 0) total.append_records(p, theirs, count, record_row);
    const QueryRow at(p, assigned, record_row);
    total.write_out(p, work.request.q_start + at.token, at.head, out_scale);
  } else if (work.num_chunks > 0) {
    const int record = record_after(work, chunk);
#pragma unroll
    for (int i = 0; i < Stripe::kQuads; ++i) {
      Scratch(p).write(record, record_row, Stripe::column_of(i), total[i]);
    }
  }
}

}  // namespace decode
