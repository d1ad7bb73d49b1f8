// The loader warps: keep the rings of K and V tiles full, across pieces of work.
#pragma once
#include "hopper/prefill/rewrite.cuh"
#include "ptx/sm90a.cuh"

namespace prefill {

// K's or V's way to the math warps. If the loaders rewrite a tile, they do so one push later, so
// that the next is in flight meanwhile.
template <bool kIsValue>
class Feed {
 public:
  __device__ Feed(Shared& shared, int loader_warp) : smem(shared), warp(loader_warp) {}

  __device__ void push(const Params& p, const Source& source, int first_key) {
    if constexpr (kRewrites) {
      const auto landing = cursor_at(raw_barriers(), pushed);
      if constexpr (kIsValue) {
        Fetch<RawValueTile, true>(p, source, warp)(first_key, smem.raw_values(), landing);
      } else {
        Fetch<RawKeyTile, false>(p, source, warp)(first_key, smem.raw_keys(), landing);
      }
      flush(p);
      has_pending = true;
    } else if constexpr (kIsValue) {
      const auto ring = cursor_at(smem.value_barriers, pushed);
      Fetch<ValueTile, true>(p, source, warp)(first_key, smem.values, ring);
    } else {
      const auto ring = cursor_at(smem.key_barriers, pushed);
      Fetch<KeyTile, false>(p, source, warp)(first_key, smem.keys, ring);
    }
    ++pushed;
  }

  __device__ void flush(const Params& p) {
    if constexpr (kRewrites && !kHasWideners) {
      if (has_pending) rewrite_tile<kIsValue>(p, smem, pushed - 1, warp);
      has_pending = false;
    }
  }

 private:
  static constexpr bool kRewrites = kIsValue ? kRewritesValues : kRewritesKeys;
  Shared& smem;
  const int warp;
  uint32_t pushed = 0;
  bool has_pending = false;

  __device__ RingBarriers<kRawStages>& raw_barriers() const {
    return kIsValue ? smem.raw_value_barriers : smem.raw_key_barriers;
  }
};

__device__ inline void run_loader(const Params& p, Shared& smem, int warp) {
  // V is needed one step after K. Rewriting already delays it that much.
  constexpr int kValueLag = kRewritesValues && !kHasWideners ? 0 : 1;
  constexpr int kTilesOfNotice = 3;  // covers the dispatcher's trips to memory
  RingCursor<kQueuedWork> queue{smem.work_barriers};
  Feed<false> keys(smem, warp);
  Feed<true> values(smem, warp);
  while (true) {
    queue.wait_until_full();
    WorkTile& work = smem.work[queue.slot];
    const int num_tiles = uniform(work.request < 0 ? 0 : work.num_tiles);
    const auto ask_for_work = [&] {
      if (warp == 0 && lane_index() == 0) barrier_arrive_at(0, smem.wants_work);
    };
    if (num_tiles == 0) {
      keys.flush(p);
      values.flush(p);
      if (uniform(work.request) < 0) break;
      ask_for_work();
    }
    const Source source(p, work);
    int key = uniform(work.first_key), previous_key = key;
#pragma unroll 1
    for (int tile = 0; tile < num_tiles + kValueLag && num_tiles > 0; ++tile) {
      if (tile == max(num_tiles - kTilesOfNotice, 0)) ask_for_work();
      if (tile < num_tiles) keys.push(p, source, key);
      if (tile >= kValueLag) values.push(p, source, kValueLag ? previous_key : key);
      previous_key = key;
      key = work.key_after(key);
    }
    queue.release_and_advance();
  }
  wait_for_copies();
}

}  // namespace prefill
