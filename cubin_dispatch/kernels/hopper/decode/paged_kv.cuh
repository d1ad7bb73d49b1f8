// Moves one request's pages into shared-memory stages. Runs on one whole warp with TMA, and
// otherwise on kGatherWarps consecutive ones, in step.
//
// A stage holds 2^tile_tokens_log2 tokens of one KV head, then the same tokens of the next heads
// until it is full. Pages that hold no needed key are never looked at, and their rows keep stale
// bytes: consumers must select, not multiply, them away.
#pragma once
#include "common/kv_tile.cuh"
#include "common/mask.cuh"
#include "common/page_table.cuh"
#include "common/pipeline.cuh"
#include "common/warp.cuh"
#include "generated/decode_params.cuh"
#include "ptx/sm90.cuh"

namespace decode {

// TMA moves a box of rows an instruction. Smaller pages are gathered 16 bytes a lane.
__device__ inline bool uses_tma(const Params& p) { return p.box_tokens_log2 >= 0; }

// One warp cannot keep enough small copies in flight, so this many share each stage's.
constexpr int kGatherWarps = 4;

// How many arrivals complete a stage's `full` barrier.
__device__ inline int stage_arrivals(const Params& p) {
  return uses_tma(p) ? 1 : kFillArrivals * kGatherWarps;
}

template <class Tile, int kElementBytes>
class PagedKv {
 public:
  struct Pages {
    int k, v;
  };

  // One lane's part of a tile.
  struct Box {
    int row, slot, head;
    Pages pages;
    bool needed;
    bool any_bad;  // this and the next speak for the whole tile
    int tile_bytes;

    __device__ int4 at(int panel, int page) const {
      return {panel * Tile::kPanelBytes / kElementBytes, slot, head, page};
    }
  };

  __device__ PagedKv(const Params& params, int first_kv_head)
      : p(params), first_head(first_kv_head) {}

  // Starts reading the table for the next request to be opened, without waiting for it.
  __device__ void look_ahead(const Request& request, int first_tile) {
    const Entries entries(p, request.index);
    upcoming_table = {table_at(p, request.index, entries.first), entries.count};
    if (uses_tma(p)) upcoming = read_window(upcoming_table, request.kv_len, window_of(first_tile));
  }

  // Follows look_ahead with the same arguments. Tiles must then come in order.
  __device__ void open(const Request& request, int first_tile) {
    table = upcoming_table;
    keys = keys_seen_by_any(p, request);
    if (!uses_tma(p)) return read_row_pages(first_tile);
    window_index = window_of(first_tile) - 1;
    next_window = upcoming;
  }

  __device__ void prefetch_to_l2(const Box& box) const {
    if (!box.needed) return;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      tma_prefetch_to_l2(p.k_map, box.at(panel, box.pages.k));
      tma_prefetch_to_l2(p.v_map, box.at(panel, box.pages.v));
    }
  }

  // `bad_page` tells the consumers that the table named a page outside the pool.
  template <class Cursor>
  __device__ void load(int tile, const Cursor& cursor, KvStage<Tile>& stage, int& bad_page) {
    if (uses_tma(p)) {
      const Box box = box_of_lane(tile);
      cursor.wait_until_free();
      load_boxes(box, cursor.full(), stage, bad_page);
    } else {
      gather_rows(tile, cursor, stage, bad_page);
    }
  }

  // A tile has at most 32 boxes, and they lie in one window.
  __device__ Box box_of_lane(int tile) {
    while (window_index < window_of(tile)) {
      window = next_window;
      next_window = read_window(table, keys.end, ++window_index + 1);
    }
    const int row = lane_index() << p.box_tokens_log2;
    const int key = key_of(tile, row);
    const int holder = (key >> p.box_tokens_log2) % 32;
    const Pages pages = {__shfl_sync(kAllLanes, window.k, holder),
                         __shfl_sync(kAllLanes, window.v, holder)};
    const bool needed = row < Tile::kRows && keys.overlaps(key, 1 << p.box_tokens_log2);
    const bool any_bad = __any_sync(kAllLanes, needed && outside_pool(pages));
    const int rows = __popc(__ballot_sync(kAllLanes, needed)) << p.box_tokens_log2;
    return {row,     slot_number(p, key),       head_of(row), pages, needed,
            any_bad, 2 * rows * Tile::kRowBytes};
  }

  __device__ void load_boxes(const Box& box, Barrier& full, KvStage<Tile>& stage,
                             int& bad_page) const {
    const uint64_t policy = l2_evict_first_policy();  // spares queries, tables and weights
    if (lane_index() == 0) {
      bad_page = box.any_bad;
      barrier_arrive_expecting(full, box.tile_bytes);
    }
    __syncwarp();
    if (box.needed) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        tma_load(shared_address(stage.k.bytes[panel][box.row]), p.k_map, box.at(panel, box.pages.k),
                 full, policy);
      }
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        tma_load(shared_address(stage.v.bytes[panel][box.row]), p.v_map, box.at(panel, box.pages.v),
                 full, policy);
      }
    }
    __syncwarp();
  }

  __device__ void remember_window() { guessed = window; }

  // Whether the last look_ahead found the entries that were remembered.
  __device__ bool window_is_current() const {
    return __all_sync(kAllLanes, upcoming.k == guessed.k && upcoming.v == guessed.v);
  }

 private:
  struct Row {
    const int32_t* entries;
    int count;
  };

  const Params& p;
  const int first_head;
  Row table, upcoming_table;
  KeyRange keys;
  // For TMA: the pages of 32 boxes, one a lane, and the next 32 already on their way.
  Pages window, next_window, upcoming, guessed;
  int window_index;
  // For gathering: a warp takes its rows in rounds, and each lane knows one row's page of each.
  static constexpr int kRowsPerWarp = Tile::kRows / kGatherWarps;
  static constexpr int kRoundRows = kRowsPerWarp < 32 ? kRowsPerWarp : 32;
  static constexpr int kRounds = kRowsPerWarp / kRoundRows;
  Pages row_pages[kRounds];

  __device__ static int gather_warp() { return threadIdx.x / 32 % kGatherWarps; }
  __device__ static int first_row_of(int round) {
    return gather_warp() * kRowsPerWarp + round * kRoundRows;
  }
  __device__ int head_of(int row) const { return first_head + (row >> p.tile_tokens_log2); }
  __device__ int key_of(int tile, int row) const {
    return (tile << p.tile_tokens_log2) + (row & ((1 << p.tile_tokens_log2) - 1));
  }

  __device__ bool outside_pool(Pages pages) const {
    return max(static_cast<uint32_t>(pages.k), static_cast<uint32_t>(pages.v)) >= p.num_pages;
  }

  __device__ int window_of(int tile) const { return key_of(tile, 0) >> p.box_tokens_log2 >> 5; }

  __device__ Pages read_entry(Row row, int kv_len, int key) const {
    const int number = page_number(p, key);
    if (key >= kv_len || number >= row.count) return {-1, -1};
    const int32_t* entry = row.entries + number;
    return {load_coherent(entry), load_coherent(entry + p.table_v_offset)};
  }

  __device__ Pages read_window(Row row, int kv_len, int index) const {
    return read_entry(row, kv_len, (index * 32 + lane_index()) << p.box_tokens_log2);
  }

  __device__ void read_row_pages(int tile) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int key = key_of(tile, first_row_of(round) + lane_index() % kRoundRows);
      row_pages[round] = read_entry(table, keys.end, key);
    }
  }

  // Each lane holds the offset of one row, or -1; the warp then copies whole rows together.
  __device__ static void copy_rows(Tile& tile, int first_row, const uint8_t* pool, int64_t offset,
                                   int width) {
    constexpr int kLanesPerRow = Tile::kRowBytes < 512 ? Tile::kRowBytes / 16 : 32;
    const int first_byte = lane_index() % kLanesPerRow * 16;
#pragma unroll
    for (int step = 0; step < kRoundRows * kLanesPerRow / 32; ++step) {
      const int row = step * (32 / kLanesPerRow) + lane_index() / kLanesPerRow;
      const int64_t source = __shfl_sync(kAllLanes, offset, row);
#pragma unroll
      for (int pass = 0; pass < Tile::kRowBytes; pass += 16 * kLanesPerRow) {
        const int byte = first_byte + pass;
        const bool valid = source >= 0 && byte < width * kElementBytes;
        copy_16_async(shared_address(&tile) + Tile::offset_of(first_row + row, byte),
                      valid ? pool + source + byte : pool, valid);
      }
    }
  }

  template <class Cursor>
  __device__ void gather_rows(int tile, const Cursor& cursor, KvStage<Tile>& stage, int& bad_page) {
    Pages pages[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) pages[round] = row_pages[round];
    read_row_pages(tile + 1);
    cursor.wait_until_free();
    bool bad = false;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = first_row_of(round) + lane_index() % kRoundRows;
      const int key = key_of(tile, row), slot = slot_number(p, key), head = head_of(row);
      const auto [k, v] = pages[round];
      bad |= keys.contains(key) && outside_pool({k, v});
      const bool valid = keys.contains(key) && !bad;
      const int64_t k_offset = k * p.k_page_bytes + head * p.k_head_bytes + slot * p.k_token_bytes;
      const int64_t v_offset = v * p.v_page_bytes + head * p.v_head_bytes + slot * p.v_token_bytes;
      copy_rows(stage.k, first_row_of(round), p.key, valid ? k_offset : -1, p.head_dim_qk);
      copy_rows(stage.v, first_row_of(round), p.value, valid ? v_offset : -1, p.head_dim_v);
    }
    const bool any_bad = __any_sync(kAllLanes, bad);
    if (lane_index() == 0) reinterpret_cast<uint8_t*>(&bad_page)[gather_warp()] = any_bad;
    arrive_for_copies(cursor.full());
  }
};

}  // namespace decode
