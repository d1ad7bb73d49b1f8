// Writes a math warp's 16 finished rows, to the output or to records.
#pragma once
#include "hopper/prefill/scratch.cuh"
#include "hopper/prefill/weights.cuh"

namespace prefill {

__device__ inline int64_t out_element(const Params& p, const WorkTile& work, const QueryRow& row) {
  return (work.first_token + row.token) * p.out_token_stride + row.head * p.out_head_stride +
         first_column_of_cta();
}

__device__ inline int out_columns(const Params& p) { return p.head_dim_v - first_column_of_cta(); }

// One lane of one CTA writes what a row has only one of.
__device__ inline bool speaks_for_row() {
  return lane_index() % 4 == 0 && first_column_of_cta() == 0;
}

// Goes through shared memory 64 columns at a time, to store whole 128-byte lines.
template <DType kType>
__device__ inline void store_lines(const Params& p, const WorkTile& work, OutputPanel& panel,
                                   int math_warp, const Output& out) {
  const int lane = lane_index();
  uint16_t* lines[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const QueryRow row(p, work, math_warp * 16 + i * 4 + lane / 8);
    uint16_t* line = static_cast<uint16_t*>(p.out) + out_element(p, work, row) + lane % 8 * 8;
    lines[i] = row.token < work.num_tokens ? line : nullptr;
  }
#pragma unroll
  for (int column = 0; column < kValueDim; column += 64) {
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto pair = [&](int i) {
        return pack_pair<kType>(out[column / 2 + step * 8 + i], out[column / 2 + step * 8 + i + 1]);
      };
      store_matrices(
          shared_address(&panel) + panel.offset_of(lane % 16, step * 32 + lane / 16 * 16),
          {pair(0), pair(2), pair(4), pair(6)});
    }
    __syncwarp();
    uint4 pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t offset = panel.offset_of(i * 4 + lane / 8, lane % 8 * 16);
      pieces[i] = *reinterpret_cast<const uint4*>(panel.bytes[0][0] + offset);
    }
    const bool is_inside = column + lane % 8 * 8 < out_columns(p);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (lines[i] && is_inside) store_global(lines[i] + column, pieces[i]);
    }
  }
}

template <DType kType, class Pair>
__device__ inline void store_pairs(const Params& p, const WorkTile& work, int math_warp,
                                   const Output& out) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const QueryRow row(p, work, tile_row(math_warp, half));
    Pair* pairs = static_cast<Pair*>(p.out) + out_element(p, work, row) / 2 + lane_index() % 4;
    const int width = row.token < work.num_tokens ? out_columns(p) : 0;
#pragma unroll
    for (int block = 0; block < kValueDim / 8; ++block) {
      const int i = 4 * block + 2 * half;
      if (block * 8 < width) pairs[block * 4] = pack_pair<kType>(out[i], out[i + 1]);
    }
  }
}

// Its first column is the factor that the row's whole output still needs.
__device__ inline Partial total_of(const WorkTile& work, const RowState& rows, int half) {
  constexpr float kWeightUnit = 1.0f / (1 << static_cast<int>(kWeightScaleLog2));
  const float sum = sum_over_row(rows.sum[half]);
  return {rows.max[half] + kWeightScaleLog2,
          work.corrupt ? not_a_number() : sum * kWeightUnit,
          {kWeightUnit}};
}

__device__ inline void store_records(const Params& p, const WorkTile& work, const RowState& rows,
                                     int math_warp, const Output& out) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Partial total = total_of(work, rows, half);
    const QueryRow row(p, work, tile_row(math_warp, half));
    if (row.token >= work.num_tokens) continue;
    const int record = work.first_record + row.token;
    if (speaks_for_row()) *Records(p).max_and_sum(record, row.head) = {total.max, total.sum};
    float2* pairs =
        reinterpret_cast<float2*>(Records(p).out(record, row.head) + first_column_of_cta()) +
        lane_index() % 4;
    const float factor = total.out.x * work.out_scale;
#pragma unroll
    for (int block = 0; block < kValueDim / 8; ++block) {
      const int i = 4 * block + 2 * half;
      pairs[block * 4] = {out[i] * factor, out[i + 1] * factor};
    }
  }
}

// Writes a row's LSE and statistics, and returns the factor that normalises its output.
__device__ inline float conclude_row(const Params& p, const WorkTile& work, const RowState& rows,
                                     int math_warp, int half) {
  Partial total = total_of(work, rows, half);
  const QueryRow row(p, work, tile_row(math_warp, half));
  const int token = work.first_token + row.token;
  const bool writes = row.token < work.num_tokens && speaks_for_row();
  if (p.sinks) total.add_sink(sink_of(p, row.head));
  if (p.lse && writes)
    p.lse[token * p.lse_token_stride + row.head * p.lse_head_stride] = total.lse() * p.lse_unit;
  if (p.softmax_stats && writes) {
    // FMHAv2's pair: the largest product (or capped logit) over sqrt(width), and the sum against
    // it.
    const float unit =
        p.soft_cap > 0 ? kLog2E : with_query_head_scale(p, work.logit_scale, row.head);
    const float top = total.max * fast_reciprocal(unit * fast_sqrt(p.head_dim_qk));
    float* pair = p.softmax_stats + token * p.stats_token_stride + row.head * p.stats_head_stride;
    pair[0] = total.sum == 0 ? minus_infinity() : top;
    pair[1] = total.sum;
  }
  return total.normalised(work.out_scale).x;
}

__device__ inline void finish(const Params& p, const WorkTile& work, Shared& smem,
                              const RowState& rows, int math_warp, Output& out) {
  if (uniform(work.first_record) >= 0) return store_records(p, work, rows, math_warp, out);
  const float factors[] = {conclude_row(p, work, rows, math_warp, 0),
                           conclude_row(p, work, rows, math_warp, 1)};
#pragma unroll
  for (int i = 0; i < kValueDim / 2; ++i) out[i] *= factors[row_of(i)];
  const bool has_lines =
      (reinterpret_cast<uint64_t>(p.out) | 2 * (p.out_token_stride | p.out_head_stride)) % 16 == 0;
  if (p.out_dtype == DType::kE4m3) {
    store_pairs<DType::kE4m3, uint16_t>(p, work, math_warp, out);
  } else if (p.out_dtype == DType::kBf16) {
    if (has_lines)
      return store_lines<DType::kBf16>(p, work, smem.output[math_warp].panel, math_warp, out);
    store_pairs<DType::kBf16, uint32_t>(p, work, math_warp, out);
  } else {
    if (has_lines)
      return store_lines<DType::kFp16>(p, work, smem.output[math_warp].panel, math_warp, out);
    store_pairs<DType::kFp16, uint32_t>(p, work, math_warp, out);
  }
}

}  // namespace prefill
