// Where a query row's results go.
#pragma once
#include "mla/records.cuh"

__device__ inline uint16_t* output_row(const KernelParams& p, const Request& request, int row) {
  const QueryRow at(p, row);
  return static_cast<uint16_t*>(p.out) + (request.q_start + at.token) * p.out_token_stride +
         at.head * p.out_head_stride;
}

// Null for a row that does not exist.
__device__ inline uint16_t* destination_of(const KernelParams& p, const Piece& piece, int row) {
  if (row >= live_rows(p, piece.request)) return nullptr;
  if (piece.is_split()) return PieceRecords(p, piece).row_of(blockIdx.y, row);
  return output_row(p, piece.request, row);
}

// Adds the sink to the `max` and `sum` of all a row's keys, and writes the LSE if `writes_lse`.
// Returns the factor that turns the sum of weighted values into the output.
__device__ inline float finish_row(const KernelParams& p, const Request& request, int row,
                                   float max, float sum, bool writes_lse) {
  const QueryRow at(p, row);
  Partial total = {max, sum, {1}};
  if (p.sinks) total.add_sink(p.sinks[at.head]);
  if (p.lse && writes_lse) {
    const int token = request.q_start + at.token;
    p.lse[token * p.lse_token_stride + at.head * p.lse_head_stride] = total.lse();
  }
  return total.normalised(read_scale(p.out_scale, p.out_scale_tensor)).x;
}
