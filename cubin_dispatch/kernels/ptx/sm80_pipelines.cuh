// More instructions of sm_80, for kernels that have neither TMA nor 8-bit conversions.
#pragma once
#include "ptx/sm80.cuh"

// Closes a group of this thread's copy_16_async calls, which may be empty.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLatest>
__device__ inline void wait_for_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

// Bytes 0 and 2, or 1 and 3, each sign-extended to 16 bits.
template <bool kOdd>
__device__ inline uint32_t extend_bytes(uint32_t four) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "n"(kOdd ? 0xb391 : 0xa280));
  return pair;
}

// Zero if `condition` is false. It has no branch, so that it can be scheduled among products.
__device__ inline uint32_t load_if(bool condition, const void* address) {
  uint32_t value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(condition ? 1 : 0));
  return value;
}

// Likewise. Several threads may set one flag.
__device__ inline void set_shared_if(bool condition, uint32_t& flag) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.volatile.shared.b32 [%0], 1; }" ::"r"(
                   shared_address(&flag)),
               "r"(condition ? 1 : 0)
               : "memory");
}
