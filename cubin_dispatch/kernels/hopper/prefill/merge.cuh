// Merges the records of every token that has some, once all pieces are done. The math warps of all
// CTAs share this.
#pragma once
#include "common/output.cuh"
#include "hopper/prefill/job.cuh"

namespace prefill {

// Where a token's records are: first its group's, and then its own. Runs on one whole warp.
class TokenRecords {
 public:
  // `number` counts the tokens that have records, and must not decrease.
  __device__ void move_to(const Params& p, const Plan& plan, int number) {
    if (number - first_number >= own.stride) find_request(p, plan, number);
    in_request = number - first_number;
  }

  __device__ int token() const { return first_token + in_request; }  // in the query
  __device__ int count() const { return shared.count + own.count; }

  __device__ int operator[](int part) const {
    return in_request + (part < shared.count ? shared.first + part * shared.stride
                                             : own.first + (part - shared.count) * own.stride);
  }

 private:
  struct Run {
    int first, stride, count;
  };
  Run shared = {}, own = {};  // of the request's first token
  int first_number = 0, first_token, in_request;

  __device__ void find_request(const Params& p, const Plan& plan, int number) {
    const int in_window = plan.tally.window_tokens[lane_index()];
    const int through_window = inclusive_sum(in_window);
    const int window = __popc(__ballot_sync(kAllLanes, through_window <= number));
    const int before_window = __shfl_sync(kAllLanes, through_window - in_window, window);

    const Job job(p, plan, window * 32 + lane_index());
    const int splits = job.splits(p, plan), records = job.own_records(splits);
    const int tokens = records > 0 ? job.query.length : 0;
    const int through_job = before_window + inclusive_sum(tokens);
    const int lane = __popc(__ballot_sync(kAllLanes, through_job <= number));
    if (lane == 32) trap();  // the lengths have changed
    const auto of_job = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    first_number = of_job(through_job - tokens);
    first_token = of_job(job.query.start);
    own = {of_job(first_record(plan, window, records)), of_job(tokens), of_job(splits)};
    shared = {0, plan.shared_tokens, 0};
    if (kSharesPrefixes && of_job(job.shared_keys) > 0) {
      const Member member = scratch_of(p).grouping.members[window * 32 + lane];
      shared.first = member.list_position;
      shared.count = Job(p, plan, p.batch_size + member.group).splits(p, plan);
    }
  }
};

__device__ inline float4 weighted_sum(float4 sum, float4 part, float weight) {
  return {fmaf(part.x, weight, sum.x), fmaf(part.y, weight, sum.y), fmaf(part.z, weight, sum.z),
          fmaf(part.w, weight, sum.w)};
}

// So many lanes take a head. Sixteen loads are in flight: more lanes, more records at a time.
template <int kLanes>
__device__ inline void merge_heads(const Params& p, const TokenRecords& records, int unit) {
  constexpr int kQuads = kRecordDim / 4 / kLanes, kBatch = 16 / kQuads;
  const int head = unit * (32 / kLanes) + lane_index() / kLanes;
  if (head >= num_heads(p)) return;
  const int first_column = lane_index() % kLanes * 4;
  Partial total;
  float4 outs[kQuads] = {};
#pragma unroll 1
  for (int first = 0; first < records.count(); first += kBatch) {
    float2 statistics[kBatch];
    float4 parts[kBatch * kQuads];
    float top = total.max;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i < records.count();
      const int record = records[first + i];
      const float4* out = reinterpret_cast<float4*>(Records(p).out(record, head) + first_column);
      statistics[i] =
          exists ? load_coherent(Records(p).max_and_sum(record, head)) : float2{kLowestLogit, 0};
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad)
        parts[i * kQuads + quad] = exists ? load_coherent(out + kLanes * quad) : float4{};
    }
#pragma unroll
    for (const float2& its : statistics) top = fmaxf(top, its.x);
    const float earlier = fast_exp2(total.max - top);
    total = {top, total.sum * earlier};
#pragma unroll
    for (float4& out : outs) out = weighted_sum({}, out, earlier);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = fast_exp2(statistics[i].x - top);
      total.sum += statistics[i].y * weight;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad)
        outs[quad] = weighted_sum(outs[quad], parts[i * kQuads + quad], weight);
    }
  }
  // Not unrolled, since code that runs once is bound by the fetching of its instructions.
#pragma unroll 1
  for (int column = first_column; column < p.head_dim_v; column += 4 * kLanes) {
    write_output(p, records.token(), head, column, {total.max, total.sum, outs[0]}, 1);
#pragma unroll
    for (int quad = 1; quad < kQuads; ++quad) outs[quad - 1] = outs[quad];
  }
}

// A unit is the heads of one token that a warp takes together. Each warp has a run of units.
__device__ inline void merge_records(const Params& p, Shared& smem, int math_warp) {
  const Plan& plan = smem.plan;
  constexpr int kFewLanes = 8 << kSplitsColumns, kManyLanes = kValueDim > 64 ? 32 : 16;
  const uint32_t tokens = __reduce_add_sync(kAllLanes, plan.tally.window_tokens[lane_index()]);
  const uint32_t warps = kMathWarps * gridDim.x;
  const bool has_few_rows = tokens * num_heads(p) * kManyLanes <= 2 * 32 * warps;
  const uint32_t units_of_token =
      (num_heads(p) * (has_few_rows ? kManyLanes : kFewLanes) + 31) / 32;
  const uint32_t units = units_of_token * tokens, each = (units + warps - 1) / warps;
  const uint32_t first = (math_warp * gridDim.x + blockIdx.x) * each;
  TokenRecords records;
#pragma unroll 1
  for (uint32_t unit = first; unit < min(first + each, units); ++unit) {
    const uint32_t number = unit / units_of_token, in_token = unit - number * units_of_token;
    records.move_to(p, plan, number);
    barrier_wait_watched(smem.has_records, 0);
    if (has_few_rows) {
      merge_heads<kManyLanes>(p, records, in_token);
    } else {
      merge_heads<kFewLanes>(p, records, in_token);
    }
    __syncwarp();
  }
}

}  // namespace prefill
