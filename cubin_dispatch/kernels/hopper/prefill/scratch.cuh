// What a prefill launch keeps in scratch memory, which may hold anything when it starts.
#pragma once
#include "hopper/prefill/config.cuh"

namespace prefill {

constexpr int kMostSharedTokens = 2048, kMostClusters = 160;

// A request's part in a group that shares a prefix. Without one, prefix_keys is 0.
struct alignas(16) Member {
  int prefix_keys, group, list_position;
};

struct alignas(16) Group {
  int leader, first_entry;  // the request whose table names the prefix, and its start in its row
  short list_start, num_tokens;
  int prefix_keys;
};

// What the search for shared prefixes finds.
struct Grouping {
  int num_groups, shared_tokens;
  uint64_t digest;
  Member members[kMostMembers];
  Group groups[kMostMembers / 2];
  int token_list[kMostSharedTokens];  // the members' rows of the query, group after group
};

// The host provides only the counters if it gives no room for records.
struct Scratch {
  uint64_t verdict;  // see standby.cuh
  uint64_t counters_flag, prefixes_flag;
  uint64_t fetches[kKinds];
  uint32_t ctas_done;
  alignas(64) uint32_t pieces_done;

  alignas(128) Grouping grouping;
  int claims[kMostClusters];  // who does each cluster's first work
};

__device__ inline Scratch& scratch_of(const Params& p) {
  return *reinterpret_cast<Scratch*>(p.scratch);
}

// A record is one token's partial result over one piece of its keys, for every head.
class Records {
 public:
  __device__ explicit Records(const Params& params) : p(params) {}

  __device__ float* out(int record, int head) const {
    return outs() + row(record, head) * kRecordDim;
  }

  __device__ float2* max_and_sum(int record, int head) const {
    return reinterpret_cast<float2*>(out(p.num_records, 0)) + row(record, head);
  }

 private:
  static constexpr int kStartBytes = 33 << 10;
  static_assert(sizeof(Scratch) <= kStartBytes);
  const Params& p;

  __device__ float* outs() const { return reinterpret_cast<float*>(p.scratch + kStartBytes); }
  __device__ int row(int record, int head) const { return record * num_heads(p) + head; }
};

}  // namespace prefill
