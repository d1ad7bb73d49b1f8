// A glance at a few entries of each page table, which tells whether requests seem to share a
// prefix.
#pragma once
#include "common/mask.cuh"
#include "common/page_table.cuh"
#include "common/warp.cuh"

constexpr int kLeastPrefixKeys = 512, kDepths = 8;  // each depth is twice the one before
constexpr int kMostMemberTokens = 16;
constexpr int kMostMembers = 1024;  // later requests are not looked at

template <class Params>
__device__ inline int searched_requests(const Params& p) {
  return min(p.batch_size, kMostMembers);
}

struct TableRow : Entries {
  const int32_t* table;
  uint32_t page_reciprocal;  // copies of the params, which code that is out of line is slow to read
  int tokens_per_page_log2;

  template <class Params>
  __device__ TableRow(const Params& p, int request)
      : Entries(p, request),
        table(table_at(p, request, first)),
        page_reciprocal(p.page_reciprocal),
        tokens_per_page_log2(p.tokens_per_page_log2) {}

  // The page of the last key at that depth, or -1. It need not wait for the request's length.
  __device__ int probe(int depth) const {
    const int entry = page_number(*this, (kLeastPrefixKeys << depth) - 1);
    return entry < count ? load_coherent(table + entry) : -1;
  }
};

// The keys that all of a request's tokens see; 0 if it cannot be a member of a group.
__device__ inline int sharable_keys(int q_len, int kv_len) {
  return q_len > 0 && q_len <= kMostMemberTokens ? max(kv_len - q_len, 0) : 0;
}

// Whether an earlier lane has the same page at that depth.
__device__ inline bool is_repeated(int page, int depth, int keys) {
  if (kLeastPrefixKeys << depth > keys) page = -1;
  return (__match_any_sync(kAllLanes, page) & low_bits(lane_index())) && page >= 0;
}

// Out of line, since most launches skip it, and prefetch only the start of their code.
__device__ __noinline__ int count_repeated_keys(TableRow row, int keys) {
  int pages[kDepths], saved = 0;
#pragma unroll
  for (int depth = 0; depth < kDepths; ++depth) pages[depth] = row.probe(depth);
#pragma unroll
  for (int depth = 0; depth < kDepths; ++depth) {
    if (is_repeated(pages[depth], depth, keys)) saved = kLeastPrefixKeys << depth;
  }
  return __reduce_add_sync(kAllLanes, saved);
}

// Counts the keys that the lanes' requests seem to share. Runs on one whole warp.
__device__ inline int glance_at_tables(const TableRow& row, int keys, int first_page) {
  return __any_sync(kAllLanes, is_repeated(first_page, 0, keys)) ? count_repeated_keys(row, keys)
                                                                 : 0;
}

// What a decode launch tells the prefill launch that stands by behind it. It names the call by its
// output, whose address is even, so that no other call's verdict can pass for it.
template <class Params>
__device__ inline uint64_t verdict_that(const Params& p, bool prefill_is_needed) {
  return reinterpret_cast<uint64_t>(p.out) + prefill_is_needed;
}

// Whether so many repeated keys, each read for so many heads, would pay for a search and a merge.
__device__ inline bool pays_to_share(int keys_seen_twice, int heads) {
  constexpr float kLeastSavedKeys = 100'000;
  return static_cast<float>(keys_seen_twice) * heads >= kLeastSavedKeys;
}
