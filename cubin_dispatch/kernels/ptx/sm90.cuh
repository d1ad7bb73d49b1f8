// The instructions that sm_90 adds: dependent launch, TMA and clusters.
#pragma once
#include "ptx/sm89.cuh"

// True in one lane of a converged warp, in a way that lets the compiler keep TMA operands uniform.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

__device__ inline void store_matrices(uint32_t address, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

__device__ inline void store_matrices_transposed(uint32_t address, uint4 m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
      : "memory");
}

// Programmatic dependent launch. Both do nothing in an ordinary launch.

__device__ inline void wait_for_previous_grid() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_grid_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Barriers

__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void barrier_arrive_times(Barrier& barrier, uint32_t count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(count)
               : "memory");
}

__device__ inline void barrier_arrive_expecting(Barrier& barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// Suspends the thread for a short time at most.
__device__ inline bool barrier_try_wait(Barrier& barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p;"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
      "  selp.u32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return done;
}

// Traps after some seconds, so that warps which disagree about their work, as they do if the
// lengths change during a launch, end in an error and not a hang. It counts tries and reads no
// clock, because a clock also runs while the process is preempted or stopped.
__device__ inline void barrier_wait(Barrier& barrier, uint32_t parity) {
  constexpr uint32_t kMostTries = 1 << 20;  // a try that times out takes 4 us
#pragma unroll 1
  for (uint32_t tries = 0; !barrier_try_wait(barrier, parity); ++tries) {
    if (tries == kMostTries) trap();
  }
}

// For a warp that has no registers or time for the count. Another warp of the CTA must watch it, by
// being in barrier_wait for as long as this one is stuck.
__device__ inline void barrier_wait_watched(Barrier& barrier, uint32_t parity) {
  while (!barrier_try_wait(barrier, parity)) {
  }
}

// Like barrier_try_wait, but only looks.
__device__ inline bool barrier_has_passed(Barrier& barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p;"
      "  mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
      "  selp.u32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return done;
}

// TMA

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

struct Coordinates5 {
  int x, y, z, w, v;
};

__device__ inline void tma_load(uint32_t destination, const TensorMap& map, int4 at,
                                Barrier& barrier, uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)),
      "l"(l2_policy)
      : "memory");
}

__device__ inline void tma_load(uint32_t destination, const TensorMap& map, Coordinates5 at,
                                Barrier& barrier, uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(at.v),
      "r"(shared_address(&barrier)), "l"(l2_policy)
      : "memory");
}

__device__ inline void tma_prefetch_to_l2(const TensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}

__device__ inline void tma_prefetch_to_l2(const TensorMap& map, Coordinates5 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(at.v)
               : "memory");
}

// Moves whole 16-byte units by TMA, without a tensor map.
__device__ inline void copy_bytes_async(uint32_t destination, const void* source, uint32_t bytes,
                                        Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Lets TMA see the ordinary writes to global memory that this thread can see.
__device__ inline void fence_global_async_proxy() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Orders this thread's ordinary shared-memory accesses before later ones by wgmma and TMA. Loads
// need it too: without it, a stage can be released and refilled while they are still under way.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Clusters. A launch without them has clusters of one CTA.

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

// The two halves of that, but ordering only what fence_barrier_init has, for a warp that has other
// things to do between them. A lone CTA meets in the first: its wait would be a `bar.sync`, which
// all warps must reach at one instruction.
__device__ inline void arrive_in_cluster() {
  if (cluster_size() == 1) return __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ inline void wait_for_cluster() {
  if (cluster_size() > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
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

// Completes 16 expected bytes of a barrier. Both addresses come from address_at.
__device__ inline void send_four(uint32_t destination, float4 values, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(destination),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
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
