// The loader warp: finds this CTA's work and keeps the stages full.
#pragma once
#include "hopper/decode/config.cuh"
#include "hopper/decode/paged_kv.cuh"
#include "hopper/decode/verdict.cuh"

namespace decode {

using Pages = PagedKv<Tile, kKvElementBytes>;

// The rows would otherwise come from DRAM, behind all the K and V that is queued there.
__device__ inline void prefetch_query(const Params& p, const Request& request) {
  const int lane = lane_index(), element_bytes = p.q_dtype == DType::kE4m3 ? 1 : 2;
  const int head = lane / 2, byte = lane % 2 * 128;
  if (request.q_len == 0 || head >= p.group_size || byte >= p.head_dim_qk * element_bytes) return;
  const int64_t row = request.q_start * p.q_token_stride +
                      (CtaAssignment(p).first_kv_head * p.group_size + head) * p.q_head_stride;
  const uint8_t* line = static_cast<const uint8_t*>(p.query) + row * element_bytes + byte;
  prefetch_line_to_l2(line);
  if constexpr (kSplitsColumns) {
#pragma unroll 1
    for (int more = 256; byte + more < p.head_dim_qk * element_bytes; more += 256) {
      prefetch_line_to_l2(line + more);
    }
  }
}

__device__ inline void post_work(Shared& smem, RingCursor<kQueuedWork>& queue,
                                 const SplitWork& work) {
  queue.wait_until_free();
  if (lane_index() == 0) {
    smem.work[queue.slot] = work;
    barrier_arrive(queue.full());
  }
  queue.advance();
}

// Undoes a load into the first stage. No math warp has work yet, so none is watching it.
__device__ inline void discard_first_stage(Shared& smem) {
  Barrier& full = smem.stage_barriers.full[0];
  barrier_wait(full, 0);
  __syncwarp();
  if (lane_index() == 0) {
    barrier_invalidate(full);
    barrier_init(full, 1);
    fence_barrier_init();
  }
  __syncwarp();
}

// Only the first loader warp talks to the math warps; any others help it gather.
class Loader {
 public:
  __device__ Loader(const Params& params, Shared& shared, bool first)
      : p(params),
        smem(shared),
        is_first(first),
        queue{shared.work_barriers},
        ring{shared.stage_barriers},
        scheduler(params),
        pages(params, CtaAssignment(params).first_kv_head) {}

  // A launch prefetches only the first 64 KB of its code, and in a model the rest comes from DRAM,
  // at a microsecond for each miss. So this is one loop, in which the scheduler's code stands once.
  __device__ void run() {
#pragma unroll 1
    for (Phase phase = Phase::kGuess;;) {
      bool has_found = false;
      if (phase != Phase::kStream) {
        has_found = scheduler.count() && phase == Phase::kCheck && first_pages_are_current();
        if (phase == Phase::kCheck && p.verdict && leaves_step_to_prefill(p, smem)) {
          if (first_tile_is_loading) barrier_wait(ring.full(), 0);
          break;
        }
        if (!has_found) {
          if (first_tile_is_loading) discard_first_stage(smem);
          first_tile_is_loading = false;
          scheduler.deal();
        }
      }
      if (!has_found) find_next();
      if (phase == Phase::kStream && has_next) prefetch_query(p, next.request);
      if (phase != Phase::kGuess) {
        if (!stream_until_look_ahead()) break;
        phase = Phase::kStream;
      } else {
        start_on_guess();
        phase = Phase::kCheck;
      }
    }
    next.request.index = -1;
    if (is_first) post_work(smem, queue, next);
    wait_for_copies();
    // Watches the math warps until they have finished the last work, the one before the end mark.
    for (int i = 2; i < kQueuedWork; ++i) queue.advance();
    if (is_first) queue.wait_until_free();
  }

 private:
  const Params& p;
  Shared& smem;
  const bool is_first;
  RingCursor<kQueuedWork> queue;
  RingCursor<kStages> ring;
  SplitScheduler<Params, Tiling> scheduler;
  Pages pages;
  SplitWork next{};
  bool has_next, first_tile_is_loading = false;
  TileRange left = {0, 0};  // of the work that is being streamed

  enum class Phase { kGuess, kCheck, kStream };

  __device__ void find_next() {
    has_next = scheduler.next(next);
    if (has_next) pages.look_ahead(next.request, next.tiles.begin);
  }

  // The previous grid may still be running, so lengths and pages are only a guess. It is nearly
  // always right: it warms L2, and lets the first load start while it is being checked.
  __device__ void start_on_guess() {
    first_tile_is_loading = uses_tma(p) && has_next && next.tiles.begin < next.tiles.end;
    Pages::Box first_box;
    if (first_tile_is_loading) {
      const int count = min(next.tiles.end - next.tiles.begin, p.prefetch_tiles);
      pages.open(next.request, next.tiles.begin);
#pragma unroll 1
      for (int i = 0; i == 0 || i < count; ++i) {
        const Pages::Box box = pages.box_of_lane(next.tiles.begin + i);
        if (i == 0) {
          first_box = box;
          pages.remember_window();
        }
        // Once loads can start, a deeper prefetch would only delay them.
        if (i ? __any_sync(kAllLanes, barrier_has_passed(smem.has_inputs, 0)) : count == 0) break;
        pages.prefetch_to_l2(box);
      }
    }
    wait_for_previous_grid();
    // Now no SM has room for more than one more CTA. Later, the next grid would double up on the
    // SMs that finish first, which costs 5%.
    if (!p.verdict) let_next_grid_start();
    if (has_next) pages.look_ahead(next.request, next.tiles.begin);
    if (first_tile_is_loading) {
      pages.load_boxes(first_box, ring.full(), smem.stages[0], smem.bad_page[0]);
    }
  }

  __device__ bool first_pages_are_current() const {
    return !first_tile_is_loading || pages.window_is_current();
  }

  // Streams the rest of one work and most of the next, so that the table of the one after that is
  // read a few tiles early. Returns false when there is no more.
  __device__ bool stream_until_look_ahead() {
    int stop = left.end;
#pragma unroll 1
    for (bool has_opened = false;; has_opened = true) {
#pragma unroll 1
      for (; left.begin < stop; ++left.begin) {
        if (!first_tile_is_loading)
          pages.load(left.begin, ring, smem.stages[ring.slot], smem.bad_page[ring.slot]);
        first_tile_is_loading = false;
        ring.advance();
      }
      if (has_opened || !has_next) return has_opened;
      left = next.tiles;
      if (is_first) post_work(smem, queue, next);
      pages.open(next.request, left.begin);
      stop = min(max(left.begin, left.end - kStages) + 1, left.end);
    }
  }
};

}  // namespace decode
