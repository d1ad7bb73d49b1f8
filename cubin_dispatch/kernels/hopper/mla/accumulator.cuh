// An accumulator warpgroup: multiplies each tile's weights into half of the output columns.
#pragma once
#include "hopper/mla/few_segments.cuh"
#include "hopper/mla/loader.cuh"
#include "hopper/mla/values.cuh"
#include "hopper/mla/values_fp8.cuh"

namespace mla {

template <bool kTransposed>
struct Output : WideOutput {};

template <>
struct Output<true> : TransposedOutput {};

// Waiting even when nothing is left to load keeps the CTA alive for the other one's arrivals.
__device__ inline void refill_stage(Loader& loader, StageCursor& ring, int half) {
  if constexpr (kGathers) {  // has no clusters
    barrier_arrive_if(half == 0, ring.free(0));
    barrier_arrive(ring.free(1));
  } else {
    // One lane arrives for its warp, which racecheck cannot follow (see release_as_warp), so it
    // reports the reads of a stage's Rescale against the scorer's next write, which this orders.
    const int cta = lane_index() / 2, read_half = lane_index() % 2;
    __syncwarp();
    if (cta < cluster_size() && read_half >= half) barrier_arrive_at(cta, ring.free(read_half));
  }
  barrier_wait(ring.free(half), ring.lap_parity);
  loader.load_next(ring, ring.lap_parity ^ 1);
  ring.advance();
}

__device__ inline void run_accumulator(const Params& p, Shared& smem, int half) {
  if (threadIdx.x % kGroupThreads == 0) {
    if (!kWidens) prefetch_tensor_map(p.q_map);
    if (!kGathers) prefetch_tensor_map(map_of(p, half));
  }
  wait_for_previous_grid();
  if (!kFixedChunks) SegmentRecords::retract(p);
  Loader loader(p, half);
#pragma unroll 1
  for (StageCursor fresh(smem); fresh.lap_parity == 0; fresh.advance()) {
    loader.load_next(fresh, 0);
  }

  StageCursor ring(smem);
  for (uint32_t number = 0;; ++number) {
    const Segment& segment = smem.wait_for_segment(number);
    if (uniform(segment.request.index) < 0) break;
    if (!kWidens) barrier_wait(ring.scored(half), ring.lap_parity);  // the query has been taken

    // Where the query has a stage, the last tile's is kept, for the output to pass through.
    Output<kIsFp8> output;
#pragma unroll 1
    for (int left = uniform(segment.end_tile - segment.first_tile); left > 0; --left) {
      if (!kWidens) refill_stage(loader, ring, half);
      const uint32_t stage = uniform(ring.address());
      barrier_wait(ring.scored(half), ring.lap_parity);
      if (!kScorerFences) fence_async_proxy();
      output.accumulate(stage, half, smem.rescales[ring.slot]);
      if (kWidens) refill_stage(loader, ring, half);
    }
    RingCursor<1> ending{smem.ending_barriers, 0, number % 2};
    ending.wait_until_full();
    output.store(p, segment, smem.final_factors, ring.stage(), half, [&] {
      // After the last segment nothing is loaded, in either CTA of a cluster.
      if (kWidens || uniform(smem.wait_for_segment(number + 1).request.index) < 0) return;
      if (!kIsFp8) fence_async_proxy();  // after the output's loads, since TMA writes here next
      refill_stage(loader, ring, half);
    });
    if (!kFixedChunks && uniform(segment.is_split())) {
      sync_threads<kAmongAccumulators, 2 * kGroupThreads>();
      SegmentRecords(p, segment).publish();
    }
    ending.release_and_advance();
  }
  if (!kFixedChunks) merge_few_segments(p, smem.remainder.segment());
}

}  // namespace mla
