// From an item's number to its rows and keys.
#pragma once
#include "portable/attention/masks.cuh"

namespace portable {

__device__ inline void locate_pools(const Params& p, const Job& job, Work& work) {
  const int32_t* table = p.page_table ? table_at(p, job.request.index, job.kv_start) : nullptr;
  const int64_t first = table ? 0 : job.kv_start;
  work.pools[0] = {p.key + work.kv_head * p.k_head_bytes + first * p.k_token_bytes, table,
                   p.k_page_bytes, p.k_token_bytes};
  work.pools[1] = {p.value + work.kv_head * p.v_head_bytes + first * p.v_token_bytes,
                   table + p.table_v_offset, p.v_page_bytes, p.v_token_bytes};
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
  work.first_row = first_row;
  work.num_rows = num_rows;
  work.splits = place.splits;
  work.first_record = place.first_record + split;
  locate_pools(p, place.job, work);
  const KeyRange seen =
      locate_masks(p, token_of_row(p, first_row), token_of_row(p, first_row + num_rows - 1), work);
  work.keys = split_of(seen, split, place.splits);
}

// These two run on one whole warp.
__device__ inline void start_schedule(const Params& p, Shared& smem) {
  const uint32_t split_tiles = choose_split_tiles(p);
  if (lane_index() == 0) {
    if (blockIdx.x == 0 && p.num_records) published_split_tiles(p) = split_tiles;
    smem.cursor.start(split_tiles);
    smem.next_item = blockIdx.x;
  }
  __syncwarp();
}

__device__ inline void take_work(const Params& p, Shared& smem) {
  Cursor cursor = smem.cursor;
  const uint32_t item = smem.next_item;
  const auto count = [&](const Job& job, uint32_t splits) {
    return job.row_tiles(p) * p.num_kv_heads * splits;
  };
  Place place = {};
  const bool exists = cursor.find(p, item, count, place);
  __syncwarp();
  if (lane_index() > 0) return;
  smem.cursor = cursor;
  smem.next_item = item + gridDim.x;
  smem.work.exists = exists;
  if (exists) describe_work(p, place, smem.work);
}

}  // namespace portable
