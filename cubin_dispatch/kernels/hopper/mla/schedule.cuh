// Divides the batch's KV tiles among the ranks, on the device, from the real lengths.
//
// The requests are laid end to end, and each rank takes `share` units of that line. A segment costs
// a query load and a wide output, and a split costs a merge, so requests of about one length are
// spaced evenly instead, such that they are cut at few places or none.
#pragma once
#include "common/kv_chunks.cuh"
#include "common/mask.cuh"
#include "common/page_table.cuh"
#include "hopper/mla/config.cuh"

namespace mla {

constexpr int kOpeningUnits = 2;  // the cost of a segment beyond its tiles

// The request that holds a query token, or the last one before it.
__device__ inline int request_holding(const Params& p, int token) {
  if (!p.q_offsets) return token / p.max_q_len;
  int low = 0;
#pragma unroll 1
  for (int step = 1 << (31 - __clz(p.batch_size)); step > 0; step /= 2) {
    const int probe = min(low + step, p.batch_size - 1);
    if (load_coherent(p.q_offsets + probe) <= token) low = probe;
  }
  return low;
}

__device__ inline int num_requests(const Params& p) {
  return is_sparse(p) ? p.num_q_tokens : p.batch_size;
}

__device__ inline int capacity_of(const Params& p, int request) {
  if (!has_flat_table(p)) return p.kv_capacity;
  return min(int64_t{Entries(p, request).count} * p.tokens_per_page, int64_t{p.kv_capacity});
}

// A schedule reads each length several times, and so does every CTA, so they go through L1. A guess
// from before the previous grid has finished must leave nothing there.
__device__ inline Request load_request(const Params& p, int index, int capacity, bool is_guess) {
  RawRequest raw = {};
  raw.kv_len = load_coherent_if(is_guess, p.kv_lens + index);
  if (p.q_offsets) {
    raw.q_start = load_coherent_if(is_guess, p.q_offsets + index);
    raw.q_end = load_coherent_if(is_guess, p.q_offsets + index + 1);
  }
  return raw.checked(p, index, capacity);
}

__device__ inline Request read_mla_request(const Params& p, int index, bool is_guess = false) {
  if (!is_sparse(p)) return load_request(p, index, capacity_of(p, index), is_guess);
  // The length may be that of the whole context, far beyond the list.
  const Request whole = load_request(p, request_holding(p, index), 0x7fffffff, is_guess);
  const int token = index - whole.q_start;
  const int seen = end_seen_from(p, whole.position_of(token), whole.kv_len);
  const int count = min(max(seen, 0), p.kv_capacity);
  return {index, index, token >= 0 && token < whole.q_len, count, whole.corrupt};
}

// A request without keys takes one tile, wholly masked. CTAs that share loads must agree on this.
__device__ inline int count_tiles(const Params& p, const Request& request) {
  const int first_row = (blockIdx.x & -cluster_size()) * kTileRows;
  if (request.q_len * p.group_size <= first_row) return 0;
  return max((request.kv_len + kTileKeys - 1) / kTileKeys, 1);
}

// Runs on a whole warp. Its loops vote: one that might diverge would cost the caller its uniform
// registers.
class Schedule : public Progress {
 public:
  __device__ Schedule(const Params& params, Progress saved) : Progress(saved), p(params) {}

  __device__ explicit Schedule(const Params& params, bool guesses = false)
      : Progress(), p(params), is_guess(guesses) {
    int span = divide_up(num_requests(p), 32), longest = 1;
    int units = count_units(span, longest);
    choose_share(__reduce_add_sync(kAllLanes, units), __reduce_max_sync(kAllLanes, longest));
    if (pitch) {
      index = divide(begin(), pitch);
      start = index * pitch;
      return;
    }
    // A search that narrows 32-fold a step.
    while (true) {
      const int end_of_span = start + inclusive_sum(units);
      const int lane = min(__popc(__ballot_sync(kAllLanes, end_of_span <= begin())), 31);
      index += lane * span;
      start = __shfl_sync(kAllLanes, end_of_span - units, lane);
      if (span == 1) return;
      span = divide_up(span, 32);
      units = count_units(span, longest);
    }
  }

  __device__ bool next(Segment& segment) {
    while (__all_sync(kAllLanes, index < num_requests(p) && start < begin() + share)) {
      const Request request = read_mla_request(p, index, is_guess);
      const int tiles = count_tiles(p, request);
      const int first = start + (pitch ? 0 : kOpeningUnits);
      if (kFixedChunks && next_chunk(request, tiles, begin() - first, segment)) return true;
      ++index;
      start += pitch ? pitch : units_of(tiles);
      const int first_tile = max(begin() - first, 0);
      const int end_tile = min(begin() + share - first, tiles);
      if (!kFixedChunks && __all_sync(kAllLanes, first_tile < end_tile)) {
        segment = {request, first_tile, end_tile, divide(first, share),
                   divide(first + tiles - 1, share)};
        return true;
      }
    }
    return false;
  }

 private:
  const Params& p;
  const bool is_guess = false;

  __device__ static int divide(uint32_t a, uint32_t b) { return a / b; }
  __device__ static int divide_up(int a, int b) { return divide(a + b - 1, b); }
  __device__ static int units_of(int tiles) { return tiles ? kOpeningUnits + tiles : 0; }
  __device__ int begin() const { return blockIdx.y * share; }

  // This rank's share starts `cut` tiles into the request, and takes whole chunks.
  __device__ bool next_chunk(const Request& request, int tiles, int cut, Segment& segment) {
    const KvChunks chunks(p, tiles, p.chunk_tiles);
    const int chunk = max(chunks.before(cut, tiles), chunks_done), size = chunks.size;
    const bool exists = tiles > 0 && chunk < chunks.before(cut + share, tiles);
    chunks_done = exists ? chunk + 1 : 0;
    if (!__all_sync(kAllLanes, exists)) return false;
    segment = {request, chunk * size, min((chunk + 1) * size, tiles), chunk,
               static_cast<int>(chunks.count)};
    return true;
  }

  // Of this lane's `span` requests; lane 0's begin at `index`.
  __device__ int count_units(int span, int& longest) const {
    int units = 0;
#pragma unroll(kGathers ? 1 : 2)
    for (int i = 0; i < span; ++i) {
      const int mine = index + lane_index() * span + i;
      int tiles = count_tiles(p, read_mla_request(p, min(mine, num_requests(p) - 1), is_guess));
      if (mine >= num_requests(p)) tiles = 0;
      units += units_of(tiles);
      longest = max(longest, tiles);
    }
    return units;
  }

  __device__ void choose_share(int total, int longest) {
    const int ranks = gridDim.y, split_cost = kOpeningUnits + static_cast<int>(p.merge_cost);
    const int per_rank = divide_up(num_requests(p), ranks);
    const int parts = max(divide(ranks, num_requests(p)), 1);
    const int part = divide_up(longest, parts), packed = max(divide_up(total, ranks), 1);
    const bool cuts_evenly = parts > 1 && part <= packed;
    if (per_rank * units_of(longest) <= (cuts_evenly ? part : packed) + split_cost) {
      pitch = longest;
      share = per_rank * pitch;
    } else {
      share = cuts_evenly ? part : packed;
      pitch = cuts_evenly ? part * parts : 0;
    }
  }
};

}  // namespace mla
