// A job is some query tokens over some keys: a request, or a group's tokens over their shared
// prefix, or an offcut. The last two are numbered after the requests.
#pragma once
#include "hopper/prefill/schedule.cuh"
#include "hopper/prefill/scratch.cuh"

namespace prefill {

// Capacity is checked with the same arithmetic that later deals the pieces out.
__device__ inline float splits_at(float density, float tiles) {
  return fmaxf(ceilf(__fmaf_rn(tiles, density, -0.01f)), 1);
}

struct Job {
  Span query;   // a group's is in the token list
  Span keys;    // they start in unpaged K and V, or else in the request's row of the page table
  int request;  // whose table names the pages
  int shared_keys = 0;  // a member's first keys, which its group attends
  bool is_group = false, is_offcut = false;
  bool corrupt = false;  // as in Request

  // A request, as if it shared nothing. All loads come before any use, so that they overlap.
  __device__ Job(const Params& p, int index) : request(index) {
    int q_start = index * p.max_q_len, q_end = q_start + p.max_q_len;
    if (p.q_offsets) {
      q_start = p.q_offsets[index];
      q_end = p.q_offsets[index + 1];
    }
    int start = 0, end = p.kv_capacity;
    if (p.kv_offsets) start = p.kv_offsets[index];
    if (p.kv_offsets || p.kv_lens) end = p.kv_offsets ? p.kv_offsets[index + 1] : p.kv_lens[index];
    const Entries entries(p, index);

    q_start = min(max(q_start, 0), p.num_q_tokens);
    query = {q_start, min(max(q_end, q_start), p.num_q_tokens) - q_start};
    const int length = end - start;
    if (p.page_table) start = 0;
    const bool lacks_pages = p.page_offsets && length > int64_t{entries.count} * p.tokens_per_page;
    corrupt = ((start | length) < 0) | (length > p.kv_capacity - start) | lacks_pages |
              is_cut_short(p, q_start, q_end);
    keys = corrupt ? Span{0, 0} : Span{start + entries.first, length};
  }

  // Past the last job, it has no tokens.
  __device__ Job(const Params& p, const Plan& plan, int index)
      : Job(p, min(index, p.batch_size - 1)) {
    follow(p, plan, index);
  }

  __device__ void follow(const Params& p, const Plan& plan, int index) {
    if (index >= p.batch_size) query.length = 0;
    if (const Offcut& offcut = plan.offcut; !kHasCustomMask && offcut.splits > 0) {
      if (index == offcut.request) {
        query = {query.start + offcut.query.length, query.length - offcut.query.length};
      } else if (index == p.batch_size) {
        request = offcut.request;
        query = offcut.query;
        keys = offcut.keys;
        is_offcut = true;
        corrupt = false;
      }
    }
    if (!kSharesPrefixes || plan.num_groups == 0) return;
    if (index < p.batch_size) {
      if (index < kMostSplitRequests)
        shared_keys = scratch_of(p).grouping.members[index].prefix_keys;
    } else if (index < p.batch_size + plan.num_groups) {
      const Group group = scratch_of(p).grouping.groups[index - p.batch_size];
      query = {group.list_start, group.num_tokens};
      keys = {group.first_entry, group.prefix_keys};
      request = group.leader;
      is_group = true;
      corrupt = false;
    }
  }

  // Of a request's lengths.
  __device__ uint64_t digest() const {
    return digest_of(Part::kRequest, fresh_lane_index(), request, query.start, query.length,
                     keys.start, corrupt ? -1 : keys.length);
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

  __device__ int sharable_keys() const { return ::sharable_keys(query.length, keys.length); }

  __device__ bool may_split() const { return request < kMostSplitRequests; }

  // Into how many pieces the keys of each of its work tiles are cut.
  __device__ int splits(const Params& p, const Plan& plan) const {
    if (is_offcut) return plan.offcut.splits;
    return may_split() ? splits_at(plan.density[kind(p)], most_tiles(p)) : 1;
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

__device__ inline int num_jobs(const Params& p, const Plan& plan) {
  return p.batch_size + plan.num_groups + (!kHasCustomMask && plan.offcut.splits > 0);
}

__device__ inline bool looks_shared(const Params& p, int keys_seen_twice) {
  return kSharesPrefixes && pays_to_share(keys_seen_twice, p.head_tiles);
}

// Runs on one whole warp. Lengths that another stream has changed since the survey would be saved
// under the wrong fingerprint.
__device__ inline Job job_in_window(const Params& p, const Plan& plan, int window) {
  Job job(p, min(window * 32 + lane_index(), p.batch_size - 1));
  if (saves_schedule(p) && window * 32 < p.batch_size) {
    const uint32_t digest = __reduce_xor_sync(kAllLanes, static_cast<uint32_t>(job.digest()));
    if (digest != plan.window_digests[window]) trap();
  }
  job.follow(p, plan, window * 32 + lane_index());
  return job;
}

// Where the records of the lane's request start, in a window of 32 jobs. Runs on one whole warp.
__device__ inline int first_record(const Plan& plan, int window, int own_records) {
  const int lane = fresh_lane_index(), before = lane < window ? plan.tally.window_records[lane] : 0;
  return plan.shared_tokens * plan.tally.group_splits + __reduce_add_sync(kAllLanes, before) +
         inclusive_sum(own_records) - own_records;
}

}  // namespace prefill
