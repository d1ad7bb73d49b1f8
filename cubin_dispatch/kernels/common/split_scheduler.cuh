// Split-KV, balanced on the device from the real lengths.
//
// The requests are laid end to end. Each costs one opening unit, then a unit for each of its KV
// tiles, and the gridDim.x CTAs of a grid row take equal runs of units. The CTA that holds a
// request's opening unit owns its output; CTAs that hold later tiles are its helpers. A CTA
// therefore helps at most once, with its first piece of work, and is helped at most once, with
// its last. For batch invariance each cut moves to the nearest end of a chunk, past the first.
#pragma once
#include "common/kv_chunks.cuh"
#include "common/request.cuh"
#include "common/warp.cuh"

struct TileRange {
  int begin, end;
};

struct SplitWork {
  Request request;
  TileRange tiles;
  int is_helper;
  int num_helpers;  // the CTAs of the next ranks
  // Without batch invariance the work is one chunk. With it, a helper may be left with none.
  int chunk_tiles, num_chunks;
  int first_record;   // the first chunk's; those of the request's later chunks follow it
  int later_records;  // that helpers write
};

__device__ inline int grid_row() { return blockIdx.z * gridDim.y + blockIdx.y; }

// An owner waits for its helpers. They get the lower block indices, so that the wait ends even
// when the grid is not resident all at once. That assumes that the GPU starts blocks in order, as
// Hopper does and CUDA does not promise; where it fails, the wait traps.
__device__ inline int split_rank() { return gridDim.x - 1 - blockIdx.x; }

// Runs on one whole warp. Tiling::tiles_of(p, request) names the KV tiles that a request needs.
template <class Params, class Tiling>
class SplitScheduler {
 public:
  __device__ explicit SplitScheduler(const Params& params) : p(params) {}

  // Reads the lengths. Returns true only if they lead to the same work as when they were last
  // dealt, which it can tell until the second call of next().
  __device__ bool count() {
    const int index = next_window - 32 + lane_index();
    const Request again = read_clamped(index);
    const int its = units_of(again, index);
    const Tally now = p.batch_size <= 32 ? Tally{its, its} : count_lane();
    // In a larger batch, next() may have moved on to another window.
    const bool is_same = p.batch_size <= 32 * 32 && again == request && now.units == tally.units &&
                         now.longest == tally.longest;
    request = again;
    units = its;
    tally = now;
    return __all_sync(kAllLanes, is_same);
  }

  // Follows count(), and starts this CTA's work from its beginning.
  __device__ void deal() {
    const int lane_end = inclusive_sum(tally.units);
    choose_share(__reduce_add_sync(kAllLanes, tally.units),
                 __reduce_max_sync(kAllLanes, tally.longest));
    if (p.batch_size <= 32) return mark_pending(lane_end);
    const int first_lane = min(__popc(__ballot_sync(kAllLanes, lane_end <= begin)), 31);
    read_window(first_lane * requests_per_lane());
    mark_pending(__shfl_sync(kAllLanes, lane_end - tally.units, first_lane) + inclusive_sum(units));
  }

  __device__ bool next(SplitWork& work) {
    while (!pending) {
      if (units_before_next_window >= end || next_window >= p.batch_size) return false;
      read_window(next_window);
      mark_pending(units_before_next_window + inclusive_sum(units));
    }
    const int lane = __ffs(pending) - 1;
    pending &= pending - 1;
    work.request = broadcast(request, lane);
    const TileRange all = Tiling::tiles_of(p, work.request);
    const int last = __shfl_sync(kAllLanes, request_end, lane) - 1;
    const int opening = last - (all.end - all.begin);
    work.tiles = {all.begin + max(begin - opening - 1, 0), all.end - max(last + 1 - end, 0)};
    work.is_helper = opening < begin;
    work.num_helpers = work.is_helper || last < end ? 0 : rank_holding(last) - split_rank();
    work.chunk_tiles = work.tiles.end - work.tiles.begin;
    work.num_chunks = 1;
    work.first_record = split_rank();
    work.later_records = work.num_helpers;
    if (p.chunk_tiles) cut_at_chunks(work, all, opening);
    return true;
  }

 private:
  struct Tally {
    int units, longest;
  };

  const Params& p;
  Tally tally = {};          // of this lane's 32nd of the batch
  int share, longer_shares;  // the first `longer_shares` ranks take one unit more than `share`
  int begin, end;            // this CTA's units
  // A window is 32 consecutive requests, one a lane.
  Request request = {};
  int units, request_end;
  uint32_t pending;  // lanes whose request this CTA has yet to visit
  int next_window = 32, units_before_next_window;

  __device__ Request read_clamped(int index) const {
    return read_request(p, min(index, p.batch_size - 1));
  }

  // A request's records are its owner's, from the second on.
  __device__ void cut_at_chunks(SplitWork& work, TileRange all, int opening) const {
    const int tiles = all.end - all.begin;
    const int rows = work.request.q_len * p.group_size;  // more of them take longer to merge
    const KvChunks chunks(p, tiles, p.chunk_tiles << ((rows > 8) + (rows > 16)));
    const auto chunks_before = [&](int tile) {
      return max(chunks.before(tile - all.begin, tiles), 1);
    };
    const int first = work.is_helper ? chunks_before(work.tiles.begin) : 0;
    const int past = chunks_before(work.tiles.end), size = chunks.size;
    work.tiles = {all.begin + min(first * size, tiles), all.begin + min(past * size, tiles)};
    work.chunk_tiles = size;
    work.num_chunks = past - first;
    work.first_record = rank_holding(opening) * p.records_per_rank + 1 + first;
    work.later_records = work.is_helper ? 0 : chunks.count - past;
  }

  __device__ int units_of(const Request& candidate, int index) const {
    const TileRange tiles = Tiling::tiles_of(p, candidate);
    return index < p.batch_size ? 1 + tiles.end - tiles.begin : 0;
  }

  __device__ int requests_per_lane() const { return (p.batch_size + 31) / 32; }

  __device__ Tally count_lane() const {
    constexpr int kBatch = 4;  // loads in flight
    const int count = requests_per_lane(), first = lane_index() * count;
    Tally sum = {0, 0};
#pragma unroll 1
    for (int done = 0; done < count; done += kBatch) {
      RawRequest raw[kBatch];
      int all_lens = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        raw[i] = {p, min(first + done + i, p.batch_size - 1)};
        all_lens |= raw[i].kv_len;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Adds zero. Unless each use needs all the loads, ptxas waits for one before the next.
        raw[i].kv_len += all_lens & (p.batch_size >> 31);
        const int index = done + i < count ? first + done + i : p.batch_size;
        const int cost = units_of(raw[i].checked(p, index, p.kv_capacity), index);
        sum = {sum.units + cost, max(sum.longest, cost)};
      }
    }
    return sum;
  }

  __device__ void read_window(int first) {
    request = read_clamped(first + lane_index());
    units = units_of(request, first + lane_index());
    next_window = first + 32;
  }

  __device__ void mark_pending(int units_through_lane) {
    request_end = units_through_lane;
    pending = __ballot_sync(kAllLanes, max(request_end - units, begin) < min(request_end, end));
    units_before_next_window = __shfl_sync(kAllLanes, request_end, 31);
  }

  // A request of n units, cut into shares of s, takes s + merge_cost * n / s: least at the root.
  __device__ void choose_share(uint32_t total, int longest) {
    const uint32_t least_share = max(1, static_cast<int>(fast_sqrt(longest * p.merge_cost)));
    const uint32_t ranks = min(gridDim.x, max(total / least_share, 1u));
    share = total / ranks;
    longer_shares = total - share * ranks;
    const int rank = split_rank();
    begin = rank < ranks ? first_unit_of(rank) : 0;
    end = rank < ranks ? first_unit_of(rank + 1) : 0;
  }

  __device__ int first_unit_of(int rank) const { return rank * share + min(rank, longer_shares); }

  __device__ int rank_holding(uint32_t unit) const {
    const bool in_longer = unit < first_unit_of(longer_shares);
    return (in_longer ? unit : unit - longer_shares) / (share + in_longer);
  }
};
