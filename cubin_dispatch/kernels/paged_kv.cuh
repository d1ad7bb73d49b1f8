// Moves one request's pages into shared-memory stages. Runs on one whole warp.
//
// A stage holds 2^tile_tokens_log2 tokens of one KV head, then the same tokens of the next heads
// until it is full. Pages that hold no needed key are never looked at, and their rows keep stale
// bytes: consumers must select, not multiply, them away.
#pragma once
#include "kv_tile.cuh"
#include "mask.cuh"

// TMA moves a box of rows an instruction. Smaller pages are gathered 16 bytes a lane.
__device__ inline bool uses_tma(const KernelParams& p) { return p.box_tokens_log2 >= 0; }

// How many arrivals complete a stage's `full` barrier.
__device__ inline int stage_arrivals(const KernelParams& p) { return uses_tma(p) ? 1 : 33; }

template <class Tile, int kElementBytes>
class PagedKv {
 public:
  __device__ PagedKv(const KernelParams& params, const Request& request, int first_kv_head)
      : p(params),
        table(p.page_table + request.index * p.table_request_stride),
        keys(keys_seen_by_any(p, request)),
        first_head(first_kv_head) {}

  __device__ void prefetch_to_l2(int tile) {
    const Box box = box_of_lane(tile);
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
      load_boxes(tile, cursor, stage, bad_page);
    } else {
      gather_rows(tile, cursor, stage, bad_page);
    }
  }

 private:
  struct Pages {
    int k, v;
  };

  struct Box {
    int row, slot, head;
    Pages pages;
    bool needed;

    __device__ int4 at(int panel, int page) const {
      return {panel * Tile::kPanelBytes / kElementBytes, slot, head, page};
    }
  };

  const KernelParams& p;
  const int32_t* table;
  const KeyRange keys;
  const int first_head;
  // Thirty-two table entries, one a lane, and the next 32 already on their way.
  Pages window, next_window;
  int window_index = -2;

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int slot_of(int key) const { return key & ((1 << p.tokens_per_page_log2) - 1); }
  __device__ int head_of(int row) const { return first_head + (row >> p.tile_tokens_log2); }
  __device__ int key_of(int tile, int row) const {
    return (tile << p.tile_tokens_log2) + (row & ((1 << p.tile_tokens_log2) - 1));
  }

  __device__ bool outside_pool(Pages pages) const {
    return max(static_cast<uint32_t>(pages.k), static_cast<uint32_t>(pages.v)) >= p.num_pages;
  }

  __device__ Pages read_table(int entry) const {
    if (entry > (keys.end - 1) >> p.tokens_per_page_log2) return {0, 0};
    return {load_coherent(table + entry), load_coherent(table + p.table_v_offset + entry)};
  }

  // A tile has at most 32 boxes, and its pages lie in one window.
  __device__ Box box_of_lane(int tile) {
    const int wanted = key_of(tile, 0) >> p.tokens_per_page_log2 >> 5;
    if (wanted != window_index) {
      window = wanted == window_index + 1 ? next_window : read_table(wanted * 32 + lane());
      next_window = read_table((wanted + 1) * 32 + lane());
      window_index = wanted;
    }
    const int row = lane() << p.box_tokens_log2;
    const int key = key_of(tile, row);
    const int holder = (key >> p.tokens_per_page_log2) % 32;
    const Pages pages = {__shfl_sync(kAllLanes, window.k, holder),
                         __shfl_sync(kAllLanes, window.v, holder)};
    const bool needed = row < Tile::kRows && keys.overlaps(key, 1 << p.box_tokens_log2);
    return {row, slot_of(key), head_of(row), pages, needed};
  }

  template <class Cursor>
  __device__ void load_boxes(int tile, const Cursor& cursor, KvStage<Tile>& stage, int& bad_page) {
    const Box box = box_of_lane(tile);
    const int rows = __popc(__ballot_sync(kAllLanes, box.needed)) << p.box_tokens_log2;
    const bool any_bad = __any_sync(kAllLanes, box.needed && outside_pool(box.pages));
    const uint64_t policy = p.evict_first ? l2_evict_first_policy() : l2_evict_normal_policy();
    cursor.wait_until_free();
    if (lane() == 0) {
      bad_page = any_bad;
      barrier_arrive_expecting(cursor.full(), 2 * rows * Tile::kRowBytes);
    }
    __syncwarp();
    if (box.needed) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        tma_load(shared_address(stage.k.bytes[panel][box.row]), p.k_map,
                 box.at(panel, box.pages.k), cursor.full(), policy);
      }
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        tma_load(shared_address(stage.v.bytes[panel][box.row]), p.v_map,
                 box.at(panel, box.pages.v), cursor.full(), policy);
      }
    }
    __syncwarp();
  }

  // Each lane holds the offset of one of 32 rows, or -1; the warp then copies whole rows together.
  __device__ static void copy_rows(Tile& tile, int first_row, const uint8_t* pool, int64_t offset,
                                   int width) {
    constexpr int kLanesPerRow = Tile::kRowBytes / 16;
    const int byte = lane() % kLanesPerRow * 16;
#pragma unroll 8
    for (int step = 0; step < kLanesPerRow; ++step) {
      const int row = step * (32 / kLanesPerRow) + lane() / kLanesPerRow;
      const int64_t source = __shfl_sync(kAllLanes, offset, row);
      const bool valid = source >= 0 && byte < width * kElementBytes;
      copy_16_async(shared_address(&tile) + Tile::offset_of(first_row + row, byte),
                    valid ? pool + source + byte : pool, valid);
    }
  }

  template <class Cursor>
  __device__ void gather_rows(int tile, const Cursor& cursor, KvStage<Tile>& stage, int& bad_page) {
    constexpr int kRounds = Tile::kRows / 32;
    Pages pages[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      pages[round] = read_table(key_of(tile, round * 32 + lane()) >> p.tokens_per_page_log2);
    }
    cursor.wait_until_free();
    bool bad = false;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const int key = key_of(tile, round * 32 + lane());
      const int slot = slot_of(key), head = head_of(round * 32 + lane());
      const auto [k, v] = pages[0];
#pragma unroll
      for (int i = 1; i < kRounds; ++i) pages[i - 1] = pages[i];  // registers cannot be indexed
      bad |= keys.contains(key) && outside_pool({k, v});
      const bool valid = keys.contains(key) && !bad;
      const int64_t k_offset = k * p.k_page_bytes + head * p.k_head_bytes + slot * p.k_token_bytes;
      const int64_t v_offset = v * p.v_page_bytes + head * p.v_head_bytes + slot * p.v_token_bytes;
      copy_rows(stage.k, round * 32, p.key, valid ? k_offset : -1, p.head_dim_qk);
      copy_rows(stage.v, round * 32, p.value, valid ? v_offset : -1, p.head_dim_v);
    }
    barrier_arrive_after_copies(cursor.full());
    const bool any_bad = __any_sync(kAllLanes, bad);
    if (lane() == 0) {
      bad_page = any_bad;
      barrier_arrive(cursor.full());
    }
  }
};
