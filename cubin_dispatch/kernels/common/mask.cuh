// Which keys a request's query tokens see: a window around each one's position, counted from the
// bottom right, with an optional bit mask in place of its right edge among the draft tokens.
#pragma once
#include "common/request.cuh"

struct KeyRange {
  int begin, end;

  __device__ bool contains(int key) const { return begin <= key && key < end; }
  __device__ bool overlaps(int first, int count) const {
    return first < end && first + count > begin;
  }
  __device__ bool covers(int first, int count) const {
    return begin <= first && first + count <= end;
  }
};

// No sum here leaves 32 bits.
template <class Params>
__device__ inline int end_seen_from(const Params& p, int position, int kv_len) {
  return min(position + 1, kv_len - p.window_right) + p.window_right;
}

// What the token at `position` sees under any mask but a draft mask.
template <class Params>
__device__ inline KeyRange keys_seen_from(const Params& p, int position, int kv_len) {
  return {max(max(position - p.window_left, position & p.chunk_mask), 0),
          end_seen_from(p, position, kv_len)};
}

// Keys outside this range may hold anything, and their pages may not exist.
template <class Params>
__device__ inline KeyRange keys_seen_by_any(const Params& p, const Request& request) {
  return {max(request.position_of(0) - p.window_left, 0), request.kv_len};
}

// Keys inside this range need no masking.
template <class Params>
__device__ inline KeyRange keys_seen_by_all(const Params& p, const Request& request) {
  const int first = request.position_of(0);
  return {request.kv_len - 1 - p.window_left,
          p.draft_mask ? first : end_seen_from(p, first, request.kv_len)};
}

// Bit i is set for i < count, whatever count is.
__device__ inline uint64_t low_bits(int count) {
  return count >= 64 ? ~0ull : (1ull << max(count, 0)) - 1;
}

// Under a draft mask, the first key within a token's window. The token's position is its depth in
// the tree, so the window counts only those earlier draft tokens that the token sees.
__device__ inline int draft_window_start(const uint16_t* words, int q_token, int first_draft,
                                         int window_left) {
  int token = q_token;
#pragma unroll 1
  while (token > 0 && window_left > 0) {
    --token;
    window_left -= words[token / 16] >> token % 16 & 1;
  }
  return first_draft + token - window_left;
}

// Bit i says whether the query token sees key first_key + i.
template <class Params>
__device__ inline uint64_t visible_keys(const Params& p, const Request& request, int q_token,
                                        int first_key) {
  const int position = request.position_of(q_token) - first_key;
  if (!p.draft_mask) {
    const int end = end_seen_from(p, request.position_of(q_token), request.kv_len);
    return low_bits(end - first_key) & ~low_bits(position - p.window_left);
  }

  const int first_draft = request.position_of(0) - first_key;
  const uint16_t* words = p.draft_mask + (request.q_start + q_token) * p.draft_mask_token_stride;
  uint64_t visible = low_bits(first_draft);
#pragma unroll 1
  for (int word = max(-first_draft, 0) / 16; word * 16 < request.q_len; ++word) {
    const int shift = first_draft + word * 16;
    if (shift >= 64) break;
    const uint64_t bits = words[word];
    visible |= shift >= 0 ? bits << shift : bits >> -shift;
  }
  if (position > p.window_left) {
    visible &= ~low_bits(draft_window_start(words, q_token, first_draft, p.window_left));
  }
  return visible & low_bits(request.kv_len - first_key);
}
