// Where a query row's results go.
#pragma once
#include "common/fp16_unit.cuh"
#include "common/scales.cuh"
#include "hopper/mla/partials.cuh"

namespace mla {

__device__ inline uint16_t* output_row(const Params& p, const Request& request, int row) {
  const QueryRow at(p, row);
  return static_cast<uint16_t*>(p.out) + (request.q_start + at.token) * p.out_token_stride +
         at.head * p.out_head_stride;
}

// A partial row is fp16, and the output is that or bf16.
__device__ inline bool writes_fp16(const Params& p, bool is_split) {
  return is_split || p.out_dtype == DType::kFp16;
}

__device__ inline uint32_t pack_result(bool is_fp16, float low, float high) {
  return is_fp16 ? pack_pair<DType::kFp16>(low, high) : pack_pair<DType::kBf16>(low, high);
}

// Null for a row that does not exist.
__device__ inline uint16_t* destination_of(const Params& p, const Segment& segment, int row) {
  if (row >= live_rows(p, segment.request)) return nullptr;
  if (!segment.is_split()) return output_row(p, segment.request, row);
  if constexpr (kFixedChunks) return ChunkRecords(p, segment.request, row).row_of(segment.chunk);
  return SegmentRecords(p, segment).row_of(blockIdx.y, row);
}

__device__ inline RowSummary& summary_of(const Params& p, const Segment& split, int row) {
  if constexpr (kFixedChunks) return *ChunkRecords(p, split.request, row).summary_of(split.chunk);
  return *SegmentRecords(p, split).summary_of(blockIdx.y, row);
}

// Adds the sink to the `max` and `sum` of all a row's keys, and writes the LSE if `writes_lse`.
// Returns the factor that turns the sum of weighted values into the output.
__device__ inline float finish_row(const Params& p, const Request& request, int row, float max,
                                   float sum, bool writes_lse) {
  const QueryRow at(p, row);
  Partial total = {max, sum, {1}};
  if (p.sinks) total.add_sink(sink_of(p, at.head));
  if (p.lse && writes_lse) {
    const int token = request.q_start + at.token;
    p.lse[token * p.lse_token_stride + at.head * p.lse_head_stride] = total.lse() * p.lse_unit;
  }
  return total.normalised(read_scale(p.out_scale, p.out_scale_tensor)).x;
}

// Eight columns of a row that is being merged from partial rows.
struct WeightedSum {
  float columns[8] = {};

  __device__ void add(uint4 eight, float weight) {
    const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 two = unpack_pair<DType::kFp16>(pairs[i]);
      columns[2 * i] = fmaf(weight, two.x, columns[2 * i]);
      columns[2 * i + 1] = fmaf(weight, two.y, columns[2 * i + 1]);
    }
  }

  __device__ uint4 packed(const Params& p) const {
    const bool is_fp16 = writes_fp16(p, false);
    const auto pair = [&](int i) { return pack_result(is_fp16, columns[i], columns[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

}  // namespace mla
