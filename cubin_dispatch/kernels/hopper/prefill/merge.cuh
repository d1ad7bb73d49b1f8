// Merges the records of every token that has some, once all pieces are done. The math warps of all
// CTAs share this, four heads of a token at a time, with eight lanes on each head.
#pragma once
#include "common/output.cuh"
#include "hopper/prefill/job.cuh"

namespace prefill {

// Where one token's records are: first its group's, and then its own.
struct TokenRecords {
  struct Run {
    int first, stride, count;
  };
  int token;  // in the query
  Run shared, own;

  // `number` counts the tokens that have records. Runs on one whole warp.
  __device__ TokenRecords(const Params& p, const Plan& plan, int number) {
    const int in_window = plan.tally.window_tokens[lane_index()];
    const int through_window = inclusive_sum(in_window);
    const int window = __popc(__ballot_sync(kAllLanes, through_window <= number));
    number -= __shfl_sync(kAllLanes, through_window - in_window, window);

    const Job job(p, plan, window * 32 + lane_index());
    const int splits = job.splits(p, plan), records = job.own_records(splits);
    const int tokens = records > 0 ? job.query.length : 0, through_job = inclusive_sum(tokens);
    const int lane = __popc(__ballot_sync(kAllLanes, through_job <= number));
    if (lane == 32) trap();  // the lengths have changed
    const auto of_job = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    number -= of_job(through_job - tokens);
    token = of_job(job.query.start) + number;
    own = {of_job(first_record(plan, window, records)) + number, of_job(tokens), of_job(splits)};
    shared = {0, plan.shared_tokens, 0};
    if (kSharesPrefixes && of_job(job.shared_keys) > 0) {
      const Member member = scratch_of(p).members[window * 32 + lane];
      shared.first = member.list_position + number;
      shared.count = Job(p, plan, p.batch_size + member.group).splits(p, plan);
    }
  }

  __device__ int count() const { return shared.count + own.count; }

  __device__ int operator[](int part) const {
    return part < shared.count ? shared.first + part * shared.stride
                               : own.first + (part - shared.count) * own.stride;
  }
};

__device__ inline void merge_head(const Params& p, const TokenRecords& records, int head) {
  constexpr int kQuads = kValueDim / 32, kBatch = 16 / kQuads;  // so many loads are in flight
  const int first_column = lane_index() % 8 * 4;
  Partial totals[kQuads];
#pragma unroll 1
  for (int first = 0; first < records.count(); first += kBatch) {
    Partial parts[kQuads][kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= records.count()) continue;
      const int record = records[first + i];
      const float2 statistics = load_coherent(Records(p).max_and_sum(record, head));
      const float4* out = reinterpret_cast<float4*>(Records(p).out(record, head) + first_column);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        parts[quad][i] = {statistics.x, statistics.y, load_coherent(out + 8 * quad)};
      }
    }
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) totals[quad].merge(parts[quad]);
  }
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const int column = first_column + 32 * quad;
    if (column < p.head_dim_v) write_output(p, records.token, head, column, totals[quad], 1);
  }
}

__device__ inline void merge_records(const Params& p, const Plan& plan, int math_warp) {
  const uint32_t units_of_token = (num_heads(p) + 3) / 4;
  const uint32_t units =
      units_of_token * __reduce_add_sync(kAllLanes, plan.tally.window_tokens[lane_index()]);
  const uint32_t first = math_warp * gridDim.x + blockIdx.x;
  if (first >= units) return sync_mergers();
#pragma unroll 1
  for (uint32_t unit = first; unit < units; unit += kMathWarps * gridDim.x) {
    const TokenRecords records(p, plan, unit / units_of_token);
    if (unit == first) sync_mergers();
    const int head = unit % units_of_token * 4 + lane_index() / 8;
    if (head < num_heads(p)) merge_head(p, records, head);
    __syncwarp();
  }
}

}  // namespace prefill
