// Gathers tiles of K and V with cp.async, for any page size. Each warp copies some rows of both.
//
// Its first 16 lanes each find a row of K, and the others a row of V. They read the page table one
// tile ahead. Rows outside the work's keys, and columns past the real width, become zeros.
// Nothing here branches, so the compiler can spread it among the products.
#pragma once
#include "portable/attention/config.cuh"

namespace portable {

class Loader {
 public:
  __device__ Loader(const Params& p, const Work& work, int first_key) {
    read_table(p, work, first_key);
  }

  // Takes each tile in turn.
  __device__ void find_rows(const Params& p, const Work& work, int first_key) {
    const Pool pool = work.pools[lane_index() / 16];
    const int key = key_of_lane(first_key);
    const bool is_wanted = is_among(work.keys, key), is_in_pool = page < p.num_pages;
    has_bad_page = is_wanted & !is_in_pool;
    const uint32_t slot = slot_number(p, key);
    row = pool.rows + page * pool.page_bytes + slot * pool.token_bytes;
    if (!(is_wanted & is_in_pool)) row = nullptr;
    read_table(p, work, first_key + kTileKeys);
  }

  __device__ void copy_keys(const Params& p, Work& work, uint32_t stage) const {
    copy<KeyTile>(stage, 0, p.head_dim_qk * kKvBytes);
    set_shared_if(has_bad_page, work.met_bad_page);
  }

  __device__ void copy_values(const Params& p, uint32_t stage) const {
    if constexpr (!kValueIsInKey)
      copy<ValueTile>(stage + kValueOffset, 16, p.head_dim_v * kKvBytes);
  }

 private:
  static constexpr int kRows = kTileKeys / kWarps;
  static_assert(kRows <= 16);
  uint32_t page;
  bool has_bad_page;
  const uint8_t* row;

  __device__ static bool is_among(KeyRange keys, int key) {
    return key >= keys.begin & key < keys.end;
  }

  __device__ static int key_of_lane(int first_key) {
    return first_key + threadIdx.x / 32 * kRows + lane_index() % kRows;
  }

  __device__ void read_table(const Params& p, const Work& work, int first_key) {
    const int key = key_of_lane(first_key);
    const int32_t* entry = work.pools[lane_index() / 16].table + page_number(p, key);
    page = load_if(p.page_table != nullptr & is_among(work.keys, key), entry);
  }

  template <class Tile>
  __device__ void copy(uint32_t tile, int first_lane, int row_bytes) const {
    constexpr int kLanes = kRows * Tile::kPanelBytes < 512 ? 32 / kRows : Tile::kPanelBytes / 16;
    constexpr int kRowsAtOnce = 32 / kLanes, kRunBytes = 16 * kLanes;
    const uint32_t thread = fresh_thread_index();  // or these would be held in registers
    const int byte = thread % kLanes * 16, first = thread % 32 / kLanes;
    const uint32_t start = tile + Tile::offset_of(thread / 32 * kRows + first, byte);
#pragma unroll
    for (int done = 0; done < kRows; done += kRowsAtOnce) {
      const int lane = first_lane + first + done;
      const uint64_t source = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), lane);
      // The swizzle is linear, and `done` shares no bit with the first row.
      const uint32_t target = start ^ Tile::offset_of(done, 0) % Tile::kPanelBytes;
#pragma unroll
      for (int run = 0; run < Tile::kRowBytes; run += kRunBytes) {
        if (run + kRunBytes > Tile::kRowBytes && run + byte >= Tile::kRowBytes) continue;
        copy_16_async(target + done * Tile::kPanelBytes + run * kTileKeys,
                      reinterpret_cast<const void*>(source + byte + run),
                      source != 0 & run + byte < row_bytes);
      }
    }
  }
};

}  // namespace portable
