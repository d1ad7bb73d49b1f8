// Cuts the keys and numbers the work, from the real lengths. Everything here runs on a whole warp.
//
// Every CTA arrives at the same numbers by itself, so none ever waits for another. A split leaves
// a record for each of its rows, and a second launch combines those.
#pragma once
#include "common/kv_chunks.cuh"
#include "common/warp.cuh"
#include "portable/job.cuh"

namespace portable {

constexpr uint32_t kUncut = 1 << 30;

// Scratch starts with the longest that a split may be, in tiles. Then come the records, each of
// them (max, sum), padded to 16 bytes, and the row's columns.
__device__ inline uint32_t& published_split_tiles(const Params& p) {
  return *reinterpret_cast<uint32_t*>(p.scratch);
}

__device__ inline float4* record_at(const Params& p, uint32_t index) {
  return reinterpret_cast<float4*>(p.scratch) + 1 + uint64_t{index} * (1 + p.head_dim_v / 4);
}

// a / b rounded up, for estimates.
__device__ inline float roughly_up(float a, float b) {
  return ceilf((a - 0.5f) * fast_reciprocal(b));
}

// Each lane tries the cut that would fill one more wave, and estimates when the launch would end.
__device__ inline uint32_t choose_split_tiles(const Params& p) {
  if (p.num_records == 0) return kUncut;
  if (p.chunk_tiles) return p.chunk_tiles;
  float items = 0, total = 0, row_weight = 0;
  uint32_t longest = 0;
#pragma unroll 1
  for (int first = 0; first < p.batch_size; first += 32) {
    const Job job(p, first + lane_index());
    const float its_items = job.row_tiles(p) * p.num_kv_heads;
    items += its_items;
    total += its_items * job.mean_tiles(p);
    row_weight += static_cast<float>(job.rows(p) * p.num_kv_heads) * job.most_tiles(p);
    longest = max(longest, job.most_tiles(p));
  }
  longest = __reduce_max_sync(kAllLanes, longest);
  if (longest <= p.most_uncut_tiles) return kUncut;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    items += __shfl_xor_sync(kAllLanes, items, distance);
    total += __shfl_xor_sync(kAllLanes, total, distance);
    row_weight += __shfl_xor_sync(kAllLanes, row_weight, distance);
  }
  const float slots = p.resident_ctas, long_items = total * fast_reciprocal(longest);
  const float filling = lane_index() * slots * fast_reciprocal(long_items) + 0.01f;
  const float affordable = p.num_records * (longest * fast_reciprocal(row_weight));
  const float wanted = floorf(fmaxf(fminf(fminf(filling, affordable), p.most_chunks), 1));
  const float tiles = fmaxf(roughly_up(longest, wanted), p.least_split_tiles);
  const float splits = roughly_up(longest, tiles);
  const float overhead = p.start_cost + (splits > 1 ? p.record_cost : 0);
  float time = roughly_up(items * splits, slots) * (tiles + overhead);
  if (long_items < 0.9f * items) {  // lengths that vary form no waves
    const float busy = total + fmaxf(items, long_items * splits + items / 2) * overhead;
    time = fmaxf(tiles + overhead, busy * fast_reciprocal(slots) + tiles / 2);
  }
  // The low bits break ties in favour of fewer cuts.
  const uint32_t best = __reduce_min_sync(kAllLanes, __float_as_uint(time) & ~31u | lane_index());
  const uint32_t chosen = __shfl_sync(kAllLanes, tiles, best % 32);
  return chosen < longest ? chosen : kUncut;
}

// One numbered item of a job.
struct Place {
  Job job;
  uint32_t item, splits;
  uint32_t first_record;  // the job's, which go by token, head and split
};

// Goes through the batch 32 requests at a time, and only forwards.
struct Cursor {
  uint32_t split_tiles;
  int first_request;
  uint32_t items_before, records_before;

  // Not by braces: in a conditional expression, NVRTC 12.9 leaves the omitted members undefined.
  __device__ void start(uint32_t longest_split) {
    split_tiles = longest_split;
    first_request = items_before = records_before = 0;
  }

  // count(job, splits) is the number of a job's items. False if the batch has too few.
  template <class Count>
  __device__ bool find(const Params& p, uint32_t item, Count count, Place& place) {
#pragma unroll 1
    for (; first_request < p.batch_size; first_request += 32) {
      const Job job(p, first_request + lane_index());
      uint32_t splits = 1, records = 0, records_end = 0;
      if (split_tiles != kUncut) {
        const uint32_t tiles = job.most_tiles(p), too_many = p.num_records + 1;
        splits = p.chunk_tiles ? KvChunks(p, tiles, split_tiles).count
                               : max(divide_up(tiles, split_tiles), 1u);
        const uint64_t rows = splits > 1 ? job.rows(p) * p.num_kv_heads : 0;
        records = min(rows * splits, uint64_t{too_many});
        records_end = min(records_before + inclusive_sum(records), too_many);
        if (records_end == too_many) splits = 1;
      }
      const uint32_t items = count(job, splits), items_end = items_before + inclusive_sum(items);
      const uint32_t within = item - (items_end - items);
      if (const uint32_t holders = __ballot_sync(kAllLanes, within < items)) {
        const int lane = __ffs(holders) - 1;
        place.job.request = broadcast(job.request, lane);
        place.job.kv_start = __shfl_sync(kAllLanes, job.kv_start, lane);
        place.item = __shfl_sync(kAllLanes, within, lane);
        place.splits = __shfl_sync(kAllLanes, splits, lane);
        place.first_record = __shfl_sync(kAllLanes, records_end - records, lane);
        return true;
      }
      items_before = __shfl_sync(kAllLanes, items_end, 31);
      records_before = __shfl_sync(kAllLanes, records_end, 31);
    }
    return false;
  }
};

}  // namespace portable
