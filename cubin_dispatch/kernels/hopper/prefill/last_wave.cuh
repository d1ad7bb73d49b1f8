// Where long work tiles leave the last wave partly empty, cuts only as many as make up that wave.
// Cutting all of them would take more records than scratch holds, and longer to merge.
//
// The first tokens of a causal request become a job of their own, as if they were an earlier chunk.
// Its pieces are the shortest work, and so come last. Times are in key tiles, as in splits.cuh.
#pragma once
#include "hopper/prefill/splits.cuh"

namespace prefill {

// Runs on one whole warp, each lane of which tries one choice. No tokens mean that none gains.
__device__ inline Offcut choose_offcut(const Params& p, const Plan& plan) {
  const Load &full = plan.tally.loads[kFull], &thin = plan.tally.loads[kThin];
  const int width = num_clusters(), request = plan.tally.deepest % kMostSplitRequests;
  const float length = plan.tally.deepest / kMostSplitRequests + kStartCost;
  const bool are_alike = 4.0f * full.cost > 3.0f * full.tiles * full.longest;
  const bool is_alone = thin.cost < full.cost / 8 && thin.longest < length * (full.tiles / width);
  if (kHasCustomMask || p.window_right || p.batch_size >= kMostSplitRequests || plan.num_groups ||
      !are_alike || !is_alone)
    return {};

  const Job mine = job_in_window(p, plan, request / 32);
  const auto of_job = [&](int value) { return __shfl_sync(kAllLanes, value, request % 32); };
  const Span query = {of_job(mine.query.start), of_job(mine.query.length)};
  const Span keys = {of_job(mine.keys.start), of_job(mine.keys.length)};

  const int splits = 2 + lane_index() % 4;
  const int token_tiles = full.tiles % width / p.head_tiles + lane_index() / 4 - 4;
  const int tokens = token_tiles * cluster_tokens(p), cut = token_tiles * p.head_tiles;
  const int waves = (full.tiles - cut + width - 1) / width;
  const float piece = length * fast_reciprocal(splits) + kStartCost + kFullRecordCost;
  const float spare = (waves * width - full.tiles + cut) * splits;
  const float rounds = fmaxf(ceilf((cut * splits - spare) * fast_reciprocal(width)), 0);
  const float merge = kMergeCost + cut * splits * cluster_size() * kTileRows * kMergeCostOfRow;
  const float time = (waves * length + rounds * piece + merge) * kLeastGain;
  const bool is_good = 0 < tokens && tokens < query.length && query.length <= keys.length &&
                       tokens * splits <= p.num_records &&
                       time < (full.tiles + width - 1) / width * length;
  const int best = lane_of_least(is_good ? time : 1e30f);
  const int chosen = __shfl_sync(kAllLanes, is_good ? tokens : 0, best);
  return {request,
          {query.start, chosen},
          {keys.start, keys.length - query.length + chosen},
          chosen ? __shfl_sync(kAllLanes, splits, best) : 0};
}

// Returns whether the jobs have changed.
__device__ inline bool cut_last_wave(const Params& p, Plan& plan) {
  const Offcut offcut = choose_offcut(p, plan);
  if (offcut.splits == 0) return false;
  sync_planners();
  if (planner_index() == 0) plan.offcut = offcut;
  __syncwarp();
  return true;
}

}  // namespace prefill
