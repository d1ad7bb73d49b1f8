// The dispatcher warp: takes this CTA's next work tile, announces it, and loads its queries.
#pragma once
#include "common/scales.cuh"
#include "hopper/prefill/hidden_tiles.cuh"
#include "hopper/prefill/order.cuh"
#include "hopper/prefill/plan.cuh"
#include "hopper/prefill/query.cuh"
#include "hopper/prefill/work_source.cuh"

namespace prefill {

// The work may not have been checked yet.
__device__ inline void read_scales(const Params& p, WorkTile& work) {
  if (lane_index() == 0 && work.kv_head * p.head_tiles_per_kv_head < p.head_tiles) {
    work.logit_scale = logit_scale_of_kv_head(p, work.kv_head);
    work.out_scale = out_scale_of_kv_head(p, work.kv_head);
  }
  __syncwarp();
}

// Writes the work that is saved at `place`, and returns the fingerprint that it is right for.
__device__ inline uint64_t recall_work(const Params& p, uint32_t place, WorkTile& work) {
  return schedule_of(p).work[place].load().open(place, work);
}

// A layer's weights have driven it out of L2.
__device__ inline void prefetch_saved_work(const Params& p, const Plan& plan) {
  const int tiles = plan.tally.loads[kFull].tiles + plan.tally.loads[kThin].tiles;
  const uint32_t byte = 128 * (fresh_lane_index() * gridDim.x + blockIdx.x);
  if (saves_schedule(p) && byte < min(tiles * cluster_size(), kMostSavedWork) * sizeof(SavedWork))
    prefetch_line_to_l2(reinterpret_cast<const uint8_t*>(schedule_of(p).work) + byte);
}

// Returns whether this CTA's first work is as it was saved. Then it need not wait for the plan.
__device__ inline bool start_as_saved(const Params& p, Shared& smem) {
  const bool saves = saves_schedule(p);
  const uint32_t place = cluster_index() * cluster_size() + cluster_rank();
  const SavedWork::Copy saved = schedule_of(p).work[place % kMostSavedWork].load();
  if (lane_index() == 0) smem.progress = {};
  await_inputs();
  const uint64_t saved_for = saves ? saved.open(place, smem.work[0]) : 0;
  if (saves) read_scales(p, smem.work[0]);
  wait_for_cluster();
  barrier_wait(smem.has_survey, 0);
  return saves && saved_for == fingerprint_of(survey_of(smem));
}

__device__ inline void describe(const Params& p, Shared& smem, uint32_t next, WorkTile& work) {
  const uint32_t place = place_in_schedule(smem.plan, next);
  const bool has_place = saves_schedule(p) && place < kMostSavedWork;
  const bool may_be_saved = has_place && smem.plan.saved_for == smem.plan.fingerprint;
  if (!may_be_saved || recall_work(p, place, work) != smem.plan.fingerprint) {
    find_work(p, smem, next % kKinds, next / kKinds, work);
    if (has_place) schedule_of(p).work[place].store(place, work, smem.plan.fingerprint);
  }
  read_scales(p, work);
  if constexpr (kHasCustomMask) skip_hidden_tiles(p, work);
}

__device__ inline void run_dispatcher(const Params& p, Shared& shared) {
  uint32_t round = 0, queries_loaded = 0;
  int next = 0;
  bool is_described = start_as_saved(p, shared);
  if (!is_described) {
    barrier_wait(shared.has_plan, 0);
    next = first_work(shared.plan, cluster_index());
  }
  for (;; is_described = false) {
    // The same memory, but the compiler cannot keep each address in a register of its own.
    Shared& smem = (&shared)[round >> 31];
    const auto queue = cursor_at(smem.work_barriers, round);
    WorkTile& work = smem.work[queue.slot];
    if (!__builtin_expect(is_described, true)) {
      queue.wait_until_free();
      if (next == kNoWork) {
        if (lane_index() == 0) work.request = -1;
        barrier_arrive(queue.full());
        break;
      }
      describe(p, smem, next, work);
    }
    barrier_arrive(queue.full());
    if (work.num_tiles > 0)
      load_queries(p, smem, work, cursor_at(smem.query_barriers, queries_loaded++));
    if (lane_index() == 0) smem.progress.own_pieces += work.first_record >= 0;
    __syncwarp();
    if (round == 0) {
      barrier_wait(smem.has_plan, 0);
      prefetch_saved_work(p, smem.plan);
      WorkSource(p, smem).join();
    }
    next = WorkSource(p, smem).next(round++);
  }
  if (lane_index() == 0) {
    if (round == 0) WorkCounter(p).await_opening();
    WorkCounter(p).leave();
  }
  __syncwarp();
  // Watches the math warps until they have finished the last work tile.
  if (round > 0) cursor_at(shared.work_barriers, round - 1 + kQueuedWork).wait_until_free();
  if (shared.plan.tally.pieces > 0 && lane_index() == 0) {
    WorkCounter(p).exchange_pieces(shared.progress.own_pieces, shared.plan.tally.pieces);
    barrier_arrive(shared.has_records);
  }
}

}  // namespace prefill
