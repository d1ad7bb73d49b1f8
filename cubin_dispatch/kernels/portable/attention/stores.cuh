// From a warp's accumulators to global memory.
#pragma once
#include "portable/attention/config.cuh"
#include "portable/rows.cuh"

namespace portable {

// Eight of a warp's rows, on their way through idle shared memory. There a thread can read runs of
// eight columns, and in a loop, which keeps the code for rare outputs small.
class StagedRows {
 public:
  static constexpr int kRuns = 2 * kValueDimBlocks;

  __device__ explicit StagedRows(Shared& smem)
      : thread(thread_index()),
        runs(reinterpret_cast<float2 (*)[8][4]>(&smem) + thread / 32 * kRuns) {
    static_assert(sizeof(float2[kWarps / kKeyWarps][kRuns][32]) <= kIdleBytes);
  }

  __device__ void write(const Output& out, int row) const {
    const int quad = thread % 4, e = row % 2 * 2;
    __syncwarp();
#pragma unroll
    for (int run = 0; run < kRuns; run += 2) {
      const float *a = out[row / 2][run], *b = out[row / 2][run + 1];
      if constexpr (kKvIs8Bit) {
        reinterpret_cast<float4*>(at(run + quad / 2))[quad % 2] = {a[e], b[e], a[e + 1], b[e + 1]};
      } else {
        at(run)[quad] = {a[e], a[e + 1]};
        at(run + 1)[quad] = {b[e], b[e + 1]};
      }
    }
    __syncwarp();
  }

  // Calls store(first column, four columns, the next four) for the thread's share of its row.
  template <class Store>
  __device__ void for_each_run(const Params& p, Store store) const {
#pragma unroll 1
    for (uint32_t run = thread % 4; run < kRuns; run += 4) {
      const int column = first_column_of_block(thread, run / 2) + run % 2 * 8;
      const float4* halves = reinterpret_cast<const float4*>(at(run));
      const float4 first = halves[0], second = halves[1];
      if (column < p.head_dim_v) store(column, first, second);
    }
  }

 private:
  uint32_t thread;
  float2 (*runs)[8][4];

  __device__ float2* at(int run) const { return runs[run][thread % 32 / 4 ^ run % 4]; }
};

// Calls store(first column, a pair, another pair) with the thread's share of each 16 columns.
template <class Store>
__device__ inline void for_each_block(const Output& out, int row, Store store) {
  const int e = row % 2 * 2;
  const uint32_t thread = thread_index();
#pragma unroll
  for (int block = 0; block < kValueDimBlocks; ++block) {
    const float *a = out[row / 2][2 * block], *b = out[row / 2][2 * block + 1];
    if constexpr (kKvIs8Bit) {
      store(first_column_of_block(thread, block), float2{a[e], b[e]}, float2{a[e + 1], b[e + 1]});
    } else {
      store(first_column_of_block(thread, block), float2{a[e], a[e + 1]}, float2{b[e], b[e + 1]});
    }
  }
}

// In these three, each lane brings its own row. Where that does not exist, its place is null or -1.
__device__ inline void write_records(const Params& p, const Work& work, const Output& out,
                                     float4* own_record) {
  const int quad = thread_index() % 4;
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    if (kTileRows == 16 && 8 * i >= work.num_rows) break;
    float2* record = reinterpret_cast<float2*>(from_owner(i, own_record));
    const int width = record ? p.head_dim_v : 0;
    float2* pairs = record + 2 + quad * (kKvIs8Bit ? 2 : 1);
    for_each_block(out, i, [&](int column, float2 first, float2 second) {
      if (column < width) pairs[column / 2] = first;
      if (column + 8 < width) pairs[column / 2 + (kKvIs8Bit ? 1 : 4)] = second;
    });
  }
}

// Four columns at a time, so that a quad fills a sector.
template <DType kType>
__device__ inline void write_aligned_rows(const Params& p, const Work& work, const Output& out,
                                          uint16_t* own_start, float own_factor) {
  const int quad = thread_index() % 4, is_odd = quad % 2;
  const int first_column = kKvIs8Bit ? 4 * quad : 8 * is_odd + quad / 2 * 4;
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    if (kTileRows == 16 && 8 * i >= work.num_rows) break;
    uint16_t* start = from_owner(i, own_start);
    const float factor = from_owner(i, own_factor);
    const int width = start ? p.head_dim_v - first_column : 0;
    for_each_block(out, i, [&](int column, float2 first, float2 second) {
      uint2 four = {pack_pair<kType>(first.x * factor, first.y * factor),
                    pack_pair<kType>(second.x * factor, second.y * factor)};
      if constexpr (!kKvIs8Bit) trade_in_quad(quad, 1, four.x, four.y);
      if (column < width) *reinterpret_cast<uint2*>(start + first_column + column) = four;
    });
  }
}

__device__ inline void write_any_rows(const Params& p, Shared& smem, const Output& out,
                                      int64_t own_element, float own_factor) {
  const StagedRows staged(smem);
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    const int64_t element = from_owner(i, own_element);
    const float factor = from_owner(i, own_factor);
    staged.write(out, i);
    if (element < 0) continue;
    staged.for_each_run(p, [&](int column, float4 a, float4 b) {
      store_columns<4>(p, element + column, factor,
                       {{a.x, a.y}, {a.z, a.w}, {b.x, b.y}, {b.z, b.w}});
    });
  }
}

}  // namespace portable
