// Finds the key tiles that a custom mask hides from every token of a cluster, which shares its
// loads. Runs on the dispatcher warp, with a block of tiles for each lane.
#pragma once
#include "hopper/prefill/custom_mask.cuh"

namespace prefill {

// The cluster's tokens, counted from the work's first.
__device__ inline KeyRange tokens_of_cluster(const Params& p, const WorkTile& work) {
  const int first = -token_part() * p.tokens_per_tile;
  return {first, min(first + static_cast<int>(cluster_tokens(p)), work.tokens_left)};
}

// The keys between the prefix and the earliest item of any token.
__device__ inline KeyRange keys_of_earlier_items(const Params& p, const WorkTile& work) {
  if (!p.prefix_lens) return {0, 0};
  const KeyRange tokens = tokens_of_cluster(p, work);
  int earliest = work.live.end;
#pragma unroll 1
  for (int token = tokens.begin + lane_index(); token < tokens.end; token += 32) {
    const int position = work.first_position + token;
    if (is_in_item(work, position)) earliest = min(earliest, item_start(p, work, position));
    // Without causality, the prefix's own tokens see every item.
    if (!is_in_item(work, position) && p.window_right) earliest = 0;
  }
  return {work.prefix_len, __reduce_min_sync(kAllLanes, earliest)};
}

// Holds every token's range.
__device__ inline KeyRange keys_in_ranges(const Params& p, const WorkTile& work) {
  if (!p.key_ranges) return {0, work.live.end};
  const KeyRange tokens = tokens_of_cluster(p, work);
  KeyRange all = {work.live.end, 0};
#pragma unroll 1
  for (int token = tokens.begin + lane_index(); token < tokens.end; token += 32) {
    const KeyRange one = key_range_of(p, work, token);
    if (one.begin < one.end) all = {min(all.begin, one.begin), max(all.end, one.end)};
  }
  return {__reduce_min_sync(kAllLanes, all.begin), __reduce_max_sync(kAllLanes, all.end)};
}

// Leaves out the tiles at either end that no range reaches.
__device__ inline void trim_to_ranges(const Params& p, const WorkTile& work, int& start,
                                      int& tiles) {
  const KeyRange seen = keys_in_ranges(p, work);
  const int before = max(seen.begin - start, 0) / kTileKeys;
  tiles = min(tiles, (min(seen.end, work.live.end) - start + kTileKeys - 1) / kTileKeys) - before;
  start += before * kTileKeys;
}

// Whole words are faster to read than bytes. A row whose words leave the mask counts as set.
__device__ inline uint32_t any_of_tile(const Params& p, int64_t first_bit) {
  constexpr int kWords = (kTileKeys + 31) / 32 + 1;
  const int offset = reinterpret_cast<uint64_t>(p.mask_bits) % 4;
  const int64_t bit = first_bit + 8 * offset, byte = bit / 32 * 4 - offset;
  if (byte < 0 || byte + 4 * kWords > p.mask_bytes) return 1;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(p.mask_bits + byte);
  uint32_t any = 0;
#pragma unroll
  for (int i = 0; i + 1 < kWords; ++i) {
    any |= __funnelshift_r(words[i], words[i + 1], bit) & low_bits(kTileKeys - 32 * i);
  }
  return any;
}

// The last tokens come first, since they see the most under any mask that resembles a causal one.
__device__ inline bool has_set_bit(const Params& p, const WorkTile& work, int first_key) {
  constexpr int kRowsInFlight = kFeederRegisters > 56 ? 4 : 2;
  const KeyRange tokens = tokens_of_cluster(p, work);
  uint32_t any = 0;
#pragma unroll 1
  for (int last = tokens.end - 1; last >= tokens.begin && !any; last -= kRowsInFlight) {
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int token = max(last - i, tokens.begin);
      any |= any_of_tile(p, work.mask_bit + token * work.mask_pitch + first_key);
    }
  }
  return any;
}

// Sets the work's first and last key, its tiles and its skips. Blocks go from the last to the
// first.
__device__ inline void skip_hidden_tiles(const Params& p, WorkTile& work) {
  int tiles = work.num_tiles, start = work.first_key;
  if (tiles == 0) return;
  trim_to_ranges(p, work, start, tiles);
  tiles = max(tiles, 0);
  const int shift = 32 - __clz(max(tiles - 1, 0) / kMaskBlocks), blocks = (tiles - 1 >> shift) + 1;
  const KeyRange earlier_items = keys_of_earlier_items(p, work);
  int next_seen = blocks, last_tile = 0, seen_tiles = 0;
#pragma unroll 1
  for (int first = (blocks - 1) / 32 * 32; first >= 0; first -= 32) {
    const int block = first + lane_index(), end = min(block + 1 << shift, tiles);
    bool is_seen = false;
#pragma unroll 1
    for (int tile = block << shift; tile < end && !is_seen; ++tile) {
      const int key = start + tile * kTileKeys;
      is_seen =
          !earlier_items.covers(key, kTileKeys) && (!p.has_mask_bits || has_set_bit(p, work, key));
    }
    const uint32_t seen = __ballot_sync(kAllLanes, is_seen), from_here = seen >> lane_index();
    work.hidden_blocks[block] = from_here ? __ffs(from_here) - 1 : next_seen - block;
    if (seen) next_seen = first + __ffs(seen) - 1;
    last_tile = max(last_tile, __reduce_max_sync(kAllLanes, is_seen ? end - 1 : 0));
    seen_tiles += __reduce_add_sync(kAllLanes, is_seen ? end - (block << shift) : 0);
  }
  __syncwarp();
  if (lane_index() == 0) {
    work.block_tiles_log2 = shift;
    work.first_block_key = start;
    work.first_key = start + (next_seen << shift) * kTileKeys;
    work.last_seen_key = start + last_tile * kTileKeys;
    work.num_tiles = seen_tiles;
  }
  __syncwarp();
}

}  // namespace prefill
