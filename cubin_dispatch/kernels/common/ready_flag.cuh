// How one CTA tells another that something in scratch memory is ready.
//
// Scratch may hold anything at launch, so there is no counter to trust. The writer instead sets a
// 64-bit flag to a value that arithmetic cannot produce (two signalling NaNs), and the last reader
// clears it. The value names the launch, so a flag that another launch left behind does not count.
#pragma once
#include "ptx/sm80.cuh"

__device__ inline uint64_t ready_value() { return 0x7f8c5d13ffa00000ull | (grid_id() & 0x1fffff); }

// Traps after some seconds. The value never comes if the lengths changed during the launch, or if
// a launch on another stream shares the scratch.
template <class Word>
__device__ inline void await_value(const Word* word, Word value) {
  constexpr int kMostTries = 1 << 24;  // each is a trip to L2, of 0.15 us
#pragma unroll 1
  for (int tries = 0; load_acquire(word) != value; ++tries) {
    if (tries == kMostTries) trap();
  }
}

__device__ inline void await_flag(const uint64_t* flag) { await_value(flag, ready_value()); }
