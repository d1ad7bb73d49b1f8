// Instructions between the CTAs of a cluster. A launch without clusters has clusters of one.
#pragma once
#include "ptx.cuh"

__device__ inline int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of the cluster's CTA number `cta`.
__device__ inline uint32_t address_at(int cta, const void* mine) {
  uint32_t theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(shared_address(mine)), "r"(cta));
  return theirs;
}

__device__ inline void barrier_arrive_at(int cta, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_at(cta, &barrier))
               : "memory");
}

// Completes four expected bytes of that CTA's barrier.
__device__ inline void send_to(int cta, int& destination, int value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %1, [%2];" ::"r"(
                   address_at(cta, &destination)),
               "r"(value), "r"(address_at(cta, &barrier))
               : "memory");
}

// Writes the same place, and signals the same barrier, in both CTAs of a cluster of two.
__device__ inline void tma_load_for_pair(uint32_t destination, const TensorMap& map, int4 at,
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)),
      "h"(uint16_t{0b11})
      : "memory");
}

__device__ inline void tma_load_for_pair(uint32_t destination, const TensorMap& map,
                                         Coordinates5 at, Barrier& barrier, uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(
          destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(at.v),
      "r"(shared_address(&barrier)), "h"(uint16_t{0b11}), "l"(l2_policy)
      : "memory");
}
