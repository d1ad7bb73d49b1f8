// Runs before a trtllm-gen cubin, one CTA a request, and makes true what the cubin takes for
// granted: zero counters, a scale in base 2, KV lengths, and results for rows that it will skip.
// It never lets its successor start early: the cubin may read these before it waits.
#include "prepare_params.cuh"
#include "companions/common.cuh"

// Rows without keys are a request's first ones, since causal attention is aligned at the end.
__device__ inline void finish_empty_rows(const KernelParams& p, int request, int kv_len) {
  const QueryRange query = query_range(p.q_offsets, p.max_q_len, request);
  const int empty = kv_len <= 0 ? query.length : p.causal ? query.length - kv_len : 0;
  const int64_t first = max(query.first, 0), end = min(query.first + empty, p.num_tokens);
  const int64_t chunks = p.out_token_chunks;
  for (int64_t i = first * chunks + threadIdx.x; i < end * chunks; i += blockDim.x) {
    p.out[i] = make_uint4(0, 0, 0, 0);
  }
  if (!p.stats) return;
  for (int64_t i = first * p.num_heads + threadIdx.x; i < end * p.num_heads; i += blockDim.x) {
    p.stats[i] = p.sinks ? make_float2(p.sinks[i % p.num_heads], 1) : make_float2(0, 0);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) prepare(const KernelParams p) {
  await_predecessor();
  const int request = blockIdx.x, thread = request * blockDim.x + threadIdx.x;
  for (int i = thread; i < p.num_counters; i += gridDim.x * blockDim.x) p.counters[i] = 0;
  if (p.scale && thread == 0) *p.scale_log2 = *p.scale * p.scale_factor;
  const int kv_len =
      p.kv_offsets ? p.kv_offsets[request + 1] - p.kv_offsets[request] : p.kv_lens[request];
  if (p.kv_offsets && threadIdx.x == 0) p.kv_lens[request] = kv_len;
  finish_empty_rows(p, request, kv_len);
}
