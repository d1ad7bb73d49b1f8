// MLA decode that widens an 8-bit cache for Q K^T as well as for P V. It differs from kernel.cu
// only in its scorer.
//
// The product is taken transposed, S^T = K Q^T, so that K is the operand that passes through
// registers, and the query stays in shared memory in 16 bits. The query's rows are then on the axis
// of wgmma that may be short, so a tile of 16 rows takes a quarter of the tensor cores' time.
#include "hopper/mla/cta.cuh"
#include "hopper/mla/widening/scorer.cuh"

namespace mla {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ Params p) {
  run_cta<run_scorer>(p);
}

}  // namespace mla
