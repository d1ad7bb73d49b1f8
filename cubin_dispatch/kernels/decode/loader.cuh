// The loader warp: finds this CTA's work and keeps the stages full.
#pragma once
#include "decode/config.cuh"
#include "paged_kv.cuh"

using DecodePages = PagedKv<Tile, kKvElementBytes>;

// Runs while the previous grid drains and DRAM would otherwise idle. The lengths and pages read
// here may be stale, which costs nothing but a wasted prefetch: all are read again afterwards.
__device__ inline void warm_l2(const KernelParams& p) {
  SplitScheduler<DecodeTiling> scheduler(p);
  Work work;
  for (int left = p.prefetch_tiles; left > 0 && scheduler.next(work); --left) {
    DecodePages pages(p, work.request, CtaSeat(p).first_kv_head);
    const int count = min(work.tiles.end - work.tiles.begin, left);
    for (int i = 0; i < count; ++i) pages.prefetch_to_l2(work.tiles.begin + i);
    left -= max(count - 1, 0);
  }
}

__device__ inline void post_work(Shared& smem, RingCursor<kQueuedWork>& queue, const Work& work) {
  queue.wait_until_free();
  if (threadIdx.x % 32 == 0) {
    smem.work[queue.slot] = work;
    barrier_arrive(queue.full());
  }
  queue.advance();
}

__device__ inline void run_loader(const KernelParams& p, Shared& smem) {
  if (uses_tma(p)) {
    prefetch_tensor_map(p.k_map);
    prefetch_tensor_map(p.v_map);
  }
  if (p.prefetch_tiles > 0) warm_l2(p);
  wait_for_previous_grid();
  if (p.early_trigger) let_next_grid_start();

  RingCursor<kQueuedWork> queue{smem.work_barriers};
  RingCursor<kStages> ring{smem.stage_barriers};
  SplitScheduler<DecodeTiling> scheduler(p);
  Work work{};
  while (scheduler.next(work)) {
    post_work(smem, queue, work);
    DecodePages pages(p, work.request, CtaSeat(p).first_kv_head);
    for (int tile = work.tiles.begin; tile < work.tiles.end; ++tile) {
      pages.load(tile, ring, smem.stages[ring.slot], smem.bad_page[ring.slot]);
      ring.advance();
    }
  }
  // Any earlier, and what the next grid prefetches would be evicted before it is used.
  let_next_grid_start();
  work.request.index = -1;
  post_work(smem, queue, work);
  wait_for_copies();
}
