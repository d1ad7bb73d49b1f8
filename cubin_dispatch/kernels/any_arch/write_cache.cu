// Writes new tokens' K and V, or MLA's latent and rotary parts, to their rows of a paged cache.
// Bound by memory bandwidth, or in decode by latency. A thread moves 8 values of one head.
// A token is skipped if any index on the way to its row is out of range.
// Every family compiles this file, so it must build for sm_80 and for all that came later.
#include "generated/write_cache_params.cuh"
#include "ptx/fp8.cuh"
#include "ptx/sm80.cuh"
#if __CUDA_ARCH__ >= 900
#include "ptx/sm90.cuh"
#endif

namespace write_cache {

constexpr int kThreads = THREADS;
constexpr int kChunkValues = 8;
constexpr uint32_t kNone = 1u << 31;  // no count in the params is larger

// K or V. The params have each of these twice.
struct Part {
  const uint8_t* source;
  int64_t source_token_bytes, source_head_bytes;
  uint8_t* pool;
  int64_t page_bytes, head_bytes, token_bytes;
  const float* scale_tensor;
  int32_t scale_stride;
  float scale;
  DType source_dtype, pool_dtype;
  int32_t converts;  // otherwise the bits are copied
  uint32_t row_chunks;
};

#define PART_OF(p, x)                                                                              \
  Part {                                                                                           \
    p.x##_source, p.x##_source_token_bytes, p.x##_source_head_bytes, p.x##_pool, p.x##_page_bytes, \
        p.x##_head_bytes, p.x##_token_bytes, p.x##_scale_tensor, p.x##_scale_stride, p.x##_scale,  \
        p.x##_source_dtype, p.x##_pool_dtype, p.x##_converts, p.x##_row_chunks                     \
  }

// kNone for a negative index, and for one that 32 bits would wrap around into range.
__device__ inline uint32_t read_index(const void* indices, DType dtype, uint32_t at) {
  const uint64_t index = dtype == DType::kInt64 ? static_cast<const int64_t*>(indices)[at]
                                                : static_cast<const int32_t*>(indices)[at];
  return index < kNone ? index : kNone;
}

struct Place {
  uint32_t page, row;
};

__device__ inline Place place_of(const Params& p, uint32_t token) {
  const uint32_t position = read_index(p.positions, p.positions_dtype, token);
  const Place place = {position / p.tokens_per_page, position % p.tokens_per_page};
  if (!p.requests) return position == kNone ? Place{kNone} : place;

  const uint32_t request = read_index(p.requests, p.requests_dtype, token);
  if (position == kNone || request >= p.num_requests) return {kNone};
  const uint32_t entry = read_index(p.page_offsets, p.page_offsets_dtype, request) + place.page;
  const uint32_t end = read_index(p.page_offsets, p.page_offsets_dtype, request + 1);
  if (end == kNone || entry >= min(end, p.table_width)) return {kNone};
  return {read_index(p.page_table, p.page_table_dtype, entry), place.row};
}

// Eight 8-bit values fill only the first two words.
__device__ inline uint4 load_chunk(const uint8_t* row, DType dtype, uint32_t chunk) {
  float4 words = {};
  if (element_bytes(dtype) == 2) {
    words = load_coherent(reinterpret_cast<const float4*>(row) + chunk);
  } else {
    const float2 half = load_coherent(reinterpret_cast<const float2*>(row) + chunk);
    words.x = half.x, words.y = half.y;
  }
  return {__float_as_uint(words.x), __float_as_uint(words.y), __float_as_uint(words.z),
          __float_as_uint(words.w)};
}

template <DType kType>
__device__ inline uint4 rounded(const float2 (&pairs)[kChunkValues / 2]) {
  if constexpr (element_bytes(kType) == 2) {
    const auto word = [&](int i) { return pack_pair<kType>(pairs[i].x, pairs[i].y); };
    return {word(0), word(1), word(2), word(3)};
  } else {
    const auto half = [&](int i) { return round_pair_to_fp8<kType>(pairs[i].x, pairs[i].y); };
    return {half(0) | half(1) << 16, half(2) | half(3) << 16};
  }
}

// Multiplying by the scale's reciprocal would round some values to the other neighbour.
__device__ inline uint4 converted(uint4 chunk, DType from, DType to, float scale) {
  const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  float2 pairs[kChunkValues / 2];
#pragma unroll
  for (int i = 0; i < kChunkValues / 2; ++i) {
    const float2 pair = from == DType::kBf16 ? unpack_pair<DType::kBf16>(words[i])
                                             : unpack_pair<DType::kFp16>(words[i]);
    pairs[i] = {pair.x / scale, pair.y / scale};
  }
  if (to == DType::kE4m3) return rounded<DType::kE4m3>(pairs);
  if (to == DType::kE5m2) return rounded<DType::kE5m2>(pairs);
  return to == DType::kBf16 ? rounded<DType::kBf16>(pairs) : rounded<DType::kFp16>(pairs);
}

__device__ inline void write_chunk(const Params& p, const Part& part, uint32_t block) {
  const uint32_t index = block * kThreads + threadIdx.x;
  const uint32_t source_row = index / part.row_chunks, chunk = index % part.row_chunks;
  const uint32_t token = source_row / p.num_heads, head = source_row % p.num_heads;
#if __CUDA_ARCH__ >= 900
  wait_for_previous_grid();
#endif
  // Attention comes next, and can prefetch meanwhile. Some of NVIDIA's kernels read too early.
#if __CUDA_ARCH__ == 900
  let_next_grid_start();
#endif
  if (token >= p.num_tokens) return;

  // These loads come first, so that they overlap those of the indices.
  uint4 values =
      load_chunk(part.source + token * part.source_token_bytes + head * part.source_head_bytes,
                 part.source_dtype, chunk);
  const float scale = part.scale_tensor ? part.scale_tensor[head * part.scale_stride] : part.scale;
  const Place place = place_of(p, token);
  if (place.page >= p.num_pages) return;

  if (part.converts) values = converted(values, part.source_dtype, part.pool_dtype, scale);
  uint8_t* row = part.pool + place.page * part.page_bytes + head * part.head_bytes +
                 place.row * part.token_bytes;
  if (element_bytes(part.pool_dtype) == 2) {
    reinterpret_cast<uint4*>(row)[chunk] = values;
  } else {
    reinterpret_cast<uint2*>(row)[chunk] = {values.x, values.y};
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    write_cache(const __grid_constant__ Params p) {
  if (blockIdx.x < p.k_blocks) {
    write_chunk(p, PART_OF(p, k), blockIdx.x);
  } else {
    write_chunk(p, PART_OF(p, v), blockIdx.x - p.k_blocks);
  }
}

}  // namespace write_cache
