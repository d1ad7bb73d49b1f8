// A launch may stand by behind a decode launch, which does the step itself unless requests share a
// prefix. That one lets this grid start only once it has written its verdict.
#pragma once
#include "hopper/prefill/scratch.cuh"

namespace prefill {

// An idle CTA must leave at once, since the others are waiting for its SM.
__device__ inline bool leaves_step_to_decode(const Params& p) {
  if (!p.stands_by) return false;
  const uint64_t verdict = load_acquire(&scratch_of(p).verdict);
  if (verdict == verdict_that(p, true)) return false;
  if (verdict != verdict_that(p, false)) trap();  // a call on another stream shares the scratch
  let_next_grid_start();
  if (blockIdx.x == 0)
    wait_for_previous_grid();  // what follows this grid must also follow that one
  return true;
}

}  // namespace prefill
