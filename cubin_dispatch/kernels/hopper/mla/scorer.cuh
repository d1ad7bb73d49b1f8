// The scorer warpgroup: finds the segments, scores each tile, and tells how a segment ends.
#pragma once
#include "hopper/mla/handover.cuh"
#include "hopper/mla/weights.cuh"

namespace mla {

// `has_landed` spares the waits, which would leave gaps between the products.
__device__ inline void multiply_keys(Logits& logits, const Query& query, const StageCursor& ring,
                                     bool has_landed, Handover& handover) {
  const uint32_t stage = uniform(ring.address());
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (panel == 0 || panel == kHalfPanels) {
      if (!has_landed) {
        if (panel == 0) handover.release_if(!barrier_has_passed(ring.full(0), ring.lap_parity));
        barrier_wait_watched(ring.full(panel != 0), ring.lap_parity);
      }
      if (kGathers && (panel == 0 || !has_landed)) fence_async_proxy();
      wgmma_fence();
    }
    query.multiply(logits, ring.smem, stage, panel);
    if (panel == kHalfPanels - 1 || panel == kPanels - 1) wgmma_commit();
    handover.reached_panel(panel);
  }
  wgmma_wait<0>();
  pin_registers(logits);
}

__device__ inline void end_rows(const Params& p, const Segment& segment, const Softmax& softmax,
                                float (&factors)[kTileRows]) {
  const float sum[] = {sum_over_row(softmax.sum[0]), sum_over_row(softmax.sum[1])};
  if (lane_index() % 4 >= 2) return;
  const int i = lane_index() % 2, row = row_of_thread(i);
  const Partial total = {i ? softmax.reference[1] : softmax.reference[0], i ? sum[1] : sum[0], {1}};
  end_row(p, segment, row, total, kLargestE4m3, factors);
}

__device__ inline void run_scorer(const Params& p, Shared& smem) {
  StageCursor ring(smem);
  const bool schedules = post_first_segments(p, smem);
  const float signed_scale = read_scale(p.qk_scale, p.qk_scale_tensor) * kLog2E;
  // A scale of zero would turn the -inf of a hidden key into NaN.
  const float scale_log2 = signed_scale == 0 ? 1e-37f : fabsf(signed_scale);

  for (uint32_t number = 0;; ++number) {
    const Segment& segment = smem.wait_for_segment<true>(number);
    if (uniform(segment.request.index) < 0) return;
    for (int half = 0; half < 2; ++half) barrier_wait_watched(ring.full(half), ring.lap_parity);
    const Query query(smem, ring.address(), live_rows(p, segment.request), signed_scale < 0);
    for (int half = 0; half < 2; ++half) barrier_arrive(ring.scored(half));
    ring.advance();

    Softmax softmax;
    Handover handover(smem);
    bool has_landed = false;
    const int end_tile = uniform(segment.end_tile);
    const int first_masked = first_masked_tile(p, segment.request);
#pragma unroll 1
    for (int tile = uniform(segment.first_tile); tile < end_tile; ++tile) {
      Logits logits;
      multiply_keys(logits, query, ring, has_landed, handover);
      const uint64_t gathered = kGathers ? smem.gathered_keys[ring.slot] : ~0ull;
      if ((!kOnlySparse && tile >= first_masked) || ~gathered) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int row = row_of_thread(i);
          const uint64_t seen = kOnlySparse ? ~0ull : seen_by_row(p, segment.request, row, tile);
          hide_keys(logits, i, gathered & seen);
        }
        if (!kGathers) clear_values_from(ring.stage(), segment.request.kv_len - tile * kTileKeys);
      }
      const int slot = ring.slot;
      ring.advance();
      has_landed = __all_sync(kAllLanes, barrier_has_passed(ring.full(0), ring.lap_parity) &
                                             barrier_has_passed(ring.full(1), ring.lap_parity));
      softmax.update(logits, scale_log2, smem.rescales[slot]);
      // No warp may overwrite the stage while another's products still read it.
      sync_threads<kAmongScorers, kGroupThreads>();
      store_weights(shared_address(&smem.stages[slot]), logits);
      if (kScorerFences) fence_async_proxy();
      handover.hold(slot);
    }
    handover.release_if(true);
    end_segment(p, smem, number, schedules,
                [&] { end_rows(p, segment, softmax, smem.final_factors); });
  }
}

}  // namespace mla
