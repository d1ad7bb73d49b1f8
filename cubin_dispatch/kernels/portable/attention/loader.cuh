// Gathers tiles of K and V with cp.async, for any page size. Each warp copies some rows of both.
//
// A loader reads the page table one tile ahead. Columns past the real width become zeros.
// Nothing here branches, so the compiler can spread it among the products.
#pragma once
#include "portable/attention/config.cuh"

namespace portable {

constexpr int kLoadedRows = kTileKeys / kWarps;  // by each warp

// How a warp's lanes share its rows of a tile, 16 bytes each at a time.
template <class Tile>
struct CopyLanes {
  static constexpr int kInRow =
      kLoadedRows * Tile::kPanelBytes < 512 ? 32 / kLoadedRows : Tile::kPanelBytes / 16;
  static constexpr int kRowsAtOnce = 32 / kInRow;
  int row, byte;  // the lane's first; the row is counted within the warp's
  uint32_t offset;

  __device__ explicit CopyLanes(uint32_t thread)
      : row(thread % 32 / kInRow),
        byte(thread % kInRow * 16),
        offset(Tile::offset_of(thread / 32 * kLoadedRows + row, byte)) {}

  // The lane's share of the first kBytes of row `row + done`. `source` includes `byte`.
  template <int kBytes, int kLeastBytes = 0>
  __device__ void copy_row(uint32_t tile, int done, uint64_t source, bool exists,
                           int row_bytes) const {
    // The swizzle is linear, and `done` shares no bit with the first row.
    const uint32_t target = (tile + offset) ^ Tile::offset_of(done, 0) % Tile::kPanelBytes;
#pragma unroll
    for (int run = 0; run < kBytes; run += 16 * kInRow) {
      if (run + 16 * kInRow > kBytes && run + byte >= kBytes) continue;
      const bool is_inside = run + 16 * kInRow <= kLeastBytes || byte < row_bytes - run;
      copy_16_async(target + done * Tile::kPanelBytes + run * kTileKeys,
                    reinterpret_cast<const void*>(source + run), exists & is_inside);
    }
  }
};

// Lanes 0 to 15 each find a row of K, and the others a row of V, or in MLA the rest of K's.
// Rows outside the work's keys become zeros.
class Loader {
 public:
  __device__ Loader(const Params& p, const Work& work, int first_key) {
    read_table(p, work, thread_index(), first_key);
  }

  // Takes each tile in turn.
  __device__ void find_rows(const Params& p, const Work& work, int first_key) {
    const uint32_t thread = thread_index();
    const Pool pool = work.pools[thread / 16 % 2];
    const int key = key_of(thread, first_key);
    const bool is_wanted = is_among(work.keys, key), is_in_pool = page < p.num_pages;
    has_bad_page = is_wanted & !is_in_pool;
    const uint32_t slot = slot_number(p, key);
    row = pool.rows + page * pool.page_bytes + slot * pool.token_bytes;
    if (!(is_wanted & is_in_pool)) row = nullptr;
    read_table(p, work, thread, first_key + kTileKeys);
  }

  __device__ void copy_keys(const Params& p, Work& work, uint32_t stage) const {
    copy<KeyTile, kFirstBytes>(stage, 0, p.head_dim_qk * kKvBytes);
    set_shared_if(has_bad_page, work.met_bad_page);
  }

  __device__ void copy_values(const Params& p, uint32_t stage) const {
    if constexpr (kValueIsInKey) {
      constexpr int kRest = KeyTile::kRowBytes - kFirstBytes;
      copy<KeyTile, kRest>(stage + kFirstBytes * kTileKeys, 16, p.rotary_dim * kKvBytes);
    } else {
      copy<ValueTile, ValueTile::kRowBytes>(stage + kValueOffset, 16, p.head_dim_v * kKvBytes);
    }
  }

 private:
  static_assert(kLoadedRows <= 16);
  static constexpr int kFirstBytes = (kValueIsInKey ? kValueDim : kHeadDim) * kKvBytes;
  uint32_t page;
  bool has_bad_page;
  const uint8_t* row;

  __device__ static bool is_among(KeyRange keys, int key) {
    return key >= keys.begin & key < keys.end;
  }

  __device__ static int key_of(uint32_t thread, int first_key) {
    return first_key + thread / 32 * kLoadedRows + thread % kLoadedRows;
  }

  __device__ void read_table(const Params& p, const Work& work, uint32_t thread, int first_key) {
    const int key = key_of(thread, first_key);
    const int32_t* entry = work.pools[thread / 16 % 2].table + page_number(p, key);
    page = load_if(p.page_table != nullptr & is_among(work.keys, key), entry);
  }

  template <class Tile, int kBytes>
  __device__ void copy(uint32_t tile, int first_lane, int row_bytes) const {
    const CopyLanes<Tile> lanes(fresh_thread_index());  // or these would be held in registers
#pragma unroll
    for (int done = 0; done < kLoadedRows; done += lanes.kRowsAtOnce) {
      const int lane = first_lane + lanes.row + done;
      const uint64_t source = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), lane);
      lanes.template copy_row<kBytes>(tile, done, source + lanes.byte, source != 0, row_bytes);
    }
  }
};

// Needs far fewer instructions, but only takes whole tiles. A warp's rows must share a page, K and
// V must share a table, and both must be at least half as wide as their tiles.
class RunLoader {
 public:
  bool met_bad_page = false;  // another is then read in its place

  __device__ RunLoader(const Params& p, const Work& work, int first_key)
      : lanes(fresh_thread_index()),
        first_row(fresh_thread_index() / 32 * kLoadedRows + lanes.row) {
    read_table(p, work, first_key);
  }

  __device__ void find_rows(const Params& p, const Work& work, int first_key) {
    met_bad_page |= page >= p.num_pages;
    const uint64_t in_pool = min(page, p.num_pages - 1);
    const auto locate = [&](const Pool& pool, uint32_t page_bytes, uint32_t token_bytes) {
      return pool.rows + in_pool * page_bytes + (slot * token_bytes + lanes.byte);
    };
    rows[0] = locate(work.pools[0], p.k_page_bytes, p.k_token_bytes);
    rows[1] = locate(work.pools[1], p.v_page_bytes, p.v_token_bytes);
    read_table(p, work, first_key + kTileKeys);
  }

  __device__ void copy_keys(const Params& p, Work&, uint32_t stage) const {
    copy<KeyTile>(stage, rows[0], p.k_token_bytes, p.head_dim_qk * kKvBytes);
  }

  __device__ void copy_values(const Params& p, uint32_t stage) const {
    copy<ValueTile>(stage + kValueOffset, rows[1], p.v_token_bytes, p.head_dim_v * kKvBytes);
  }

 private:
  static_assert(KeyTile::kPanelBytes == ValueTile::kPanelBytes);
  CopyLanes<KeyTile> lanes;
  int first_row;
  const uint8_t* rows[2];
  uint32_t page, slot;

  __device__ void read_table(const Params& p, const Work& work, int first_key) {
    const uint32_t key = min(first_key + first_row, work.keys.end - 1);
    slot = slot_number(p, key);
    page = load_if(p.page_table != nullptr, work.pools[0].table + uint32_t(page_number(p, key)));
  }

  template <class Tile>
  __device__ void copy(uint32_t tile, const uint8_t* row, int64_t pitch, int row_bytes) const {
#pragma unroll
    for (int done = 0; done < kLoadedRows; done += lanes.kRowsAtOnce) {
      const uint64_t source = reinterpret_cast<uint64_t>(row) + pitch * done;
      lanes.copy_row<Tile::kRowBytes, Tile::kRowBytes / 2>(tile, done, source, true, row_bytes);
    }
  }
};

}  // namespace portable
