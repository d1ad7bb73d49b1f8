// From an item's number to its rows and keys.
#pragma once
#include "portable/attention/masks.cuh"

namespace portable {

__device__ inline void locate_pools(const Params& p, const Job& job, Work& work) {
  const int64_t entry = job.request.index * p.table_request_stride + job.kv_start;
  const int64_t first = p.page_table ? 0 : job.kv_start;
  work.pools[0] = {p.key + work.kv_head * p.k_head_bytes + first * p.k_token_bytes,
                   p.page_table + entry, p.k_page_bytes, p.k_token_bytes};
  work.pools[1] = {p.value + work.kv_head * p.v_head_bytes + first * p.v_token_bytes,
                   p.page_table + (entry + p.table_v_offset), p.v_page_bytes, p.v_token_bytes};
}

// Tiles start at multiples of their length, which gives a row the same bits in any company.
__device__ inline KeyRange split_of(KeyRange keys, uint32_t split, uint32_t splits) {
  if (keys.end <= keys.begin) return {0, 0};
  const uint32_t first = keys.begin / kTileKeys, tiles = divide_up(keys.end, kTileKeys) - first;
  const uint32_t each = tiles / splits, longer = tiles % splits;
  const auto cut = [&](uint32_t n) -> int {
    return (first + n * each + min(n, longer)) * kTileKeys;
  };
  const KeyRange mine = {max(cut(split), keys.begin), min(cut(split + 1), keys.end)};
  return mine.begin < mine.end ? mine : KeyRange{0, 0};
}

// While a plain tile is multiplied, only whole tiles are loaded.
__device__ inline KeyRange plain_tiles_of(const Params& p, KeyRange keys, KeyRange seen_by_all) {
  const int begin = max(keys.begin, seen_by_all.begin) + kTileKeys - 1 & -kTileKeys;
  const int end = min(keys.end - kTilesAhead * kTileKeys, seen_by_all.end) & -kTileKeys;
  return p.has_plain_tiles && begin < end ? KeyRange{begin, end} : KeyRange{0, 0};
}

// A job's heads go in groups whose K and V fit in L2, and in each the last tokens go first.
__device__ inline void describe_work(const Params& p, const Place& place, Work& work) {
  const Request& request = place.job.request;
  const uint32_t row_tiles = place.job.row_tiles(p), per_head = row_tiles * place.splits;
  uint32_t together = p.num_kv_heads, first_head = 0;
  if (row_tiles > 1) {  // else nothing is read twice, and heads share DRAM's pages
    together = min(max(p.l2_keys / (request.kv_len + 1), 1u), together);
    first_head = place.item / (per_head * together) * together;
  }
  const uint32_t heads = min(together, p.num_kv_heads - first_head);
  const uint32_t in_group = place.item - first_head * per_head, in_head = in_group / heads;
  const uint32_t split = row_tiles > 1 ? in_head / row_tiles : in_head;
  const int first_row = ((split + 1) * row_tiles - 1 - in_head) * kTileRows;
  const int num_rows = min(place.job.rows(p) - first_row, kTileRows);
  work.request = request;
  work.met_bad_page = false;
  work.kv_head = first_head + in_group % heads;
  work.num_heads = p.num_kv_heads * p.group_size;
  work.has_cap_or_bias = p.soft_cap > 0 || p.alibi;
  work.soft_cap = p.soft_cap;
  work.first_row = first_row;
  work.num_rows = num_rows;
  work.splits = place.splits;
  work.first_record = place.first_record + split;
  locate_pools(p, place.job, work);
  const KeyRange seen =
      locate_masks(p, token_of_row(p, first_row), token_of_row(p, first_row + num_rows - 1), work);
  work.keys = split_of(seen, split, place.splits);
  if constexpr (kHasPlainLoop) work.plain_tiles = plain_tiles_of(p, work.keys, work.seen_by_all);
}

// These three run on one whole warp.
__device__ inline void take_work(const Params& p, Shared& smem, Cursor cursor, Job job,
                                 uint32_t item) {
  const auto count = [&](const Job& job, uint32_t splits) {
    return job.row_tiles(p) * p.num_kv_heads * splits;
  };
  Place place = {};
  const bool exists = cursor.find(p, job, item, count, place);
  __syncwarp();
  if (fresh_thread_index() > 0) return;
  smem.cursor = cursor;
  smem.next_item = item + gridDim.x;
  smem.work.exists = exists;
  if (exists) describe_work(p, place, smem.work);
}

__device__ inline void take_first_work(const Params& p, Shared& smem) {
  const Job job = job_of_lane(p, 0);
  const Cut cut = choose_cut(p, job);
  Cursor cursor;
  cursor.start(cut, cut.most_splits);
  if (threadIdx.x == 0 && blockIdx.x == 0 && p.num_records) published_cut(p) = cut;
  take_work(p, smem, cursor, job, blockIdx.x);
}

__device__ inline void take_next_work(const Params& p, Shared& smem) {
  take_work(p, smem, smem.cursor, job_of_lane(p, smem.cursor.first_request), smem.next_item);
}

}  // namespace portable
