// How a helper CTA hands its partial rows to the owner, through scratch memory.
#pragma once
#include "common/ready_flag.cuh"
#include "common/softmax.cuh"
#include "common/split_scheduler.cuh"

// One grid row's share of scratch: a flag for each rank, then row 0 of each record, and so on. A
// flag is padded to 16 bytes. A row is (max, sum), padded likewise, and kWidth columns. The host
// provides record_bytes for each rank's flag and records.
template <int kWidth>
class PartialRecords {
 public:
  template <class Params>
  __device__ explicit PartialRecords(const Params& p)
      : flags(reinterpret_cast<float4*>(p.scratch + static_cast<uint64_t>(grid_row() * gridDim.x) *
                                                        p.record_bytes)),
        num_records(gridDim.x * p.records_per_rank) {}

  __device__ void write(int record, int row, int column, const Partial& partial) const {
    float4* mine = row_of(record, row);
    if (column == 0) *reinterpret_cast<float2*>(mine) = {partial.max, partial.sum};
    mine[1 + column / 4] = partial.out;
  }

  // The thread that may publish calls this first. Replays of a graph share their flags' value, so
  // a flag that its reader did not clear would otherwise be taken too early in every replay.
  __device__ void retract() const { *flag_of(split_rank()) = 0; }

  // One thread calls this, after a barrier with every thread that wrote.
  __device__ void publish() const { store_release(flag_of(split_rank()), ready_value()); }

  // Each warp that merges calls this first.
  __device__ void await(int num_helpers) const {
    for (int helper = lane_index(); helper < num_helpers; helper += 32) {
      await_flag(flag_of(split_rank() + 1 + helper));
    }
    __syncwarp();
  }

  // One whole warp calls this, after a barrier with all that awaited, itself among them.
  __device__ void clear_flags(int num_helpers) const {
    for (int helper = lane_index(); helper < num_helpers; helper += 32) {
      *flag_of(split_rank() + 1 + helper) = 0;
    }
  }

  __device__ Partial read(int record, int row, int column) const {
    return load(row_of(record, row), column);
  }

  // Reads columns that lie kStride apart, and returns the row's maximum and sum.
  template <int kStride, int kCount>
  __device__ float2 read_quads(float4 (&outs)[kCount], int record, int row, int column) const {
    const float4* theirs = row_of(record, row);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      outs[i] = load_coherent(theirs + 1 + column / 4 + i * kStride / 4);
    return load_coherent(reinterpret_cast<const float2*>(theirs));
  }

  // In order, so that results repeat bit for bit, and kBatch at a time, so that loads overlap.
  template <int kBatch>
  __device__ void append_to(Partial& total, int first, int count, int row, int column) const {
    if (count > 0) total = appended<kBatch>(total, row_of(first, row), count, column);
  }

  // Several times faster, but its bits depend on where the batches start. Runs on a whole warp, in
  // which each run of kLanes shares a row, and so works out each record's weight only once.
  // Lanes past the row's last column take part too.
  template <int kBatch, int kLanes>
  __device__ void merge_into(Partial& total, int first, int count, int row, int column,
                             bool has_row) const {
    static_assert(kBatch <= kLanes);
    if (count == 0) return;
    const int mine = lane_index() % kLanes;
    if (mine > 0) total.sum = 0;  // until the end, each lane has a part of it
    const float4* theirs = row_of(first, row);
#pragma unroll 1
    for (int left = count; left > 0; left -= kBatch, theirs += kBatch * kRowVectors) {
      const int present = has_row ? min(left, kBatch) : 0;
      float2 statistics = {kLowestLogit, 0};
      if (mine < present) {
        statistics = load_coherent(reinterpret_cast<const float2*>(theirs + mine * kRowVectors));
      }
      float4 outs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        outs[i] = i < present ? load_coherent(theirs + i * kRowVectors + 1 + column / 4) : float4{};
      }
      float top = fmaxf(total.max, statistics.x);
#pragma unroll
      for (int lanes = 1; lanes < kLanes; lanes *= 2)
        top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, lanes));
      total.raise_max(top);
      const float weight = fast_exp2(statistics.x - top);
      total.sum = fmaf(statistics.y, weight, total.sum);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float its = __shfl_sync(kAllLanes, weight, i, kLanes);
        total.out = {fmaf(outs[i].x, its, total.out.x), fmaf(outs[i].y, its, total.out.y),
                     fmaf(outs[i].z, its, total.out.z), fmaf(outs[i].w, its, total.out.w)};
      }
    }
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2)
      total.sum += __shfl_xor_sync(kAllLanes, total.sum, lanes);
  }

 private:
  static constexpr int kRowVectors = 1 + kWidth / 4;
  float4* flags;
  int num_records;

  __device__ static Partial load(const float4* row, int column) {
    const float2 statistics = load_coherent(reinterpret_cast<const float2*>(row));
    return {statistics.x, statistics.y, load_coherent(row + 1 + column / 4)};
  }

  // Out of line, which keeps what every launch runs within the code that a launch prefetches.
  template <int kBatch>
  __device__ __noinline__ static Partial appended(Partial total, const float4* theirs, int count,
                                                  int column) {
#pragma unroll 1
    for (int left = count; left > 0; left -= kBatch, theirs += kBatch * kRowVectors) {
      Partial batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i].out = {-0.0f, -0.0f, -0.0f, -0.0f};  // appending these changes no bit
        if (i < left) batch[i] = load(theirs + i * kRowVectors, column);
      }
#pragma unroll
      for (const Partial& next : batch) total.append(next);
    }
    return total;
  }

  __device__ uint64_t* flag_of(int rank) const { return reinterpret_cast<uint64_t*>(flags + rank); }

  __device__ float4* row_of(int record, int row) const {
    return flags + gridDim.x + (row * num_records + record) * kRowVectors;
  }
};
