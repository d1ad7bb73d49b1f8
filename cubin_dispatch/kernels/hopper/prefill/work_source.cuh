// Says which work tile a cluster takes next, as kKinds * its index + its kind.
//
// Thin work is bound by memory and full work by the tensor cores, so both run at once. Some
// clusters start on each kind, and turn to the other when theirs runs out.
#pragma once
#include "hopper/prefill/work_counter.cuh"

namespace prefill {

constexpr int kNoWork = -1;

__device__ inline int first_kind(const Plan& plan, int cluster) {
  return cluster < plan.thin_clusters ? kThin : kFull;
}

__device__ inline int first_work(const Plan& plan, int cluster) {
  const int kind = first_kind(plan, cluster);
  const int index = cluster - (kind == kThin ? 0 : plan.thin_clusters);
  return index < plan.tally.loads[kind].tiles ? index * kKinds + kind : kNoWork;
}

// Where this CTA's part of that work is saved. Its first is at its own index.
__device__ inline uint32_t place_in_schedule(const Plan& plan, uint32_t work) {
  const int index = work / kKinds;
  const int before = work % kKinds == kFull       ? plan.thin_clusters
                     : index < plan.thin_clusters ? 0
                                                  : plan.tally.loads[kFull].tiles;
  return (before + index) * cluster_size() + cluster_rank();
}

// Runs on the dispatcher warp, once the plan is made.
class WorkSource {
 public:
  __device__ WorkSource(const Params& params, Shared& shared) : p(params), smem(shared) {}

  // Comes after the first work is under way. If another cluster has taken that too, it counts.
  __device__ void join() const {
    if (lane_index() == 0) {
      WorkCounter(p).await_opening();
      if (smem.plan.tally.pieces > 0 && !WorkCounter(p).claim(cluster_index(), kByOwner))
        smem.progress.own_pieces = 0;
      smem.progress.own_kind = first_kind(smem.plan, cluster_index());
    }
    __syncwarp();
  }

  // Fetching any sooner would commit this cluster before it is known to be the next one free.
  // The whole warp does the waiting: one lane alone would spin, and slow the math warps beside it.
  __device__ int next(uint32_t round) const {
    __syncwarp();
    if (cluster_rank() == 1) {
      if (lane_index() == 0) barrier_arrive_expecting(smem.has_work_index, sizeof(smem.work_index));
      __syncwarp();
      barrier_wait(smem.has_work_index, round & 1);
      return smem.work_index;
    }
    barrier_wait(smem.wants_work, round & 1);
    int work = uniform(lane_index() == 0 ? fetch() : 0);
    if (work == kNoWork && smem.plan.tally.pieces > 0) work = take_over();
    if (lane_index() == 0 && cluster_size() == 2)
      send_to(1, smem.work_index, work, smem.has_work_index);
    return work;
  }

 private:
  const Params& p;
  Shared& smem;

  __device__ int fetch() const {
#pragma unroll 1
    for (int& kinds_spent = smem.progress.kinds_spent; kinds_spent < kKinds; ++kinds_spent) {
      const int kind = smem.progress.own_kind ^ kinds_spent;
      const int tiles = smem.plan.tally.loads[kind].tiles;
      const int dealt =
          kind == kThin ? smem.plan.thin_clusters : num_clusters() - smem.plan.thin_clusters;
      if (dealt >= tiles) continue;
      const int index = dealt + WorkCounter(p).fetch(kind);
      if (index < tiles) return index * kKinds + kind;
    }
    return kNoWork;
  }

  // The first work of a cluster that has not started. In a green context it could not start before
  // the merge ends, which waits for that work. It will then only write the same bits again.
  __device__ int take_over() const {
    constexpr int kMostLooks = 64;  // in all: some microseconds, for those that are merely slow
#pragma unroll 1
    for (int first = 0; first < num_clusters(); first += 32) {
      const int cluster = first + fresh_lane_index();
      const int work = cluster < num_clusters() ? first_work(smem.plan, cluster) : kNoWork;
      uint32_t open;
      do {
        open = __ballot_sync(kAllLanes, work != kNoWork && WorkCounter(p).is_open(cluster));
      } while (open && uniform(lane_index() == 0 && ++smem.progress.looks < kMostLooks));
#pragma unroll 1
      for (; open; open &= open - 1) {
        const int lane = __ffs(open) - 1;
        if (__any_sync(kAllLanes, lane_index() == lane && WorkCounter(p).claim(cluster, kByOther)))
          return __shfl_sync(kAllLanes, work, lane);
      }
    }
    return kNoWork;
  }
};

}  // namespace prefill
