// The widening kernel's scorer warpgroup. Each of its warps has 16 of a tile's keys.
#pragma once
#include "hopper/mla/widening/weights.cuh"

namespace mla {

__device__ inline void score_tile(const Params& p, const Request& request, int tile, bool is_masked,
                                  const StageCursor& ring, Handover& handover, Softmax& softmax) {
  Scratchpad& pad = ring.smem.scorer;
  if (!__all_sync(kAllLanes, barrier_has_passed(ring.full(0), ring.lap_parity) &
                                 barrier_has_passed(ring.full(1), ring.lap_parity))) {
    handover.release_if(true);
    for (int half = 0; half < 2; ++half) barrier_wait_watched(ring.full(half), ring.lap_parity);
  }
  Logits logits;
  KeyUnits units;
  multiply_keys(logits, ring, handover, [&] {
    if (kHasScales) units.choose(ring.stage().scales());
  });
  scale_logits(logits, units, pad);
  if (const uint64_t gathered = kGathers ? ring.smem.gathered_keys[ring.slot] : ~0ull; ~gathered) {
    hide_keys(logits, [&](int) { return gathered; });
  }
  if (is_masked) {
    if (own_row() < kTileRows) pad.visible[own_row()] = seen_by_row(p, request, own_row(), tile);
    sync_threads<kAmongScorers, kGroupThreads>();
    hide_keys(logits, [&](int row) { return pad.visible[row]; });
  }
  softmax.update(logits, units, ring.smem.rescales[ring.slot]);
  // Every warp has now read its keys, so the stage may be written.
  if (!kGathers && is_masked) clear_values_from(ring.stage(), request.kv_len - tile * kTileKeys);
  store_weights(ring.address(), logits);
  fence_async_proxy();
  handover.hold(ring.slot);
}

__device__ inline void run_scorer(const Params& p, Shared& smem) {
  StageCursor ring(smem);
  const bool schedules = post_first_segments(p, smem);
  const float scale_log2 = read_scale(p.qk_scale, p.qk_scale_tensor) * kLog2E;
  for (uint32_t number = 0;; ++number) {
    const Segment& segment = smem.wait_for_segment<true>(number);
    if (uniform(segment.request.index) < 0) return;
    fetch_query(p, segment.request, scale_log2, smem.scorer);
    Softmax softmax(smem.scorer);
    sync_threads<kAmongScorers, kGroupThreads>();

    Handover handover(smem);
    const int end_tile = uniform(segment.end_tile);
    const int first_masked = first_masked_tile(p, segment.request);
#pragma unroll 1
    for (int tile = uniform(segment.first_tile); tile < end_tile; ++tile) {
      score_tile(p, segment.request, tile, tile >= first_masked, ring, handover, softmax);
      ring.advance();
    }
    handover.release_if(true);
    end_segment(p, fresh_dynamic_shared<Shared>(), number, schedules,
                [&] { softmax.end_rows(p, segment, smem.final_factors); });
  }
}

}  // namespace mla
