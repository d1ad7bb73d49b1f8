// Instructions that sm_80 and later have, one named function each. All inline assembly is in this
// folder, in the file of the first architecture that has it.
#pragma once
#include "generated/types.cuh"

constexpr uint32_t kAllLanes = 0xffffffffu;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Ends the launch with an error. `trap` gives the same machine instruction, but the compiler joins
// all uses of it in one block, and then spills in kernels whose warps differ in registers.
__device__ inline void trap() { asm volatile("brkpt;"); }

// Differs from one launch of a context to the next, but not between replays of a graph.
__device__ inline uint32_t grid_id() {
  uint64_t id;
  asm("mov.u64 %0, %%gridid;" : "=l"(id));
  return id;
}

// threadIdx.x, read anew at each use.
__device__ inline uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The swizzle of TMA and wgmma goes by address, so the alignment matters.
template <class Shared>
__device__ inline Shared& dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  if (shared_address(bytes) % alignof(Shared) != 0) trap();
  return reinterpret_cast<Shared&>(bytes);
}

// The same memory, for code that needs its address in a uniform register. The compiler would
// otherwise reuse a copy that divergent code has left in an ordinary one.
template <class Shared>
__device__ inline Shared& fresh_dynamic_shared() {
  uint32_t address;
  asm volatile("mov.u32 %0, bytes;" : "=r"(address));
  void* pointer = __cvta_shared_to_generic(address);
  return *static_cast<Shared*>(__builtin_assume_aligned(pointer, alignof(Shared)));
}

__device__ constexpr int element_bytes(DType type) {
  return type == DType::kBf16 || type == DType::kFp16 ? 2 : 1;
}

// Barriers

// A barrier that tells all its threads whether any one's `condition` holds.
template <int kId, int kThreads>
__device__ inline bool sync_threads_any(bool condition) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p;"
      "  setp.ne.b32 p, %1, 0;"
      "  bar.red.or.pred p, %2, %3, p;"
      "  selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(condition ? 1 : 0), "n"(kId), "n"(kThreads)
      : "memory");
  return any;
}

struct alignas(8) Barrier {
  uint64_t state;
};

__device__ inline void barrier_init(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

__device__ inline void barrier_invalidate(Barrier& barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

__device__ inline void barrier_arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Counts as one arrival, once this thread's copy_16_async calls have landed. The form
// that does not count is valid too, but compute-sanitizer's synccheck takes it for an error.
__device__ inline void barrier_arrive_after_copies(Barrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

// Has no branch, so it may stand between wgmma instructions.
__device__ inline void barrier_arrive_if(bool condition, Barrier& barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          shared_address(&barrier)),
      "r"(condition ? 1 : 0)
      : "memory");
}

template <int kThreads>
__device__ inline void sync_threads_on(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ inline void arrive_on(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kId, int kThreads>
__device__ inline void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// Global memory. These bypass L1, so they never see or leave a stale line.

__device__ inline int32_t load_coherent(const int32_t* address) {
  int32_t value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline uint64_t load_coherent(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.global.cg.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline uint2 load_coherent(const uint2* address) {
  uint2 value;
  asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "l"(address)
               : "memory");
  return value;
}

__device__ inline uint4 load_coherent(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

__device__ inline float2 load_coherent(const float2* address) {
  float2 value;
  asm volatile("ld.global.cg.v2.f32 {%0, %1}, [%2];"
               : "=f"(value.x), "=f"(value.y)
               : "l"(address)
               : "memory");
  return value;
}

__device__ inline float4 load_coherent(const float4* address) {
  float4 value;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

// Goes through L1 unless `is_coherent`. It has no branch.
__device__ inline int32_t load_coherent_if(bool is_coherent, const int32_t* address) {
  int32_t value;
  asm volatile(
      "{ .reg .pred p;"
      "  setp.ne.s32 p, %2, 0;"
      "  @p ld.global.cg.s32 %0, [%1];"
      "  @!p ld.global.ca.s32 %0, [%1]; }"
      : "=r"(value)
      : "l"(address), "r"(int{is_coherent})
      : "memory");
  return value;
}

__device__ inline void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline uint64_t load_acquire(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline uint32_t load_acquire(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline void add_release(uint32_t* address, uint32_t value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ inline void store_release(uint64_t* address, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

__device__ inline void store_global(void* address, uint4 value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// Zero if `condition` is false. It has no branch, so that it can be scheduled among products.
__device__ inline uint32_t load_if(bool condition, const void* address) {
  uint32_t value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(condition ? 1 : 0));
  return value;
}

// Likewise. Several threads may set one flag.
__device__ inline void set_shared_if(bool condition, uint32_t& flag) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.volatile.shared.b32 [%0], 1; }" ::"r"(
                   shared_address(&flag)),
               "r"(condition ? 1 : 0)
               : "memory");
}

// NVRTC would group a plain load with its neighbours in more than one way.
__device__ inline float4 load_four_shared(const float* from) {
  float4 four;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(shared_address(from))
               : "memory");
  return four;
}

// Asynchronous copies

__device__ inline uint64_t l2_evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline uint64_t l2_evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Writes zeros, and reads nothing, when `valid` is false.
__device__ inline void copy_16_async(uint32_t destination, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Warp-level matrices

__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

__device__ inline uint4 load_matrices_transposed(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

__device__ inline uint32_t transpose_matrix(uint32_t matrix) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

// c[16x8] += a[16x16] b[16x8]
template <DType kType>
__device__ inline void mma_16x8x16(float (&c)[4], uint4 a, uint2 b) {
  if constexpr (kType == DType::kBf16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
}

// Closes a group of this thread's copy_16_async calls, which may be empty.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLatest>
__device__ inline void wait_for_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

// Arithmetic

// Bytes 0 and 2, or 1 and 3, each sign-extended to 16 bits.
template <bool kOdd>
__device__ inline uint32_t extend_bytes(uint32_t four) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "n"(kOdd ? 0xb391 : 0xa280));
  return pair;
}

__device__ inline uint32_t multiply_fp16_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds two floats into one register, `low` at the lower address. See sm89.cuh for e4m3.
template <DType kType>
__device__ inline uint32_t pack_pair(float low, float high) {
  static_assert(element_bytes(kType) == 2);
  uint32_t pair;
  if constexpr (kType == DType::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The reverse of pack_pair; exact.
template <DType kType>
__device__ inline float2 unpack_pair(uint32_t pair) {
  if constexpr (kType == DType::kBf16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    float2 values;
    asm("{ .reg .b16 low, high;"
        "  mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low;"
        "  cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
}
