// Cuts the keys and numbers the work, from the real lengths. Everything here runs on a whole warp.
//
// Every CTA arrives at the same numbers by itself, so none ever waits for another. A split leaves
// a record for each of its rows, and a second launch combines those.
#pragma once
#include "common/kv_chunks.cuh"
#include "common/warp.cuh"
#include "portable/job.cuh"

namespace portable {

constexpr uint32_t kUncut = 1 << 30, kUnknown = ~0u;

// How a launch cuts the keys.
struct alignas(16) Cut {
  uint32_t split_tiles;  // the longest that a split may be
  uint32_t most_splits;  // of a request
  uint32_t row_tiles;    // no fewer than the batch has, of all its heads
};

// Scratch starts with the cut, and then come the records. Each is (max, sum) and the row's columns.
// The cut and that pair are each padded to 16 bytes.
__device__ inline Cut& published_cut(const Params& p) { return *reinterpret_cast<Cut*>(p.scratch); }

__device__ inline Job job_of_lane(const Params& p, int first_request) {
  return Job(p, first_request + fresh_thread_index() % 32);
}

__device__ inline float4* record_at(const Params& p, uint32_t index) {
  return reinterpret_cast<float4*>(p.scratch) + 1 + uint64_t{index} * (1 + p.head_dim_v / 4);
}

// a / b rounded up, for estimates.
__device__ inline float roughly_up(float a, float b) {
  return ceilf((a - 0.5f) * fast_reciprocal(b));
}

// Each lane tries the cut that would fill one more wave, and estimates when the launch would end.
// `job` is the lane's among the first 32.
__device__ inline Cut choose_cut(const Params& p, Job job) {
  if (p.num_records == 0) return {kUncut, 1, kUnknown};
  if (p.chunk_tiles) return {p.chunk_tiles, uint32_t(p.most_chunks), kUnknown};
  float items = 0, total = 0, row_weight = 0;
  uint32_t longest = 0;
#pragma unroll 1
  for (int next = 32;; job = job_of_lane(p, next), next += 32) {
    const float its_items = job.row_tiles(p) * p.num_kv_heads;
    items += its_items;
    total += its_items * job.mean_tiles(p);
    row_weight += static_cast<float>(job.rows(p) * p.num_kv_heads) * job.most_tiles(p);
    longest = max(longest, job.most_tiles(p));
    if (next >= p.batch_size) break;
  }
  longest = __reduce_max_sync(kAllLanes, longest);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    items += __shfl_xor_sync(kAllLanes, items, distance);
    total += __shfl_xor_sync(kAllLanes, total, distance);
    row_weight += __shfl_xor_sync(kAllLanes, row_weight, distance);
  }
  const uint32_t row_tiles = __float2uint_rz(items * 1.001f);  // a large sum has been rounded
  if (longest <= p.most_uncut_tiles) return {kUncut, 1, row_tiles};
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
  return {chosen < longest ? chosen : kUncut, divide_up(longest, chosen), row_tiles};
}

// Over the lanes that have a request, since a small batch waits for every step.
__device__ inline uint32_t running_sum(const Params& p, uint32_t value) {
  return inclusive_sum(value, p.batch_size, fresh_thread_index() % 32);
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
  uint32_t most_items;  // spares most searches that would find nothing
  int first_request;
  uint32_t items_before, records_before;

  // Not by braces: in a conditional expression, NVRTC 12.9 leaves the omitted members undefined.
  __device__ void start(const Cut& cut, uint32_t most_items_in_row_tile) {
    split_tiles = cut.split_tiles;
    most_items = min(uint64_t{cut.row_tiles} * most_items_in_row_tile, uint64_t{kUnknown});
    first_request = items_before = records_before = 0;
  }

  // count(job, splits) is the number of a job's items. False if the batch has too few.
  // `job` is the lane's among the present 32, and is kept so.
  template <class Count>
  __device__ bool find(const Params& p, Job& job, uint32_t item, Count count, Place& place) {
#pragma unroll 1
    while (true) {
      uint32_t splits = 1, records = 0, records_end = 0;
      if (split_tiles != kUncut) {
        const uint32_t tiles = job.most_tiles(p), too_many = p.num_records + 1;
        splits = p.chunk_tiles ? KvChunks(p, tiles, split_tiles).count
                               : max(divide_up(tiles, split_tiles), 1u);
        const uint64_t rows = splits > 1 ? job.rows(p) * p.num_kv_heads : 0;
        records = min(rows * splits, uint64_t{too_many});
        records_end = min(records_before + running_sum(p, records), too_many);
        if (records_end == too_many) splits = 1;
      }
      const uint32_t items = count(job, splits), items_end = items_before + running_sum(p, items);
      const uint32_t within = item - (items_end - items);
      if (const uint32_t holders = __ballot_sync(kAllLanes, within < items)) {
        const int lane = __ffs(holders) - 1;
        place.job.request = broadcast(job.request, lane);
        place.job.kv_start = __shfl_sync(kAllLanes, job.kv_start, lane);
        place.item = __shfl_sync(kAllLanes, within, lane);
        place.splits = __shfl_sync(kAllLanes, splits, lane);
        place.first_record = __shfl_sync(kAllLanes, records_end - records, lane);
        const int last_lane = p.batch_size - 1 - first_request;
        if (last_lane < 32) most_items = __shfl_sync(kAllLanes, items_end, last_lane);
        return true;
      }
      if (first_request + 32 >= p.batch_size) return false;
      job = job_of_lane(p, first_request += 32);
      items_before = __shfl_sync(kAllLanes, items_end, 31);
      records_before = __shfl_sync(kAllLanes, records_end, 31);
    }
  }
};

}  // namespace portable
