// MLA decode, in one launch. Every head attends the same cache rows, whose leading columns are also
// the values. The grid is (tiles of 64 query rows, ranks that divide the batch's keys, 2).
//
// A CTA of layer 0 has three warpgroups around a ring of stages, each a tile of 64 keys. The scorer
// keeps the query in registers, which leaves shared memory to the ring and halves what Q K^T reads
// from it, and turns each tile into softmax weights. Two accumulators each multiply those into half
// of the output columns, and refill the ring. They also merge a request of few segments, and CTAs
// of layer 1 merge the others. With fixed chunks there is no layer 1, and merge_kernel.cu follows.
#include "hopper/mla/cta.cuh"
#include "hopper/mla/scorer.cuh"

namespace mla {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ Params p) {
  run_cta<run_scorer>(p);
}

}  // namespace mla
