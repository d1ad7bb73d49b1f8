// Masks that come as tensors: a bit for each query token and key, a range of keys for each token,
// and the items of multi-item scoring. They narrow what the other masks leave.
#pragma once
#include "hopper/prefill/config.cuh"

namespace prefill {

// Completes a work that starts at `token` of its request.
__device__ inline void locate_custom_mask(const Params& p, int token, int q_len, WorkTile& work) {
  const int64_t kv_len = work.live.end;
  bool is_covered = true;
  work.tokens_left = q_len - token;
  if (p.has_mask_bits) {
    int64_t start = 8 * work.request * p.mask_request_bytes, pitch = 8 * p.mask_token_bytes;
    if (p.mask_offsets) {
      start = p.mask_offsets[work.request];
      pitch = kv_len;
      is_covered = start >= 0 && start <= 8 * p.mask_bytes - q_len * kv_len;
    } else {
      is_covered = q_len <= p.mask_tokens && kv_len <= p.mask_keys;
    }
    work.mask_bit = start + token * pitch;
    work.mask_pitch = pitch;
  }
  if (p.prefix_lens) {
    work.prefix_len = p.prefix_lens[work.request];
    is_covered &= work.prefix_len >= 0 && kv_len - work.prefix_len <= p.items_width;
  }
  if (!is_covered) work.mark_corrupt();
}

// The first key past the prefix that the token at `position` sees.
__device__ inline int item_start(const Params& p, const WorkTile& work, int position) {
  const uint16_t* in_item = p.item_positions + work.request * p.items_request_stride;
  return position + 1 - in_item[position - work.prefix_len];
}

__device__ inline bool is_in_item(const WorkTile& work, int position) {
  return position >= work.prefix_len && position < work.live.end;
}

__device__ inline KeyRange key_range_of(const Params& p, const WorkTile& work, int token) {
  const int32_t* pair = p.key_ranges + (work.first_token + token) * p.ranges_token_stride;
  return {max(pair[0], 0), max(pair[1], 0)};
}

// Rows need not start on a byte. Bits past the mask's end repeat its last byte.
__device__ inline uint32_t read_32_bits(const Params& p, uint64_t first_bit) {
  const uint64_t last = p.mask_bytes - 1, first = min(first_bit / 8, last);
  const uint32_t room = min(last - first, uint64_t{4});
  uint32_t bytes[5];
#pragma unroll
  for (uint32_t i = 0; i < 5; ++i) bytes[i] = (p.mask_bits + first)[min(i, room)];
  const uint32_t low = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
  return __funnelshift_r(low, bytes[4], first_bit % 8);
}

// Bit i says whether the work's token may see key first_key + i.
__device__ inline uint32_t custom_mask_bits(const Params& p, const WorkTile& work, int token,
                                            int first_key) {
  uint32_t bits = ~0u;
  if (p.has_mask_bits) bits = read_32_bits(p, work.mask_bit + token * work.mask_pitch + first_key);
  const int position = work.first_position + token;
  if (p.prefix_lens && is_in_item(work, position)) {
    bits &= low_bits(work.prefix_len - first_key) |
            ~low_bits(item_start(p, work, position) - first_key);
  }
  if (p.key_ranges && token < work.num_tokens) {
    const KeyRange range = key_range_of(p, work, token);
    bits &= low_bits(range.end - first_key) & ~low_bits(range.begin - first_key);
  }
  return bits;
}

}  // namespace prefill
