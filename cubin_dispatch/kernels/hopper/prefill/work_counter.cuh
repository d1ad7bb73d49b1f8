// Hands out work tiles to clusters, and counts what they have finished, in scratch memory that may
// hold anything at launch.
//
// CTA 0 zeroes the counters and flags them ready, which assumes that it is among the first to
// start; where that fails, the others' wait traps. The last CTA to leave clears the flags.
#pragma once
#include "common/ready_flag.cuh"
#include "hopper/prefill/scratch.cuh"

namespace prefill {

constexpr int kByOwner = 1, kByOther = 2;

class WorkCounter {
 public:
  __device__ explicit WorkCounter(const Params& p) : scratch(scratch_of(p)) {}

  // Runs on one whole warp.
  __device__ void open(bool has_claims) const {
    for (int i = lane_index(); has_claims && i < kMostClusters; i += 32) scratch.claims[i] = 0;
    __syncwarp();
    if (lane_index() > 0) return;
    for (uint64_t& count : scratch.fetches) count = ready_value() << 32;
    scratch.ctas_done = scratch.pieces_done = 0;
    store_release(&scratch.counters_flag, ready_value());
  }

  // Comes before any of the following.
  __device__ void await_opening() const { await_flag(&scratch.counters_flag); }

  // A counter's upper half names the launch. Two launches that shared it, through one workspace
  // on two streams, would each skip the other's indices and leave those rows unwritten.
  __device__ int fetch(int kind) const {
    const uint64_t fetched =
        atomicAdd(reinterpret_cast<unsigned long long*>(&scratch.fetches[kind]), 1);
    if (fetched >> 32 != static_cast<uint32_t>(ready_value())) trap();
    return static_cast<int>(fetched);
  }

  // Says who does a cluster's first work. Each of the cluster's own CTAs may claim it.
  __device__ bool claim(int cluster, int by) const {
    const int earlier = atomicCAS(&scratch.claims[cluster], 0, by);
    return earlier == 0 || (earlier == kByOwner && by == kByOwner);
  }

  __device__ bool is_open(int cluster) const { return !load_coherent(&scratch.claims[cluster]); }

  __device__ void leave() const {
    if (atomicAdd(&scratch.ctas_done, 1) == gridDim.x - 1) {
      scratch.counters_flag = scratch.prefixes_flag = 0;
    }
  }

  // Publishes this CTA's records, and waits for everyone's.
  __device__ void exchange_pieces(uint32_t mine, uint32_t all) const {
    if (mine > 0) add_release(&scratch.pieces_done, mine);
    await_value(&scratch.pieces_done, all);
  }

 private:
  Scratch& scratch;
};

}  // namespace prefill
