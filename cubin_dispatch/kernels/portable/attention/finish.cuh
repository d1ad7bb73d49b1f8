// Completes a work's rows, and sends them to the output or to records.
#pragma once
#include "portable/attention/stores.cuh"
#include "portable/attention/weights.cuh"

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
    if (key_warp(threadIdx.x) > 0) return;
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

// Runs on the whole CTA.
__device__ inline void finish(const Params& p, Shared& smem, Accumulator& acc) {
  const Work& work = smem.work;
  wait_for_copies();
  __syncthreads();
  const bool is_corrupt = work.met_bad_page || work.request.corrupt;
  gather_key_warps(smem, acc);
  const uint32_t thread = thread_index();
  if (key_warp(thread) > 0) return;

  const int own = own_row();
  float2 statistics = {0, 0};
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    const float sum = sum_over_row(acc.sum[i]);
    if (i == own) statistics = {acc.reference[i], is_corrupt ? not_a_number() : sum};
  }
  const QueryRow row(p, work, warp_row_of(own));
  const bool leads = row.exists && thread % 4 == own && column_warp(thread) == 0;
  if (work.splits > 1) {
    const int index = row.token * work.num_heads + row.head;
    float4* record = record_at(p, work.first_record + index * work.splits);
    if (leads) *reinterpret_cast<float2*>(record) = statistics;
    return write_records(p, work, acc.out, row.exists ? record : nullptr);
  }
  const int token = work.request.q_start + row.token;
  const float factor =
      conclude_row(p, token, row.head, work.kv_head, statistics.x, statistics.y, leads);
  const int64_t element = first_element(p, token, row.head);
  const int64_t address_bits =
      reinterpret_cast<int64_t>(p.out) | 2 * (p.out_token_stride | p.out_head_stride);
  uint16_t* start = row.exists ? static_cast<uint16_t*>(p.out) + element : nullptr;
  if (__builtin_expect(p.out_dtype == DType::kE4m3 || address_bits & 7, 0)) {
    write_any_rows(p, smem, acc.out, row.exists ? element : -1, factor);
  } else if (p.out_dtype == DType::kBf16) {
    write_aligned_rows<DType::kBf16>(p, work, acc.out, start, factor);
  } else {
    write_aligned_rows<DType::kFp16>(p, work, acc.out, start, factor);
  }
}

}  // namespace portable
