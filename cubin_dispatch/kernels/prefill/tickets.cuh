// Hands out consecutive work numbers to clusters, through scratch memory that may hold anything.
//
// Cluster i starts with ticket i. Number 0, which the GPU starts first, sets the counter for the
// rest and marks it ready. Every cluster stops at its first ticket beyond the work, so the one that
// draws the very last ticket knows it, and wipes the mark.
#pragma once
#include "cluster.cuh"
#include "mark.cuh"

__device__ inline int num_clusters() { return gridDim.x >> (cluster_size() - 1); }
__device__ inline int first_ticket() { return blockIdx.x >> (cluster_size() - 1); }

class Tickets {
 public:
  // One thread of each cluster uses this.
  __device__ explicit Tickets(const KernelParams& p)
      : mark(reinterpret_cast<uint64_t*>(p.scratch)), counter(reinterpret_cast<int*>(mark + 1)) {}

  __device__ void open() const {
    *counter = num_clusters();
    store_release(mark, kRecordReady);
  }

  __device__ int draw(bool is_first_draw) const {
    if (is_first_draw) await_mark(mark);
    return atomicAdd(counter, 1);
  }

  // Each ticket that is work leads to one more draw.
  __device__ void close_after(int ticket, int amount_of_work) const {
    if (amount_of_work > 0 && ticket == num_clusters() + amount_of_work - 1) *mark = 0;
  }

 private:
  uint64_t* mark;
  int* counter;
};
