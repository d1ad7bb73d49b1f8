// The warpgroup instructions of sm_90a. Wgmma<type, n>::issue<transpose B, transpose A> is
// generated.
#pragma once
#include "generated/wgmma.cuh"
#include "ptx/sm90.cuh"

// Describes a swizzled operand whose rows are kPanelBytes (128 or 64) wide, in groups of eight.
// `panel_stride` matters to a transposed operand that is wider than one panel. Adding
// (bytes / 16) to the result moves its start.
template <int kPanelBytes>
__device__ inline uint64_t matrix_descriptor(uint32_t address, uint32_t panel_stride = 16,
                                             uint64_t group_stride = 8 * kPanelBytes) {
  constexpr uint64_t kSwizzle = kPanelBytes == 128 ? 1 : 2;
  const uint32_t low = (address & 0x3ffff) >> 4 | panel_stride >> 4 << 16;
  return kSwizzle << 62 | group_stride >> 4 << 32 | low;
}

// Describes one instruction's operand without a swizzle: [eight rows][2][8][16 bytes].
__device__ inline uint64_t plain_matrix_descriptor(uint32_t address) {
  return uint64_t{256 >> 4} << 32 | 128 >> 4 << 16 | (address & 0x3ffff) >> 4;
}

// The same as adding bytes / 16, without a 64-bit carry between two wgmma instructions.
__device__ inline uint64_t moved(uint64_t descriptor, uint32_t bytes) {
  asm("{ .reg .b32 low, high;"
      "  mov.b64 {low, high}, %0;"
      "  add.u32 low, low, %1;"
      "  mov.b64 %0, {low, high}; }"
      : "+l"(descriptor)
      : "r"(bytes / 16));
  return descriptor;
}

// Orders earlier register writes before the wgmma instructions that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Keeps the compiler from moving accesses to these registers across a fence or a wait.
template <int kCount>
__device__ inline void pin_registers(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

__device__ inline void pin_register(uint32_t& value) { asm volatile("" : "+r"(value)); }

template <int kRegisters>
__device__ inline void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
