// A prefill launch may stand by behind this one, for steps whose requests share a prefix. Every CTA
// glances at the tables, and so all come to one verdict on which of the two launches does the work.
#pragma once
#include "common/digest.cuh"
#include "common/shared_prefix.cuh"
#include "hopper/decode/config.cuh"

namespace decode {

__device__ inline int keys_seen_twice(const Params& p, int warp) {
  int keys = 0;
#pragma unroll 1
  for (int first = 32 * warp; first < searched_requests(p); first += kMathThreads) {
    const int index = min(first + lane_index(), p.batch_size - 1);
    const TableRow row(p, index);
    const int first_page = row.probe(0);
    const Request request = read_request(p, index);
    const bool exists = first + lane_index() < p.batch_size;
    keys += glance_at_tables(row, exists ? sharable_keys(request.q_len, request.kv_len) : 0,
                             first_page);
  }
  return keys;
}

// Runs on whole warps.
__device__ inline bool leaves_step_to_prefill(const Params& p, Shared& smem) {
  barrier_wait(smem.has_glances, 0);
  const int keys = lane_index() < kMathWarps ? smem.keys_seen_twice[lane_index()] : 0;
  return pays_to_share(__reduce_add_sync(kAllLanes, keys), gridDim.y << p.heads_per_cta_log2);
}

// Runs on one whole warp, out of line.
__device__ __noinline__ uint64_t digest_of_pages(TableRow row, int request, int kv_len) {
  constexpr int kLoads = 16;
  const int count = min(page_number(row, kv_len) + 1, row.count);
  uint64_t digest = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 32 * kLoads) {
    int pages[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int entry = first + 32 * i + lane_index();
      pages[i] = entry < count ? load_coherent(row.table + entry) : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; i += 4) {
      digest ^= digest_of(Part::kPages, first + 32 * i + lane_index(), request, pages[i],
                          pages[i + 1], pages[i + 2], pages[i + 3]);
    }
  }
  return digest_of_warp(digest);
}

// Leaves a digest of each request's pages in scratch, from which the prefill launch can tell that
// the groups it has saved still hold. One CTA of its own would take longer than the whole grid
// here.
__device__ inline void digest_tables(const Params& p, int warp) {
  const int ctas = gridDim.x * gridDim.y * gridDim.z;
#pragma unroll 1
  for (int index = warp * ctas + grid_row() * gridDim.x + blockIdx.x; index < searched_requests(p);
       index += kMathWarps * ctas) {
    reinterpret_cast<uint64_t*>(p.scratch)[index] =
        digest_of_pages(TableRow(p, index), index, max(load_coherent(p.kv_lens + index), 0));
  }
}

// Runs on the math warps, in place of their wait for the previous grid. Returns whether the step is
// this launch's.
__device__ inline bool reach_verdict(const Params& p, Shared& smem, int warp) {
  int keys;
  // The first glance only brings the entries and the code nearer.
#pragma unroll 1
  for (int glance = 0; glance < 2; ++glance) {
    if (glance) await_inputs(smem);
    keys = keys_seen_twice(p, warp);
  }
  smem.keys_seen_twice[warp] = keys;
  barrier_arrive(smem.has_glances);
  const bool leaves = leaves_step_to_prefill(p, smem);
  // The prefill launch reads the verdict as soon as it starts.
  if (warp == kMathWarps - 1) {
    if (blockIdx.x + grid_row() == 0) {
      *p.verdict = verdict_that(p, leaves);
      __threadfence();
    }
    let_next_grid_start();
  }
  return !leaves;
}

}  // namespace decode
