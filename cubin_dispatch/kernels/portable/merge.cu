// Hopper's merge kernel. This family's launches never overlap, so it has no grid to wait for.
#include "ptx/sm90.cuh"
#define wait_for_previous_grid()
#include "hopper/merge/kernel.cu"
