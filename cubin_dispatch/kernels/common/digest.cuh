// 64-bit hashes. A set's digest is the XOR of its members', each of which names its own place.
#pragma once
#include "common/warp.cuh"

enum class Part {
  kParams = 1,
  kRequest,
  kSearch,
  kMember,
  kGroup,
  kDivision,
  kWork,
  kPages,
  kGrouping
};

template <class... Words>
__device__ inline uint64_t digest_of(Part part, int index, Words... words) {
  constexpr uint64_t kOdd = 0xd1342543de82ef95;
  uint64_t factor = kOdd, x = factor * static_cast<uint32_t>(16 * index + static_cast<int>(part));
  ((x += (factor *= kOdd) * static_cast<uint32_t>(words)), ...);
  x = (x ^ x >> 32) * kOdd;
  x = (x ^ x >> 32) * kOdd;
  return x ^ x >> 32;
}

__device__ inline uint64_t digest_of_warp(uint64_t digest) {
  return uint64_t{__reduce_xor_sync(kAllLanes, static_cast<uint32_t>(digest >> 32))} << 32 |
         __reduce_xor_sync(kAllLanes, static_cast<uint32_t>(digest));
}

// For a digest in shared memory.
__device__ inline void add_digest(uint64_t& total, uint64_t digest) {
  atomicXor(reinterpret_cast<uint32_t*>(&total), static_cast<uint32_t>(digest));
  atomicXor(reinterpret_cast<uint32_t*>(&total) + 1, static_cast<uint32_t>(digest >> 32));
}
