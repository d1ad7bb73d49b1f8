// When the scorer tells the accumulators of a tile's weights.
#pragma once
#include "hopper/mla/config.cuh"

namespace mla {

// The 64 columns of the next tile's Q K^T after which an accumulator is told of a tile's weights;
// -1 is at once. Told at once, it finishes early and leaves the tensor cores idle during the next
// softmax, which costs about 15%.
__device__ constexpr int handover_panel(int half) {
  constexpr int kLast = kLatentDim / 64;
  if (kIsThin) return -1;  // they are mostly idle anyway
  // With an 8-bit Q K^T the accumulators are the slower side, and at most one can afford to wait.
  if (kIsFp8 && !kWidens) return half == 0 || kGathers ? -1 : kLast;
  return kLast - 1 + half;
}

// Holds back a tile's weights from the accumulators until the tensor cores will want the work.
class Handover {
 public:
  __device__ explicit Handover(Shared& shared) : smem(shared) {}

  __device__ void hold(int stage) {
    slot = stage;
    holding = true;
    reached_panel(-1);
  }

  __device__ void reached_panel(int panel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (panel == handover_panel(half)) barrier_arrive_if(holding, smem.scored[half][slot]);
    }
  }

  __device__ void release_if(bool condition) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (handover_panel(half) < 0) continue;
      barrier_arrive_if(holding && condition, smem.scored[half][slot]);
    }
    holding &= !condition;
  }

 private:
  Shared& smem;
  int slot = 0;
  bool holding = false;
};

}  // namespace mla
