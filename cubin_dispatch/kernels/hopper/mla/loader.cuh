// Keeps the ring full: each segment's query, then its tiles.
//
// There are no registers for a warpgroup that only loads, so each accumulator refills the half
// that it has just used. It is idle then, until the next tile's weights arrive. Where DRAM is the
// limit, the second refills both halves: DRAM is faster when whole rows are asked for at once.
#pragma once
#include "common/page_table.cuh"
#include "hopper/mla/copies.cuh"
#include "hopper/mla/schedule.cuh"

namespace mla {

// The table's entry for a key: its page, or with sparse attention its row of the pool. A flat table
// counts as having a row that starts at each entry.
__device__ inline int read_entry(const Params& p, int table_row, int key) {
  const int page = kGathers ? page_number(p, key) : key >> p.tokens_per_page_log2;
  return load_coherent(table_at(p, table_row, is_sparse(p) ? key : page));
}

// Runs on one warp while the previous grid drains and DRAM would otherwise idle. What it reads may
// be stale, which costs only a wasted prefetch.
__device__ inline void warm_l2(const Params& p, const Segment& segment) {
  const int lane = lane_index(), key = segment.first_tile * kTileKeys + lane * kWarpRows;
  if (!kWidens && lane * kWarpRows < live_rows(p, segment.request)) {
    tma_prefetch_to_l2(p.q_map, query_box(p, segment.request, lane));
  }
  const bool is_mine = lane < p.prefetch_tiles * kGroupWarps && lane % gridDim.x == blockIdx.x;
  if (!kGathers && is_mine && key < segment.end_key()) {
    const int page = read_entry(p, segment.request.index, key);
    tma_prefetch_to_l2(p.k_map, key_box(p, page, key, 0));
    tma_prefetch_to_l2(p.v_map, key_box(p, page, key, 1));
  }
}

class Loader {
 public:
  __device__ Loader(const Params& params, int own_half)
      : p(params), half(own_half), warp(uniform(warp_in_group())) {}

  // Fills the stage that `ring` points to, which must be free. `lap_parity` is that of the new lap.
  __device__ void load_next(const StageCursor& ring, uint32_t lap_parity) {
    if (half == 0 && loads_whole_rows()) return;
    if (tiles_left == 0) {
      const Segment& segment = ring.smem.wait_for_segment(segments_begun);
      table_row = uniform(segment.request.index);
      if (table_row < 0) return;
      if (has_flat_table(p)) table_row = uniform(Entries(p, table_row).first);
      ++segments_begun;
      tiles_left = uniform(segment.end_tile - segment.first_tile);
      key = uniform(segment.first_tile) * kTileKeys + warp * kWarpRows;
      end_key = uniform(segment.end_key());
      read_ahead();
      tiles_begun = 0;
      if (!kWidens && loads_whole_rows()) copy_query(p, segment.request, ring, 0, warp);
      if (!kWidens) return copy_query(p, segment.request, ring, half, warp);
    }
    const int unpaced_tiles = segments_begun == 1 ? kFirstBurst : tiles_in_flight();
    if (gridDim.x == 1 && tiles_begun >= unpaced_tiles) wait_for_earlier_tile(ring, lap_parity);
    if constexpr (kOnlySparse) {
      const uint32_t page = entry >> p.tokens_per_page_log2;
      check_page(ring.smem, entry != kPadding, page);
      copy_rows(p, page < p.num_pages, page, slot_in_page(p, entry), ring, half, warp);
    } else if constexpr (kGathers) {
      const int number = is_sparse(p) ? entry : key_of_lane();
      const uint32_t page = is_sparse(p) && entry >= 0 ? page_number(p, entry) : entry;
      check_page(ring.smem, is_sparse(p) ? entry != kPadding : number < end_key, page);
      copy_rows(p, page < p.num_pages, page, slot_number(p, number), ring, half, warp);
    } else {
      const int page = uniform(entry);
      check_page(ring.smem, key < end_key, page);
      if (loads_whole_rows()) copy_paged_keys(p, key < end_key, page, key, ring, 0, warp);
      copy_paged_keys(p, key < end_key, page, key, ring, half, warp);
    }
    --tiles_left;
    key += kTileKeys;
    read_ahead();
    ++tiles_begun;
  }

 private:
  static constexpr int kPadding = -1;
  static constexpr int kFirstBurst = 3;  // reaches past what warm_l2 has fetched, so DRAM starts

  const Params& p;
  const int half, warp;
  uint32_t segments_begun = 0;
  int table_row, tiles_begun, tiles_left = 0;
  int key, end_key;  // this warp's first key of the next tile, and the end of the segment's keys
  int entry;

  // With more rows, or 64 over an 8-bit cache, the products are the limit.
  __device__ static bool loads_whole_rows() {
    return !kGathers && (kIsThin || !kIsFp8) && gridDim.x == 1;
  }

  // With one row tile, about 50 KB on their way to each SM saturate DRAM. Longer queues are served
  // unevenly: the last SM then finishes up to 10% later. Warps that differ make half a tile.
  __device__ int tiles_in_flight() const {
    if (sizeof(Stage) < (32 << 10)) return 2;
    const bool needs_more = kIsFp8 ? kIsThin && !kGathers : sizeof(Stage) < (48 << 10);
    return needs_more ? 1 + warp % 2 : 1;
  }

  // Lanes differ even where they share a page, or the compiler would wait for the entry at once, to
  // keep it in a uniform register. Only with 64 widened rows is that wait a gain, of 2%.
  __device__ int key_of_lane() const {
    return key + (kGathers || kIsThin || !kWidens ? lane_index() % kWarpRows : 0);
  }

  // Entries beyond the length may hold anything.
  __device__ void read_ahead() {
    entry = key_of_lane() < end_key ? read_entry(p, table_row, key_of_lane()) : kPadding;
  }

  __device__ void check_page(Shared& smem, bool is_needed, uint32_t page) const {
    if (is_needed && page >= p.num_pages) {
      smem.segments[(segments_begun - 1) % kQueuedSegments].request.corrupt = true;
    }
  }

  __device__ void wait_for_earlier_tile(const StageCursor& ring, uint32_t lap_parity) const {
    const bool wraps = ring.slot < tiles_in_flight();
    const int slot = ring.slot - tiles_in_flight() + (wraps ? kStages : 0);
    barrier_wait(ring.smem.halves[half].full[slot], lap_parity ^ wraps);
  }
};

}  // namespace mla
