// Keeps the groups of a step's first layer for the others, where a decode launch has left a digest
// of every table. They are sealed as the schedule is. Runs on the planners of CTA 0.
#pragma once
#include "hopper/prefill/schedule.cuh"
#include "hopper/prefill/scratch.cuh"

namespace prefill {

struct SavedGroups {
  Grouping grouping;
  uint64_t seal;
};

__device__ SavedGroups saved_groups;

class GroupKeeper {
 public:
  __device__ GroupKeeper(const Params& params, Shared& shared) : p(params), smem(shared) {}

  // Returns whether the groups that it has put in scratch are those that a search would find.
  __device__ bool recall() {
    const auto* of_tables = reinterpret_cast<const uint64_t*>(Records(p).out(0, 0));
    uint64_t mine = planner_index() == 0 ? smem.plan.fingerprint : 0;
#pragma unroll
    for (int first = 0; first < kMostMembers; first += kPlanners) {
      if (const int r = first + planner_index(); r < searched_requests(p))
        mine ^= load_coherent(of_tables + r);
    }
    const uint64_t seal = planner_index() == 0 ? load_coherent(&saved_groups.seal) : 0;
    const uint64_t copied = copy(saved_groups.grouping, scratch_of(p).grouping);
    inputs = mine;
    return digest_of_planners(inputs ^ copied ^ seal) == 0;
  }

  // Follows a search that followed `recall`.
  __device__ void save() const {
    const uint64_t seal =
        digest_of_planners(inputs ^ copy(scratch_of(p).grouping, saved_groups.grouping));
    if (planner_index() == 0) saved_groups.seal = seal;
  }

 private:
  static constexpr int kPlanners = 32 * kMathWarps;
  const Params& p;
  Shared& smem;
  uint64_t inputs;  // this thread's part of the digest of all that a search reads

  __device__ uint64_t digest_of_planners(uint64_t mine) const {
    auto* of_warps = reinterpret_cast<uint64_t*>(&smem.output[1]);
    mine = digest_of_warp(mine);
    sync_planners();
    if (lane_index() == 0) of_warps[planner_index() / 32] = mine;
    sync_planners();
    const uint64_t all = digest_of_warp(lane_index() < kMathWarps ? of_warps[lane_index()] : 0);
    sync_planners();
    return all;
  }

  // Returns this thread's part of the digest. It takes as much as a batch of this size can use,
  // since the counts cannot be trusted yet.
  __device__ uint64_t copy(const Grouping& from, Grouping& to) const {
    const int requests = searched_requests(p);
    const auto* first = reinterpret_cast<const uint4*>(&from);
    const auto place = [&](const void* part) -> int {
      return static_cast<const uint4*>(part) - first;
    };
    const Span spans[] = {
        {0, place(from.members) + requests},
        {place(from.groups), requests / 2},
        {place(from.token_list), (min(p.num_q_tokens, kMostSharedTokens) + 3) / 4}};
    uint64_t digest = 0;
#pragma unroll 1
    for (int i = planner_index(); i < max(spans[0].length, spans[2].length); i += kPlanners) {
      uint4 words[3];
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        if (i < spans[part].length) words[part] = load_coherent(first + spans[part].start + i);
      }
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        if (i >= spans[part].length) continue;
        const uint4 four = reinterpret_cast<uint4*>(&to)[spans[part].start + i] = words[part];
        digest ^= digest_of(Part::kGrouping, spans[part].start + i, four.x, four.y, four.z, four.w);
      }
    }
    __syncwarp();
    return digest;
  }
};

}  // namespace prefill
