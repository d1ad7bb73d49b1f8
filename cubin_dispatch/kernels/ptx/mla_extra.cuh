#pragma once
#include "ptx/sm90.cuh"

// Like sync_threads, and tells all whether any thread's `condition` holds.
template <int kId, int kThreads>
__device__ inline bool sync_threads_any(bool condition) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p;"
      "  setp.ne.b32 p, %1, 0;"
      "  bar.red.or.pred p, %2, %3, p;"
      "  selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(condition ? 1 : 0), "n"(kId), "n"(kThreads)
      : "memory");
  return any;
}

__device__ inline uint32_t multiply_fp16_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline void store_matrices_transposed(uint32_t address, uint4 m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
      : "memory");
}
