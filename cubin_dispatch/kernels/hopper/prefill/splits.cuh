// Decides into how many pieces to cut the keys of one kind of work.
//
// Each lane tries one density, that is, so many pieces for each key tile, and estimates when the
// work would end. Times are in key tiles. All tiles of a job are cut alike, so that the CTAs which
// read the same keys do so at the same time, and find them in L2.
#pragma once
#include "hopper/prefill/job.cuh"

namespace prefill {

constexpr int kStartCost = 1;    // of any work tile
constexpr int kFewestTiles = 6;  // that are worth cutting
constexpr int kWavesThatEvenOut = 6;
constexpr float kThinRecordCost = 0.25f, kFullRecordCost = 1.5f;
constexpr float kMergeCost = 7, kMergeCostOfPiece = 0.2f, kMergeCostOfRow = kValueDim * 1e-6f;
constexpr float kLeastGain = 1.04f;

// Of positive times. The first, where they are all but equal.
__device__ inline int lane_of_least(float time) {
  return __reduce_min_sync(kAllLanes, __float_as_uint(time) & ~31 | lane_index()) % 32;
}

// What some jobs come to at a lane's density.
struct alignas(16) Outcome {
  float more_tiles;    // than without cuts
  float pieces;        // work tiles that write records because of the cuts
  float squares;       // each key tile counts with the length of its piece
  float more_records;  // that the requests need

  __device__ void add(const Outcome& other) {
    more_tiles += other.more_tiles;
    pieces += other.pieces;
    squares += other.squares;
    more_records += other.more_records;
  }
};

class SplitChoice {
 public:
  // `clusters` take this kind of work, and any more than `saturating` only slow each other. Work
  // that `is_crowded` by the other kind does not keep in step.
  __device__ SplitChoice(const Load& whole, int kind_of_work, int clusters, int saturating,
                         bool is_crowded)
      : load(whole),
        kind(kind_of_work),
        width(clusters),
        rate(min(clusters, saturating)),
        has_waves(!is_crowded) {}

  __device__ bool is_open() const {
    return load.longest >= kFewestTiles && kWavesThatEvenOut * width * load.longest > load.cost;
  }

  // Adds the window of jobs that the lanes hold.
  __device__ void add(const Params& p, const Job& job, Outcome& sum) const {
    const int count = job.kind(p) == kind ? job.work_tiles(p) : 0;
    const float tiles = count, most = job.may_split() ? job.most_tiles(p) : 0;
    const float mean = job.mean_tiles(p), squares = tiles * mean * mean;
    const float tokens = job.is_group || count == 0 ? 0 : job.query.length;
    const uint32_t members = __ballot_sync(kAllLanes, job.shared_keys > 0);
    const float mine = density();
    constexpr int kTogether = 4;  // jobs, so that their latencies overlap
#pragma unroll 1
    for (uint32_t left = __ballot_sync(kAllLanes, count > 0); left;) {
      const int first = (__ffs(left) - 1) & -kTogether;
      left &= ~(((1u << kTogether) - 1) << first);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const auto of_job = [&](float value) { return __shfl_sync(kAllLanes, value, first + i); };
        const float splits = splits_at(mine, of_job(most)), cuts = splits > 1 ? splits : 0;
        const float records = members >> first + i & 1 ? splits - 1 : cuts, its = of_job(tiles);
        sum.add({its * (splits - 1), its * cuts, of_job(squares) * fast_reciprocal(splits),
                 records * of_job(tokens)});
      }
    }
  }

  // The best density whose records fit `room`, from which it takes them.
  __device__ float best(const Plan& plan, const Outcome& all, int& room) const {
    const int group_splits = splits_at(density(), load.longest_group);
    const float records = all.more_records + plan.shared_tokens * (group_splits - 1);
    const float time = records <= room ? estimate(all, plan.num_groups > 0) : 1e30f;
    const int lane = lane_of_least(time);
    room -= __shfl_sync(kAllLanes, records, lane);
    return __shfl_sync(kAllLanes, density(), lane);
  }

 private:
  const Load load;
  const int kind;
  const float width, rate;
  const bool has_waves;

  // Of the longest job. A few work tiles get candidates that are further apart.
  __device__ float splits() const {
    const float spread = floorf(width * (lane_index() + 1) * fast_reciprocal(32.0f * load.tiles));
    return fminf(fmaxf(spread, lane_index() + 1), load.longest / 2);
  }

  __device__ float density() const {
    return lane_index() ? __fmul_rn(splits(), fast_reciprocal(load.longest)) : 0;
  }

  __device__ float estimate(const Outcome& all, bool merges_anyway) const {
    const float record_cost = lane_index() == 0 ? 0
                              : kind == kThin   ? kThinRecordCost
                                                : kFullRecordCost;
    const float longest_splits = lane_index() ? splits() : 1;
    const float overhead = kStartCost + record_cost;
    const float total = load.cost + kStartCost * all.more_tiles + record_cost * all.pieces;
    const float key_tiles = fmaxf(load.cost - kStartCost * load.tiles, 1);
    const float piece = all.squares * fast_reciprocal(key_tiles) + overhead;
    const float pieces = total * fast_reciprocal(piece) - 0.25f;
    const float in_last_wave = pieces - floorf(pieces * fast_reciprocal(width)) * width;
    const float busy = total * fast_reciprocal(rate);
    const float idle =
        piece * (has_waves ? fmaxf(1 - in_last_wave * fast_reciprocal(rate), 0) : 0.4f);
    const float longest = load.longest * fast_reciprocal(longest_splits) + overhead;
    const float time = busy + fmaxf(idle, longest - total * fast_reciprocal(width));
    if (lane_index() == 0) return time;
    return time * kLeastGain + (merges_anyway ? 0 : kMergeCost) +
           kMergeCostOfPiece * longest_splits;
  }
};

}  // namespace prefill
