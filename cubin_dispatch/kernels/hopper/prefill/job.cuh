// A job is some query tokens over some keys: a request, or a group's tokens over their shared
// prefix. The groups are numbered after the requests.
#pragma once
#include "hopper/prefill/scratch.cuh"

namespace prefill {

struct Span {
  int start, length;
};

__device__ inline Span read_span(const int32_t* offsets, int index, int limit) {
  const int start = min(max(offsets[index], 0), limit);
  return {start, min(max(offsets[index + 1], start), limit) - start};
}

// Capacity is checked with the same arithmetic that later deals the pieces out.
__device__ inline float splits_at(float density, float tiles) {
  return fmaxf(ceilf(__fmaf_rn(tiles, density, -0.01f)), 1);
}

struct Job {
  Span query;  // a group's is in the token list
  Span keys;
  int request;          // whose table names the pages
  int shared_keys = 0;  // a member's first keys, which its group attends
  bool is_group = false;
  bool corrupt = false;  // as in Request

  // A request, as if it shared nothing.
  __device__ Job(const Params& p, int index) : request(index) {
    query = p.q_offsets ? read_span(p.q_offsets, index, p.num_q_tokens)
                        : Span{index * p.max_q_len, p.max_q_len};
    int start = 0, length = p.kv_capacity;
    if (p.kv_offsets) {
      start = p.kv_offsets[index];
      length = p.kv_offsets[index + 1] - start;
      if (p.page_table) start = 0;
    } else if (p.kv_lens) {
      length = p.kv_lens[index];
    }
    corrupt = start < 0 || length < 0 || length > p.kv_capacity - start;
    keys = corrupt ? Span{0, 0} : Span{start, length};
  }

  // Past the last job, it has no tokens.
  __device__ Job(const Params& p, const Cuts& cuts, int index)
      : Job(p, min(index, p.batch_size - 1)) {
    if (index >= p.batch_size) query.length = 0;
    if (!kSharesPrefixes || cuts.num_groups == 0) return;
    if (index < p.batch_size) {
      if (index < kMostSplitRequests) shared_keys = scratch_of(p).members[index].prefix_keys;
    } else if (index < p.batch_size + cuts.num_groups) {
      const Group group = scratch_of(p).groups[index - p.batch_size];
      query = {group.list_start, group.num_tokens};
      keys = {0, group.prefix_keys};
      request = group.leader;
      is_group = true;
      corrupt = false;
    }
  }

  // A group's tokens all come after its keys.
  __device__ int position_of(int token) const {
    return keys.length + token - (is_group ? 0 : query.length);
  }

  __device__ KeyRange live(const Params& p) const {
    return {keys_seen_from(p, position_of(0), keys.length).begin, keys.length};
  }

  __device__ int token_tiles(const Params& p) const {
    return (query.length + cluster_tokens(p) - 1) / cluster_tokens(p);
  }

  __device__ int kind(const Params& p) const {
    return query.length <= 64 && query.length * p.heads_per_tile <= 64 ? kThin : kFull;
  }

  __device__ bool pairs_heads(const Params& p) const { return p.pairs_heads && kind(p) == kThin; }

  // Before its keys are cut.
  __device__ int work_tiles(const Params& p) const {
    return token_tiles(p) * (p.head_tiles >> pairs_heads(p));
  }

  // The key tiles of its longest work tile, near enough.
  __device__ int most_tiles(const Params& p) const {
    const int reach = min(p.window_left, p.chunk_mask ? -p.chunk_mask : p.window_left);
    const int seen = keys.length - max(live(p).begin, shared_keys);
    const uint32_t most = min(max(seen, 0), cluster_tokens(p) + reach + p.window_right);
    return (most + kTileKeys - 1) / kTileKeys;
  }

  __device__ int mean_tiles(const Params& p) const {
    const int diagonal = p.window_right < query.length && !is_group ? query.length / 2 : 0;
    return min(most_tiles(p), max(keys.length - diagonal, 0) / kTileKeys + 1);
  }

  __device__ bool may_split() const { return request < kMostSplitRequests; }

  // Into how many pieces the keys of each of its work tiles are cut.
  __device__ int splits(const Params& p, const Cuts& cuts) const {
    return may_split() ? splits_at(cuts.density[kind(p)], most_tiles(p)) : 1;
  }

  // Those that a request leaves. The groups' come before all of them.
  __device__ int own_records(int splits) const {
    return !is_group && (splits > 1 || shared_keys > 0) ? splits * query.length : 0;
  }

  // Classes are a factor of two apart in length. Each kind has 16 of them.
  __device__ uint32_t class_bit(const Params& p, int splits) const {
    const int length = __float2int_rn(most_tiles(p) * fast_reciprocal(splits));
    return query.length > 0 ? 1u << 16 * kind(p) + min(31 - __clz(length + 1), 15) : 0;
  }
};

// Where the records of the lane's request start, in a window of 32 jobs. Runs on one whole warp.
__device__ inline int first_record(const Plan& plan, int window, int own_records) {
  const int before = lane_index() < window ? plan.tally.window_records[lane_index()] : 0;
  return plan.shared_tokens * plan.tally.group_splits + __reduce_add_sync(kAllLanes, before) +
         inclusive_sum(own_records) - own_records;
}

}  // namespace prefill
