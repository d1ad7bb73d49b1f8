// What the kernels around a trtllm-gen cubin share. Include the kernel's own params first.
#pragma once

constexpr float kLog2E = 1.4426950408889634f;

// With programmatic launch, a grid starts before its predecessor's results can be read.
__device__ inline void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

struct QueryRange {
  int first, length;
};

__device__ inline QueryRange query_range(const int32_t* q_offsets, int max_q_len, int request) {
  if (!q_offsets) return {request * max_q_len, max_q_len};
  return {q_offsets[request], q_offsets[request + 1] - q_offsets[request]};
}
