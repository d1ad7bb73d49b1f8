// Every kind of mask, as a run-time choice. One lane works out each row's bits for a tile.
#pragma once
#include "portable/attention/config.cuh"

namespace portable {

// Whether the mask's tensors reach as far as the request does.
__device__ inline bool locate_mask_tensors(const Params& p, Work& work) {
  const Request& request = work.request;
  bool reaches = true;
  if (p.mask_offsets) {
    const int64_t start = p.mask_offsets[request.index];
    work.mask_bit = start;
    work.mask_pitch = request.kv_len;
    reaches = 0 <= start && start <= 8 * p.mask_bytes - int64_t{request.q_len} * request.kv_len;
  } else if (p.has_mask_bits) {
    work.mask_bit = 8 * p.mask_request_bytes * request.index;
    work.mask_pitch = 8 * p.mask_token_bytes;
    reaches = request.q_len <= p.mask_tokens && request.kv_len <= p.mask_keys;
  }
  if (p.prefix_lens) {
    const int prefix = work.prefix_len = p.prefix_lens[request.index];
    reaches &= prefix >= 0 && request.kv_len - prefix <= p.items_width;
  }
  return reaches;
}

// Completes a work of those tokens, and returns the keys that any of them may see.
__device__ inline KeyRange locate_masks(const Params& p, int first_token, int last_token,
                                        Work& work) {
  const Request request = work.request;
  const KeyRange first = keys_seen_from(p, request.position_of(first_token), request.kv_len);
  const KeyRange last = keys_seen_from(p, request.position_of(last_token), request.kv_len);
  KeyRange by_any = {first.begin, last.end}, by_all = {last.begin, first.end};
  if (p.draft_mask) by_any = keys_seen_by_any(p, request), by_all = keys_seen_by_all(p, request);
  if (p.has_mask_bits || p.prefix_lens || p.key_ranges) {
    by_all = {0, 0};
    if (!locate_mask_tensors(p, work)) work.request.corrupt = true, by_any = {0, 0};
  }
  work.seen_by_all = by_all;
  return by_any;
}

static_assert(kWarpKeys <= 64);

__device__ inline uint64_t bits_between(int begin, int end) {
  return low_bits(end) & ~low_bits(begin);
}

// Rows need not start on a byte. What lies past the mask's end is hidden by the length anyway.
__device__ inline uint64_t read_mask_bits(const Params& p, int64_t first_bit) {
  const auto byte = [&](int i) -> uint64_t {
    return p.mask_bits[min((first_bit >> 3) + i, p.mask_bytes - 1)];
  };
  const int shift = first_bit & 7;
  uint64_t bits = byte(0) >> shift;
#pragma unroll
  for (int i = 1; i <= kWarpKeys / 8; ++i) bits |= byte(i) << (8 * i - 1 - shift) << 1;
  return bits;
}

// Bit i says whether the lane's row sees key first_key + i.
__device__ inline uint64_t visible_to_lane(const Params& p, const Work& work, int first_key) {
  const QueryRow row(p, work, thread_index() % kWarpRows);
  const Request& request = work.request;
  const int position = request.position_of(row.token);
  const KeyRange window = keys_seen_from(p, position, request.kv_len);
  uint64_t bits = bits_between(window.begin - first_key, window.end - first_key);
  if (p.draft_mask) bits = visible_keys(p, request, row.token, first_key);
  if (p.has_mask_bits) {
    bits &= read_mask_bits(p, work.mask_bit + row.token * work.mask_pitch + first_key);
  }
  if (p.prefix_lens && position >= work.prefix_len) {
    const int seen =
        p.item_positions[request.index * p.items_request_stride + position - work.prefix_len];
    bits &= ~bits_between(work.prefix_len - first_key, position + 1 - seen - first_key);
  }
  if (p.key_ranges) {
    const int32_t* range = p.key_ranges + (request.q_start + row.token) * p.ranges_token_stride;
    bits &= bits_between(max(range[0], 0) - first_key, max(range[1], 0) - first_key);
  }
  return bits & low_bits(kWarpKeys);
}

}  // namespace portable
