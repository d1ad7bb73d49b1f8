// Writes a work's rows, to the output or to records.
#pragma once
#include "portable/attention/weights.cuh"
#include "portable/rows.cuh"

namespace portable {

// Leaves the total with the first key warp. The others' results pass through the idle stages.
__device__ inline void gather_key_warps(Shared& smem, Accumulator& acc) {
  if constexpr (kKeyWarps > 1) {
    constexpr int kBlocks = 2 * kValueDimBlocks;
    constexpr bool kFits = sizeof(float4[kBlocks + 1][kThreads]) <= sizeof(smem.stages);
    static_assert(kKeyWarps == 1 || (kTileRows == 16 && kFits));
    const auto exchange = reinterpret_cast<float4(*)[kThreads]>(smem.stages);
    exchange[kBlocks][threadIdx.x] = {acc.reference[0], acc.reference[1], acc.sum[0], acc.sum[1]};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float (&block)[4] = acc.out[0][i];
      exchange[i][threadIdx.x] = {block[0], block[1], block[2], block[3]};
    }
    __syncthreads();
    if (key_warp() > 0) return;
#pragma unroll 1
    for (int other = threadIdx.x + kThreads / kKeyWarps; other < kThreads;
         other += kThreads / kKeyWarps) {
      const float4 statistics = exchange[kBlocks][other];
      float weights[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float theirs = row ? statistics.y : statistics.x;
        const float top = fmaxf(acc.reference[row], theirs);
        acc.scale_row(row, fast_exp2(acc.reference[row] - top));
        acc.reference[row] = top;
        weights[row] = fast_exp2(theirs - top);
        acc.sum[row] += weights[row] * (row ? statistics.w : statistics.z);
      }
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const float4 theirs = exchange[i][other];
        float (&block)[4] = acc.out[0][i];
        block[0] += weights[0] * theirs.x, block[1] += weights[0] * theirs.y;
        block[2] += weights[1] * theirs.z, block[3] += weights[1] * theirs.w;
      }
    }
  }
}

// Calls store(index among the row's pairs of columns, first, second) for those that exist.
template <class Store>
__device__ inline void for_each_pair(const Params& p, const Output& out, int row, Store store) {
  const int quad = threadIdx.x % 4, e = row % 2 * 2;
#pragma unroll
  for (int block = 0; block < kValueDimBlocks; ++block) {
    const int column = first_column_of_block(block);
    const float *a = out[row / 2][2 * block], *b = out[row / 2][2 * block + 1];
    if constexpr (kKvIs8Bit) {
      if (column >= p.head_dim_v) continue;
      store(column / 2 + 2 * quad, a[e], b[e]);
      store(column / 2 + 2 * quad + 1, a[e + 1], b[e + 1]);
    } else {
      if (column < p.head_dim_v) store(column / 2 + quad, a[e], a[e + 1]);
      if (column + 8 < p.head_dim_v) store(column / 2 + 4 + quad, b[e], b[e + 1]);
    }
  }
}

// Runs on the whole CTA.
__device__ inline void finish(const Params& p, Shared& smem, Accumulator& acc) {
  const Work& work = smem.work;
  wait_for_copies();
  __syncthreads();
  const bool is_corrupt = work.met_bad_page || work.request.corrupt;
  gather_key_warps(smem, acc);
  if (key_warp() > 0) return;
  const bool leads_row = threadIdx.x % 4 == 0 && column_warp() == 0;
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    const float sum = sum_over_row(is_corrupt ? not_a_number() : acc.sum[i]);
    const QueryRow row(p, work, warp_row_of(i));
    if (!row.exists) continue;
    if (work.splits > 1) {
      const int index = row.token * p.num_kv_heads * p.group_size + row.head;
      float2* record =
          reinterpret_cast<float2*>(record_at(p, work.first_record + index * work.splits));
      if (leads_row) *record = {acc.reference[i], sum};
      for_each_pair(p, acc.out, i, [&](int pair, float a, float b) { record[2 + pair] = {a, b}; });
    } else {
      const int token = work.request.q_start + row.token;
      const float factor =
          conclude_row(p, token, row.head, work.kv_head, acc.reference[i], sum, leads_row);
      if (p.out_dtype == DType::kE4m3) {
        for_each_pair(p, acc.out, i, OutputRow<true>{p, token, row.head, factor});
      } else {
        for_each_pair(p, acc.out, i, OutputRow<false>{p, token, row.head, factor});
      }
    }
  }
}

}  // namespace portable
