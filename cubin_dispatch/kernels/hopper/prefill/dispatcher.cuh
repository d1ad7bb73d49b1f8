// The dispatcher warp: takes this CTA's next work tile, announces it, and loads its queries.
//
// Thin work is bound by memory and full work by the tensor cores, so both run at once. Some
// clusters start on each kind, and turn to the other when theirs runs out.
#pragma once
#include "hopper/prefill/hidden_tiles.cuh"
#include "hopper/prefill/order.cuh"
#include "hopper/prefill/plan.cuh"
#include "hopper/prefill/query.cuh"
#include "hopper/prefill/work_counter.cuh"

namespace prefill {

// Says which work tile comes next, as kKinds * its index + its kind, or kNoWork.
class WorkSource {
 public:
  static constexpr int kNoWork = -1;

  __device__ WorkSource(const Params& params, Shared& shared) : p(params), smem(shared) {}

  // Where CTAs wait for each other's records, work goes only to those that have started: in a
  // green context, the others could not start before the wait ends.
  __device__ bool fetches_first() const { return smem.plan.tally.pieces > 0; }

  __device__ int first() {
    wait_for_cluster();
    // Without a guess there is time for this, and a plan that cuts keys needs the counters at once.
    if (p.batch_size > 32 && p.num_records > 0) await_opening();
    barrier_wait(smem.has_plan, 0);
    if (fetches_first()) return fetch_for_cluster(0);
    const int index = cluster_index() - (own_kind() == kThin ? 0 : smem.plan.thin_clusters);
    return index < smem.plan.tally.loads[own_kind()].tiles ? index * kKinds + own_kind() : kNoWork;
  }

  // Whether the first work is what WorkOrder::kGuess finds.
  __device__ bool starts_as_guessed() const {
    const bool follows_all_thin = smem.plan.thin_clusters == smem.plan.tally.loads[kThin].tiles;
    return !fetches_first() && (own_kind() == kThin || follows_all_thin);
  }

  // Fetching any sooner would commit this cluster before it is known to be the next one free.
  // The whole warp does the waiting: one lane alone would spin, and slow the math warps beside it.
  __device__ int next(uint32_t round) {
    __syncwarp();
    if (cluster_rank() == 0) barrier_wait(smem.wants_work, round & 1);
    return fetch_for_cluster(round + fetches_first());
  }

  __device__ void leave() {
    await_opening();
    if (lane_index() == 0) WorkCounter(p).leave();
  }

 private:
  const Params& p;
  Shared& smem;
  int kinds_spent = -1;  // until the counters are open

  __device__ int own_kind() const {
    return cluster_index() < smem.plan.thin_clusters ? kThin : kFull;
  }

  __device__ void await_opening() {
    if (kinds_spent < 0 && lane_index() == 0) WorkCounter(p).await_opening();
    __syncwarp();
    kinds_spent = max(kinds_spent, 0);
  }

  __device__ int fetch() {
#pragma unroll 1
    for (; kinds_spent < kKinds; ++kinds_spent) {
      const int kind = own_kind() ^ kinds_spent, tiles = smem.plan.tally.loads[kind].tiles;
      const int clusters =
          kind == kThin ? smem.plan.thin_clusters : num_clusters() - smem.plan.thin_clusters;
      const int dealt = fetches_first() ? 0 : clusters;
      if (dealt >= tiles) continue;
      const int index = dealt + WorkCounter(p).fetch(kind);
      if (index < tiles) return index * kKinds + kind;
    }
    return kNoWork;
  }

  __device__ int fetch_for_cluster(uint32_t earlier_fetches) {
    int work;
    if (cluster_rank() == 0) {
      await_opening();
      work = uniform(lane_index() == 0 ? fetch() : 0);
      if (lane_index() == 0 && cluster_size() == 2)
        send_to(1, smem.work_index, work, smem.has_work_index);
    } else {
      if (lane_index() == 0) barrier_arrive_expecting(smem.has_work_index, sizeof(smem.work_index));
      __syncwarp();
      barrier_wait(smem.has_work_index, earlier_fetches & 1);
      work = smem.work_index;
    }
    return work;
  }
};

__device__ inline void run_dispatcher(const Params& p, Shared& smem) {
  WorkSource source(p, smem);
  WorkOrder order(p, smem);
  if (lane_index() == 0) {
    smem.no_cuts = {};
    smem.own_pieces = 0;
  }
  __syncwarp();
  uint32_t round = 0, queries_loaded = 0;
  // A small batch's first work is guessed while the plan is made, as if no keys were cut.
  // The search of a custom mask leaves no registers for that.
  constexpr int kNoPlan = -2;
  for (int next = kHasCustomMask ? source.first() : kNoPlan;;) {
    const auto queue = cursor_at(smem.work_barriers, round);
    if (round > 0) queue.wait_until_free();
    WorkTile& work = smem.work[queue.slot];
    const bool guesses = !kHasCustomMask && next == kNoPlan;
    const bool found = (guesses ? p.batch_size <= 32 : next != WorkSource::kNoWork) &&
                       order.find(guesses ? WorkOrder::kGuess : next & 1,
                                  guesses ? cluster_index() : next >> 1, work);
    __syncwarp();
    if (guesses) {
      next = source.first();
      if (!found || !source.starts_as_guessed()) continue;
    }
    if (next == WorkSource::kNoWork) {
      if (lane_index() == 0) work.request = -1;
      barrier_arrive(queue.full());
      break;
    }
    if (!found) trap();  // the lengths have changed since the plan
    if constexpr (kHasCustomMask) skip_hidden_tiles(p, work);
    barrier_arrive(queue.full());
    if (lane_index() == 0 && work.first_record >= 0) ++smem.own_pieces;
    if (work.num_tiles > 0)
      load_queries(p, smem, work, cursor_at(smem.query_barriers, queries_loaded++));
    next = source.next(round++);
  }
  source.leave();
  __syncwarp();
  // Watches the math warps until they have finished the last work tile.
  if (round > 0) cursor_at(smem.work_barriers, round - 1 + kQueuedWork).wait_until_free();
  if (smem.plan.tally.pieces > 0 && lane_index() == 0) {
    WorkCounter(p).exchange_pieces(smem.own_pieces, smem.plan.tally.pieces);
    barrier_arrive(smem.has_records);
  }
}

}  // namespace prefill
