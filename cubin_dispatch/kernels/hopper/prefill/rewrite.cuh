// Rewrites a landed 8-bit tile into the form that wgmma takes. Several warps share each tile.
#pragma once
#include "hopper/prefill/fetch.cuh"

namespace prefill {

// A step is 64 bytes of eight rows, which is a period of the swizzle. A lone warp waits for each
// result, so the loads run some steps ahead.
template <DType kType, class Raw, class Wide>
__device__ inline void widen_tile_of(const Raw& raw, Wide& wide, int warp) {
  constexpr int kRowSteps = Raw::kRowBytes / 64, kRoundRows = 8 * kRewriterWarps;
  constexpr int kSteps = (kTileKeys + kRoundRows - 1) / kRoundRows * kRowSteps,
                kAhead = kHasWideners ? 3 : 4;
  const int row = warp * 8 + lane_index() % 8, byte = lane_index() / 8 * 16;
  const auto first_row = [](int step) { return step / kRowSteps * kRoundRows; };
  const auto exists = [&](int step) {
    return first_row(step) + kRoundRows <= kTileKeys || first_row(step) + 8 * warp < kTileKeys;
  };
  uint4 in[kSteps] = {};
#pragma unroll
  for (int ahead = 0; ahead < kSteps + kAhead; ++ahead) {
    if (ahead < kSteps && exists(ahead)) {
      const uint32_t offset = Raw::offset_of(row, ahead % kRowSteps * 64 + byte);
      in[ahead] = *reinterpret_cast<const uint4*>(raw.bytes[0][first_row(ahead)] + offset);
    }
    const int step = ahead - kAhead;
    if (step < 0 || !exists(step)) continue;
    uint8_t* to = wide.bytes[step % kRowSteps][first_row(step)];
    const uint2 a = widen<kType>(in[step].x), b = widen<kType>(in[step].y);
    *reinterpret_cast<uint4*>(to + Wide::offset_of(row, 2 * byte)) = {a.x, a.y, b.x, b.y};
    const uint2 c = widen<kType>(in[step].z), d = widen<kType>(in[step].w);
    *reinterpret_cast<uint4*>(to + Wide::offset_of(row, 2 * byte + 16)) = {c.x, c.y, d.x, d.y};
  }
}

// Under a 16-bit query, one cubin serves both 8-bit types.
template <class Raw, class Wide>
__device__ inline void widen_tile(const Params& p, const Raw& raw, Wide& wide, int warp) {
  if (kRewritesKeys && p.kv_dtype == DType::kE5m2) {
    widen_tile_of<DType::kE5m2>(raw, wide, warp);
  } else {
    widen_tile_of<kKvType>(raw, wide, warp);
  }
}

// Each 16 keys end up in the order 0 1 8 9 2 3 10 11 ..., in which the math warps hold weights.
template <class Raw, class Transposed>
__device__ inline void transpose_tile(const Raw& raw, Transposed& transposed, int warp) {
  // A transposing load gives a thread two keys of columns 2q and 2q + 1, q = lane / 4. Quads 4 to 7
  // store the odd column first, so that the eight rows of one store fall in different banks.
  const int lane = lane_index();
  const uint32_t first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const int column = lane / 16 * 16 + lane % 8 * 2 + (lane / 8 + lane / 4) % 2;
#pragma unroll 1
  for (int chunk = warp; chunk < kChunks; chunk += kLoaderWarps) {
    const uint32_t from = shared_address(raw.bytes[0][chunk * kChunkRows]);
    const uint32_t to = shared_address(&transposed) + Transposed::offset_of(column, chunk * 16);
    constexpr int kSteps = kValueDim / 32, kBatch = kSteps < 4 ? kSteps : 4;
    static_assert(kSteps % kBatch == 0 || !kTransposesValues);
#pragma unroll
    for (int batch = 0; batch < kSteps; batch += kBatch) {
      uint4 m[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int byte = (batch + i) * 32 + lane / 16 * 16;
        m[i] = load_matrices_transposed(from + Raw::offset_of(lane % 16, byte));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        store_matrices(to + (batch + i) * 32 * Transposed::kPanelBytes,
                       {__byte_perm(m[i].x, m[i].y, first), __byte_perm(m[i].x, m[i].y, second),
                        __byte_perm(m[i].z, m[i].w, first), __byte_perm(m[i].z, m[i].w, second)});
      }
    }
  }
}

// Passes on the tile that is `number` in its ring.
template <bool kIsValue>
__device__ inline void rewrite_tile(const Params& p, Shared& smem, uint32_t number, int warp) {
  auto landed = cursor_at(kIsValue ? smem.raw_value_barriers : smem.raw_key_barriers, number);
  const auto ring = cursor_at(kIsValue ? smem.value_barriers : smem.key_barriers, number);
  landed.wait_until_full();
  ring.wait_until_free();
  if constexpr (!kIsValue) {
    widen_tile(p, smem.raw_keys()[landed.slot], smem.keys[ring.slot], warp);
  } else if constexpr (kTransposesValues) {
    transpose_tile(smem.raw_values()[landed.slot], smem.values[ring.slot], warp);
  } else {
    widen_tile(p, smem.raw_values()[landed.slot], smem.values[ring.slot], warp);
  }
  fence_async_proxy();
  // Every lane arrives here, so that racecheck can follow the hand-over.
  barrier_arrive(landed.barriers.free[landed.slot]);
  __syncwarp();
  if (lane_index() == 0 && cluster_size() == 2) {
    barrier_arrive_at(cluster_rank() ^ 1, landed.barriers.free[landed.slot]);
  }
  if (lane_index() == 0) barrier_arrive(ring.full());
}

// V is needed one step after K.
__device__ inline void run_widener(const Params& p, Shared& smem, int warp) {
  if constexpr (kHasWideners) {
    for (uint32_t round = 0, done = 0;; ++round) {
      auto queue = cursor_at(smem.work_barriers, round);
      queue.wait_until_full_watched();
      const WorkTile& work = smem.work[queue.slot];
      if (uniform(work.request) < 0) return;
      const int num_tiles = uniform(work.num_tiles);
      queue.release_and_advance();
#pragma unroll 1
      for (int tile = 0; tile <= num_tiles; ++tile) {
        if (tile < num_tiles) rewrite_tile<false>(p, smem, done + tile, warp);
        if (tile > 0) rewrite_tile<true>(p, smem, done + tile - 1, warp);
      }
      done += num_tiles;
    }
  }
}

}  // namespace prefill
