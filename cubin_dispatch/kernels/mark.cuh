// How one CTA tells another that something in scratch memory is ready.
//
// Scratch may hold anything at launch, so there is no counter to trust. The writer instead sets a
// 64-bit mark to a value that arithmetic cannot produce (two signalling NaNs), and the last reader
// wipes it.
#pragma once
#include "ptx.cuh"

constexpr uint64_t kRecordReady = 0x7f8c5d13ffa96e27ull;

__device__ inline void await_mark(const uint64_t* mark) {
  while (load_acquire(mark) != kRecordReady) {}
}
