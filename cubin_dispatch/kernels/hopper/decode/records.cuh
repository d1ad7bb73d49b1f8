// Where a chunk of work leaves its partial rows in scratch memory.
#pragma once
#include "common/partials.cuh"
#include "hopper/decode/config.cuh"

namespace decode {

using Scratch = PartialRecords<kHeadDim>;

// An owner's running total alternates between two records, since it is read as it is written.
__device__ inline int running_record(const SplitWork& work, int chunk) {
  return work.first_record - chunk % 2;
}

__device__ inline int record_after(const SplitWork& work, int chunk) {
  return work.is_helper ? work.first_record + chunk : running_record(work, chunk);
}

}  // namespace decode
