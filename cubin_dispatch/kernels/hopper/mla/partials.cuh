// How the segments of a split request reach the mergers, through scratch memory.
//
// A rank has a segment in at most two split requests: one that began at an earlier rank, and one
// that it begins. A rank, or its merger, merges the first kind. As in ready_flag.cuh there is no
// counter to trust, so each writer leaves each of its readers a flag, which the reader clears.
#pragma once
#include "common/ready_flag.cuh"
#include "common/softmax.cuh"
#include "hopper/mla/config.cuh"

namespace mla {

// A partial row is normalised over its segment's keys, and stored in fp16 for its three bits more
// than bf16. Float32 would double the traffic. Each half of the row has a unit to give it range.
struct alignas(8) RowSummary {
  float lse;
  uint16_t units[2];  // powers of two, in bf16

  __device__ static RowSummary of_no_keys() { return {minus_infinity(), {}}; }

  __device__ static RowSummary load(const RowSummary* from) {
    const uint2 words = load_coherent(reinterpret_cast<const uint2*>(from));
    return reinterpret_cast<const RowSummary&>(words);
  }

  __device__ void set_unit(int half, float unit) { units[half] = __float_as_uint(unit) >> 16; }
  __device__ float unit(int half) const { return __uint_as_float(uint32_t{units[half]} << 16); }
};

constexpr int kFewSegments = 4;  // whose parts of a row fit in the registers of 16 lanes

// Scratch has records of record_bytes, two for each rank but the first and the last, and then each
// CTA's flags. A record is some rows, and then their summaries.
class SegmentRecords {
 public:
  __device__ SegmentRecords(const Params& params, const Segment& split)
      : p(params), segment(split) {}

  __device__ int num_segments() const { return segment.last_rank - segment.first_rank + 1; }

  // The mergers are those of the ranks after the first. They divide the rows, and if there are
  // enough of them, the columns into 2^column_parts_log2() parts.
  __device__ int column_parts_log2() const {
    const int rows = live_rows(p, segment.request), available = num_segments() - 1;
    return (2 * rows <= available) + (4 * rows <= available) + (8 * rows <= available);
  }

  // Then the last rank merges the request itself, and the second layer has no part in it.
  __device__ bool are_few() const { return num_segments() <= kFewSegments; }

  __device__ int num_mergers() const {
    return min(num_segments() - 1, live_rows(p, segment.request)) << column_parts_log2();
  }

  __device__ uint16_t* row_of(int rank, int row) const {
    const uint32_t record =
        blockIdx.x * records_per_row_tile() + 2 * rank - (rank != segment.first_rank);
    return reinterpret_cast<uint16_t*>(p.scratch + record * p.record_bytes) + row * kLatentDim;
  }

  __device__ RowSummary* summary_of(int rank, int row) const {
    const int record_rows = p.record_bytes / (2 * kLatentDim + sizeof(RowSummary));
    return reinterpret_cast<RowSummary*>(row_of(rank, record_rows)) + row;
  }

  // Every accumulator thread calls this first. Replays of a graph share their flags' value, so a
  // flag that its reader did not clear would otherwise be taken too early in every replay.
  __device__ static void retract(const Params& p) {
    static_assert(kMaxRanks <= 2 * kGroupThreads);
    if (threadIdx.x > 0 && threadIdx.x < gridDim.y) *flag(p, blockIdx.y, threadIdx.x) = 0;
  }

  // Every accumulator thread calls this, after a barrier with every thread that wrote.
  __device__ void publish() const {
    if (threadIdx.x >= num_mergers()) return;
    if (!are_few()) {
      store_release(flag(p, blockIdx.y, segment.first_rank + 1 + threadIdx.x), ready_value());
    } else if (threadIdx.x == 0 && blockIdx.y != segment.last_rank) {
      store_release(flag(p, blockIdx.y, segment.last_rank), ready_value());
    }
  }

  // One thread calls this for each segment, before a barrier with every thread that reads.
  __device__ void claim(int rank) const {
    await_flag(flag(p, rank, blockIdx.y));
    *flag(p, rank, blockIdx.y) = 0;
  }

 private:
  const Params& p;
  const Segment& segment;

  __device__ static uint32_t records_per_row_tile() { return 2 * gridDim.y - 2; }

  // Rank 0 has no merger, and so no flags to read.
  __device__ static uint64_t* flag(const Params& p, int writer, int reader) {
    const uint32_t num_records = gridDim.x * records_per_row_tile();
    auto* flags = reinterpret_cast<uint64_t*>(p.scratch + num_records * p.record_bytes);
    return flags + (blockIdx.x * gridDim.y + writer) * (gridDim.y - 1) + reader - 1;
  }
};

// With fixed chunks, scratch instead has most_chunks partial rows for each query row of the call,
// and then as many summaries. A second launch merges them, so it needs no flags.
class ChunkRecords {
 public:
  __device__ ChunkRecords(const Params& params, const Request& request, int row)
      : p(params),
        first((int64_t{request.q_start} * p.group_size + blockIdx.x * kTileRows + row) *
              p.most_chunks) {}

  __device__ uint16_t* row_of(int chunk) const { return record(first + chunk); }

  __device__ RowSummary* summary_of(int chunk) const {
    const int64_t num_records = int64_t{p.num_q_tokens} * p.group_size * p.most_chunks;
    return reinterpret_cast<RowSummary*>(record(num_records)) + first + chunk;
  }

 private:
  const Params& p;
  const int64_t first;

  __device__ uint16_t* record(int64_t index) const {
    return reinterpret_cast<uint16_t*>(p.scratch) + index * kLatentDim;
  }
};

}  // namespace mla
