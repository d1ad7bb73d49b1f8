// Merges attention results over disjoint sets of keys, by their LSEs.
// Bound by memory bandwidth. A few neighbouring lanes take one head of one token.
// The result may overwrite the first part. It must build for sm_80 and for all that came later.
#include "common/softmax.cuh"
#include "generated/merge_params.cuh"
#if __CUDA_ARCH__ >= 900
#include "ptx/sm90.cuh"
#endif

namespace merge {

constexpr DType kType = DType::DTYPE;
constexpr int kThreads = THREADS, kRowLanes = ROW_LANES;
constexpr int kLaneColumns = 8;  // 16 bytes

struct Part {
  float lse;
  float4 pairs;  // as loaded: each word holds two values
};

__device__ Part load_part(const Params& p, const uint8_t* values, const float* lse) {
  return {__int_as_float(load_coherent(reinterpret_cast<const int32_t*>(lse))) * p.inverse_lse_unit,
          load_coherent(reinterpret_cast<const float4*>(values))};
}

__device__ float4 widen(float first_pair, float second_pair) {
  const float2 first = unpack_pair<kType>(__float_as_uint(first_pair));
  const float2 second = unpack_pair<kType>(__float_as_uint(second_pair));
  return {first.x, first.y, second.x, second.y};
}

struct Merged {
  Partial low, high;

  __device__ void add(const Part& part) {
    if (part.lse == minus_infinity()) return;  // an empty part's values may be anything
    const Partial lows[] = {{part.lse, 1, widen(part.pairs.x, part.pairs.y)}};
    const Partial highs[] = {{part.lse, 1, widen(part.pairs.z, part.pairs.w)}};
    low.merge(lows);
    high.merge(highs);
  }

  __device__ uint4 packed() const {
    const float4 a = low.normalised(1), b = high.normalised(1);
    return {pack_pair<kType>(a.x, a.y), pack_pair<kType>(a.z, a.w), pack_pair<kType>(b.x, b.y),
            pack_pair<kType>(b.z, b.w)};
  }
};

__device__ Merged merge_columns(const Params& p, int token, int head, int column) {
  Merged merged;
  if (p.num_parts == 0) return merged;
  const Part first =
      load_part(p, p.first + token * p.first_token_bytes + head * p.first_head_bytes + 2 * column,
                p.first_lse + token * p.first_lse_token_stride + head * p.first_lse_head_stride);
  const uint8_t* values =
      p.rest + token * p.rest_token_bytes + head * p.rest_head_bytes + 2 * column;
  const float* lse = p.rest_lse + token * p.rest_lse_token_stride + head * p.rest_lse_head_stride;
  for (int part = 0; part < p.num_parts - 1; ++part) {
    merged.add(
        load_part(p, values + part * p.rest_part_bytes, lse + part * p.rest_lse_part_stride));
  }
  merged.add(first);  // last, so that its load overlaps the others
  return merged;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const uint32_t row = blockIdx.x * (kThreads / kRowLanes) + threadIdx.x / kRowLanes;
  const int token = row / p.num_heads, head = row % p.num_heads, lane = threadIdx.x % kRowLanes;
#if __CUDA_ARCH__ >= 900
  wait_for_previous_grid();
#endif
  const bool is_merged = token < p.num_q_tokens && (!p.token_mask || p.token_mask[token]);

  float lse = 0;
  const int width = is_merged ? p.head_dim_v : 0;
  for (int column = lane * kLaneColumns; column < width; column += kRowLanes * kLaneColumns) {
    const Merged merged = merge_columns(p, token, head, column);
    const int64_t element = token * p.out_token_stride + head * p.out_head_stride + column;
    static_cast<uint4*>(p.out)[element / kLaneColumns] = merged.packed();
    lse = merged.low.lse() * p.lse_unit;
  }
  __syncwarp();  // every lane has read the LSE that this may overwrite
  if (is_merged && lane == 0) p.lse[token * p.lse_token_stride + head * p.lse_head_stride] = lse;
}

}  // namespace merge
