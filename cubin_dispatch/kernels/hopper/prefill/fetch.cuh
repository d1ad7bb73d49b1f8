// Brings one tile of K or V from global memory, paged or not. The loader warps share each tile.
#pragma once
#include "common/page_table.cuh"
#include "hopper/prefill/config.cuh"

namespace prefill {

constexpr int kChunkRows = 16, kChunks = kTileKeys / kChunkRows;

// Whether the tile is gathered row by row. Only that way can single rows be left out, as V's dead
// rows must be: a zero weight would not cancel a NaN. K's dead rows only give masked logits.
__device__ inline bool gathers_keys(const Params& p) { return p.box_tokens == 0; }

__device__ inline bool gathers_values(const Params& p, KeyRange live, int first_key) {
  return p.box_tokens == 0 || !live.covers(first_key, kTileKeys);
}

// What fetching needs to know of a work, held in registers: a loader warp's every instruction waits
// for the one before, and a tile leaves time for only a few hundred.
struct Source {
  const int32_t* table;  // meaningless without pages
  KeyRange live;
  int kv_start, kv_head, sharers;
  uint64_t l2_policy;  // keys that are read once make way for those that are not
  int* corrupt;

  __device__ Source(const Params& p, WorkTile& work)
      : table(table_at(p, uniform(work.request), uniform(work.kv_start))),
        live{uniform(work.live.begin), uniform(work.live.end)},
        kv_start(uniform(work.kv_start)),
        kv_head(uniform(work.kv_head)),
        sharers(uniform(work.sharers)),
        l2_policy(uniform(work.is_streamed) ? l2_evict_first_policy() : l2_evict_normal_policy()),
        corrupt(&work.corrupt) {}
};

template <class Tile, bool kIsValue>
class Fetch {
 public:
  __device__ Fetch(const Params& params, const Source& source, int loader_warp)
      : p(params), from(source), warp(loader_warp) {}

  template <class Cursor>
  __device__ void operator()(int first_key, Tile* tiles, const Cursor& ring) const {
    if (kIsValue ? gathers_values(p, from.live, first_key) : gathers_keys(p)) {
      gather(first_key, tiles[ring.slot], ring);
    } else if (p.page_table) {
      load_pages(first_key, tiles[ring.slot], ring);
    } else {
      load_whole(first_key, tiles[ring.slot], ring);
    }
  }

 private:
  const Params& p;
  const Source& from;
  const int warp;

  __device__ int page_of(int key, bool is_live) const {
    const int32_t* entries = from.table + (kIsValue ? p.table_v_offset : 0);
    const uint32_t number = page_number(p, key);
    return p.page_table && is_live ? entries[number] : 0;
  }

  __device__ void load_box(Tile& tile, int row, int slot, int page, Barrier& full) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const uint32_t to = shared_address(tile.bytes[panel][row]);
      const TensorMap& map = kIsValue ? p.v_map : p.k_map;
      const int4 at = {first_column_of_cta() + panel * Tile::kPanelBytes / kKvBytes, slot,
                       from.kv_head, page};
      if (!kSplitsColumns && from.sharers == 2) {
        tma_load_for_pair(to, map, at, full);
      } else {
        tma_load(to, map, at, full, from.l2_policy);
      }
    }
  }

  // The last warp has the fewest chunks to gather or rewrite.
  __device__ bool leads() const { return warp == kLoaderWarps - 1; }

  template <class Cursor>
  __device__ void load_whole(int first_key, Tile& tile, const Cursor& ring) const {
    const int row = token_part() * p.box_tokens;
    ring.wait_until_free();
    if (elect_one()) {
      arrive_for_tma(ring.full(), leads() ? sizeof(tile.bytes) : 0);
      if (leads()) load_box(tile, row, from.kv_start + first_key + row, 0, ring.full());
    }
  }

  template <class Cursor>
  __device__ void load_pages(int first_key, Tile& tile, const Cursor& ring) const {
    const int box = lane_index() * kLoaderWarps + kLoaderWarps - 1 - warp;
    const int row = box * p.box_tokens, key = first_key + row;
    const int page = page_of(key, row < kTileKeys && from.live.overlaps(key, p.box_tokens));
    const int slot = slot_number(p, key);
    ring.wait_until_free();
    if (static_cast<uint32_t>(page) >= p.num_pages) *from.corrupt = 1;
    __syncwarp();
    if (lane_index() == 0) arrive_for_tma(ring.full(), leads() ? sizeof(tile.bytes) : 0);
    if (row < kTileKeys && ((box ^ cluster_rank()) & (from.sharers - 1)) == 0) {
      load_box(tile, row, slot, page, ring.full());
    }
    __syncwarp();
  }

  // The lanes that copy a row together each know where one of their rows is: a round is two chunks.
  static constexpr int kRowLanes = Tile::kPanelBytes / 16, kStepRows = 32 / kRowLanes;
  static constexpr int kChunkSteps = kChunkRows / kStepRows;
  static constexpr int kWarpChunks = (kChunks + kLoaderWarps - 1) / kLoaderWarps;
  static constexpr int kRounds = (kWarpChunks + 1) / 2;

  // The address of this lane's row of a round; negative for one that is to be zeros.
  __device__ int64_t locate_row(int first_key, int round) const {
    const int step = lane_index() % kRowLanes;
    const int chunk = warp + (2 * round + step / kChunkSteps) * kLoaderWarps;
    const int key =
        first_key + chunk * kChunkRows + step % kChunkSteps * kStepRows + lane_index() / kRowLanes;
    const bool is_live = chunk < kChunks && from.live.contains(key);
    const uint32_t page = page_of(key, is_live);
    const uint32_t slot = slot_number(p, key) + (p.page_table ? 0 : from.kv_start);
    const uint8_t* row = kIsValue ? p.value + from.kv_head * p.v_head_bytes +
                                        page * p.v_page_bytes + slot * p.v_token_bytes
                                  : p.key + from.kv_head * p.k_head_bytes + page * p.k_page_bytes +
                                        slot * p.k_token_bytes;
    const bool exists = page < p.num_pages;
    if (is_live && !exists) *from.corrupt = 1;
    if constexpr (kSplitsColumns) row += first_column_of_cta() * kKvBytes;
    return is_live && exists ? reinterpret_cast<int64_t>(row) : -int64_t{sizeof(Tile)};
  }

  // Bound by the loaders' instructions, so every address is a register plus a constant.
  template <class Cursor>
  __device__ void gather(int first_key, Tile& tile, const Cursor& ring) const {
    int64_t rows[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) rows[round] = locate_row(first_key, round);
    const int byte = lane_index() % kRowLanes * 16;
    const int room =
        ((kIsValue ? p.head_dim_v : p.head_dim_qk) - first_column_of_cta()) * kKvBytes - byte;
    const uint32_t first = shared_address(tile.bytes[0][warp * kChunkRows]) +
                           Tile::offset_of(lane_index() / kRowLanes, byte);
    ring.wait_until_free();
#pragma unroll
    for (int i = 0; i < kWarpChunks; ++i) {
      if (i == kWarpChunks - 1 && warp + i * kLoaderWarps >= kChunks) break;
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        const int64_t row =
            __shfl_sync(kAllLanes, rows[i / 2], i % 2 * kChunkSteps + step, kRowLanes);
        const int first_row = i * kLoaderWarps * kChunkRows + step * kStepRows;
        const uint32_t to =
            (first ^ Tile::offset_of(first_row % 8, 0)) + first_row / 8 * 8 * Tile::kPanelBytes;
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          const int start = panel * Tile::kPanelBytes;
          copy_16_async(to + Tile::offset_of(0, start),
                        reinterpret_cast<const uint8_t*>(row) + byte + start,
                        row >= 0 && start < room);
        }
      }
    }
    arrive_for_copies(ring.full());
  }
};

}  // namespace prefill
