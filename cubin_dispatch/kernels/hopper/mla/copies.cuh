// The three things that fill a stage: query rows, a run of keys from a page, and single rows.
//
// Each copy_ function runs on one warp, fills its 16 rows, and is that warp's arrival on the `full`
// barrier of its half.
#pragma once
#include "hopper/mla/config.cuh"

namespace mla {

// Where q_map has a warp's query rows. Rows that may straddle tokens are mapped as one long token.
__device__ inline int4 query_box(const Params& p, const Request& request, int warp) {
  const QueryRow at(p, warp * kWarpRows);
  const int token = request.q_start + at.token;
  if (p.query_spans_tokens) {
    return {0, token * p.group_size + at.head, 0, 0};
  }
  return {0, at.head, 0, token};
}

// The second half is free only when the first is, so its warps bring whole rows.
__device__ inline void copy_query(const Params& p, const Request& request, const StageCursor& ring,
                                  int half, int warp) {
  const bool is_needed = half == 1 && warp * kWarpRows < live_rows(p, request);
  if (lane_index() == 0) {
    (kGathers ? arrive_for_tma : barrier_arrive_expecting)(ring.full(half),
                                                           is_needed ? QueryBox::kBytes : 0);
    if (is_needed) {
      const uint32_t box = ring.address() + warp * QueryBox::kBytes;
      const int4 at = query_box(p, request, warp);
      tma_load(box, p.q_map, at, ring.full(half), l2_evict_first_policy());
      if (p.has_q_rotary_map) {
        tma_load(box + QueryBox::offset_of(0, 2 * kHalfBytes), p.q_rotary_map, at, ring.full(half),
                 l2_evict_first_policy());
      }
    }
  }
  __syncwarp();
}

__device__ inline int slot_in_page(const Params& p, int key) {
  return key & ((1 << p.tokens_per_page_log2) - 1);
}

// k_map and v_map describe the same pool, with boxes as wide as a stage's first and second half.
__device__ inline const TensorMap& map_of(const Params& p, int half) {
  return half ? p.v_map : p.k_map;
}

__device__ inline Coordinates5 key_box(const Params& p, int page, int key, int half) {
  return {0, 0, half * kHalfPanels, slot_in_page(p, key) >> 3, page};
}

// In a cluster of two, each CTA loads half of the boxes for both. A box that is not needed keeps
// stale bytes. A page outside the pool reads as zeros, and so does a rotary panel that it lacks.
__device__ inline void copy_paged_keys(const Params& p, bool is_needed, int page, int key,
                                       const StageCursor& ring, int half, int warp) {
  const uint32_t box_bytes = kWarpRows / 8 * Stage::group_bytes(half);
  const uint32_t box = ring.address() + Stage::start_of(half) + warp * box_bytes;
  const Coordinates5 at = key_box(p, page, key, half);
  const uint64_t policy = l2_evict_first_policy();
  if (lane_index() == 0) {
    barrier_arrive_expecting(ring.full(half), is_needed ? box_bytes : 0);
    if (is_needed && cluster_size() == 1) {
      tma_load(box, map_of(p, half), at, ring.full(half), policy);
    } else if (is_needed && warp / 2 == blockIdx.x % 2) {
      tma_load_for_pair(box, map_of(p, half), at, ring.full(half), policy);
    }
  }
  __syncwarp();
}

// Copies `kCount` panels of each of a warp's rows. Lane i has row i's `source`, and bit i of
// `existing` says whether the row is copied or zeroed. With `one_more`, another panel follows.
template <int kCount>
__device__ inline void copy_panels(uint32_t destination, const uint8_t* source, uint32_t existing,
                                   int half, bool one_more = false) {
  constexpr int kLanesPerRow = kPanelBytes / 16;
  // What follows from the lane is worked out anew where there are no registers to keep it.
  const int lane = kAccumulatorRegisters < 176 ? fresh_thread_index() % 32 : lane_index();
  const int row = lane / kLanesPerRow, byte = lane % kLanesPerRow * 16;
  using Atom = KvTile<8, kPanelBytes>;
  destination += Atom::offset_of(row, byte);
  existing >>= row;
  constexpr int kUnroll = kOnlySparse ? 1 : 4;
#pragma unroll kUnroll
  for (int first = 0; first < kWarpRows; first += 32 / kLanesPerRow) {
    const uint8_t* from = pointer_of_lane(source, first + row) + byte;
    const uint32_t to =
        (destination ^ Atom::offset_of(first % 8, 0)) + first / 8 * Stage::group_bytes(half);
#pragma unroll
    for (int panel = 0; panel <= kCount; ++panel) {
      if (panel < kCount || one_more) {
        copy_16_async(to + panel * kAtomBytes, from + panel * kPanelBytes, existing >> first & 1);
      }
    }
  }
}

// The first 16 lanes each name a row of the pool, which is copied if it `exists` and else zeroed.
__device__ inline void copy_rows(const Params& p, bool exists, uint32_t page, uint32_t slot,
                                 const StageCursor& ring, int half, int warp) {
  const uint32_t existing = __ballot_sync(kAllLanes, exists);
  const uint8_t* latent =
      p.key + half * kHalfBytes + page * p.k_page_bytes + slot * p.k_token_bytes;
  const uint8_t* rotary = p.k_rotary + page * p.k_rotary_page_bytes + slot * p.k_rotary_token_bytes;
  const uint32_t rows = ring.address() + Stage::offset_of(half, warp * kWarpRows, 0);
  copy_panels<kHalfPanels>(rows, latent, existing, half, kOnlySparse && half == 1);
  if (half == 1) {
    if (!kOnlySparse) {
      copy_panels<1>(rows + kHalfPanels * kAtomBytes, rotary, p.k_rotary ? existing : 0, 1);
    }
    if (kHasScales && lane_index() < kWarpRows) {
      const float* scales = ring.stage().scales().of_key[warp * kWarpRows + lane_index()];
      copy_16_async(shared_address(scales), latent + kHalfBytes, exists);
    }
    if (lane_index() == 0) {
      reinterpret_cast<uint16_t*>(&ring.smem.gathered_keys[ring.slot])[warp] = existing;
    }
  }
  arrive_for_copies(ring.full(half));
}

}  // namespace mla
