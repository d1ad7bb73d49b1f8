// A request as this launch sees it: its checked lengths, and its size in tiles.
//
// The query rows of one KV head are numbered token by token, with the group's heads side by side.
#pragma once
#include "common/mask.cuh"
#include "common/page_table.cuh"
#include "generated/portable_params.cuh"

namespace portable {

__device__ inline uint32_t divide_up(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

__device__ inline int token_of_row(const Params& p, int row) {
  return __umulhi(2u * row, p.group_reciprocal) >> p.group_size_log2;
}

struct Job {
  Request request;
  int kv_start;  // of unpaged keys, or else the request's first entry in its row of the table

  Job() = default;

  // Past the batch's end, and for a request that another launch serves, it has no tokens.
  __device__ Job(const Params& p, int wanted) : kv_start(0) {
    const int index = min(wanted, p.batch_size - 1);
    RawRequest raw;
    raw.q_start = p.q_offsets ? p.q_offsets[index] : 0;
    raw.q_end = p.q_offsets ? p.q_offsets[index + 1] : 0;
    raw.kv_len = p.kv_lens ? p.kv_lens[index] : p.kv_capacity;
    int capacity = p.kv_capacity;
    if (p.kv_offsets) {
      const int start = p.kv_offsets[index], end = p.kv_offsets[index + 1];
      const bool is_ordered = 0 <= start && start <= end;
      raw.kv_len = is_ordered ? end - start : -1;
      if (!p.page_table && is_ordered) kv_start = start, capacity -= start;
    }
    if (p.page_offsets) {
      const Entries entries(p, index);
      kv_start = entries.first;
      capacity = min(int64_t{entries.count} * p.tokens_per_page, int64_t{capacity});
    }
    request = raw.checked(p, p.q_offsets ? 0 : index, capacity);  // max_q_len may then be huge
    request.index = index;
    if (request.corrupt) request.kv_len = 0;
    const bool is_ours = p.least_q_len <= request.q_len && request.q_len <= p.most_q_len;
    if (wanted != index || !is_ours) request.q_len = 0;
  }

  __device__ int rows(const Params& p) const { return request.q_len * p.group_size; }

  __device__ uint32_t row_tiles(const Params& p) const {
    return (rows(p) + (1 << p.tile_rows_log2) - 1) >> p.tile_rows_log2;
  }

  // The key tiles of its longest row tile, near enough.
  __device__ uint32_t most_tiles(const Params& p) const {
    const uint32_t back = min(p.window_left, p.chunk_mask ? -p.chunk_mask : p.window_left);
    const uint32_t tokens = min(request.q_len, 1 + token_of_row(p, 1 << p.tile_rows_log2));
    const uint32_t keys =
        min(static_cast<uint32_t>(request.kv_len), tokens + back + p.window_right);
    return request.q_len ? (keys + (1 << p.tile_keys_log2) - 1) >> p.tile_keys_log2 : 0;
  }

  __device__ uint32_t mean_tiles(const Params& p) const {
    const int diagonal = p.window_right < request.q_len ? request.q_len / 2 : 0;
    return min(most_tiles(p), 1u + (max(request.kv_len - diagonal, 0) >> p.tile_keys_log2));
  }
};

}  // namespace portable
