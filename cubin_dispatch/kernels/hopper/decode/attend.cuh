// One step of a math warp: kSliceTokens keys against its query rows.
//
// The products are taken transposed, S^T = K Q^T and O^T = V^T P^T, so that the few query rows sit
// on mma's narrow axis. Of each 16x8 block a thread then has keys (or output columns) lane / 4 and
// lane / 4 + 8, and rows 2 * (lane % 4) and the next: element e is key half e / 2, row e % 2.
#pragma once
#include "common/softmax.cuh"
#include "hopper/decode/query.cuh"

namespace decode {

struct Accumulator {
  float out[kRowBlocks][kDimBlocks][4] = {};
  float sum[kRowBlocks][2] = {};  // over this thread's keys alone
  float max[kRowBlocks][2];       // over the warp's

  __device__ Accumulator() {
#pragma unroll
    for (auto& pair : max) pair[0] = pair[1] = kLowestLogit;
  }

  __device__ static int column_of(int dim_block, int element) {
    const int quad = lane_index() / 4;
    return dim_block * 16 + (kKvIsFp8 ? 2 * quad + element / 2 : quad + element / 2 * 8);
  }
};

using Logits = float[kRowBlocks][kKeyBlocks][4];

// Where this lane points ldmatrix, to fetch 16 keys by 32 bytes.
__device__ inline uint32_t matrix_address(uint32_t slice, int key_block, int byte) {
  const int lane = lane_index();
  return slice + key_block * 16 * Tile::kPanelBytes +
         Tile::offset_of(lane % 16, byte + lane / 16 * 16);
}

__device__ inline void multiply_keys(Logits& logits, const Query& query, uint32_t k_slice) {
  // A lone chain of dependent mma instructions would leave the tensor core mostly idle. The rows
  // have no say, so that one row gets the same bits from the kernels for 8 and for 16.
  constexpr int kChains = kKeyBlocks == 1 ? 2 : 1;
  Logits chains[kChains] = {};
  const auto multiply = [&](int key_block, int dim_block, uint4 keys) {
#pragma unroll
    for (int rows = 0; rows < kRowBlocks; ++rows) {
      mma_16x8x16<kMathType>(chains[dim_block % kChains][rows][key_block], keys,
                             query.fragments[rows][dim_block]);
    }
  };
#pragma unroll
  for (int step = 0; step < kWarpRowBytes / 32; ++step) {
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      const uint4 m = load_matrices(matrix_address(k_slice, block, step * 32));
      if constexpr (kKvIsFp8) {
        const uint2 x = widen<kKvType>(m.x), y = widen<kKvType>(m.y);
        const uint2 z = widen<kKvType>(m.z), w = widen<kKvType>(m.w);
        multiply(block, 2 * step, {x.x, y.x, x.y, y.y});
        multiply(block, 2 * step + 1, {z.x, w.x, z.y, w.y});
      } else {
        multiply(block, step, m);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRowBlocks * kKeyBlocks * 4; ++i) {
    const int rows = i / (kKeyBlocks * 4), block = i / 4 % kKeyBlocks, e = i % 4;
    float product = chains[0][rows][block][e];
    if constexpr (kChains == 2) product += chains[kChains - 1][rows][block][e];
    // Rounded here: fused into the subtraction of the maximum, its error would reach the exponent.
    logits[rows][block][e] = __fmul_rn(product, query.logit_scale[rows][e % 2]);
  }
}

__device__ inline uint8_t* slice_of(Tile& tile, int slice) {
  return tile
      .bytes[first_column_of_warp() * kKvElementBytes / Tile::kPanelBytes][slice * kSliceTokens];
}

// Sums the logits over the warps' columns, in one order, so that all warps get the same weights.
// Each leaves its own in its part of K, which it has finished with.
__device__ inline void sum_over_warps(Logits& logits, Tile& keys) {
  using Part = float4[kSliceTokens * kWarpRowBytes / 512][32];
  static_assert(sizeof(Part) >= 32 * sizeof(Logits));
  Part* parts = reinterpret_cast<Part*>(&keys);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kRowBlocks * kKeyBlocks; ++i) {
    const float (&four)[4] = logits[i / kKeyBlocks][i % kKeyBlocks];
    parts[threadIdx.x / 32][i][lane_index()] = {four[0], four[1], four[2], four[3]};
  }
  fence_async_proxy();  // TMA writes here next
  sync_math_warps();
#pragma unroll
  for (int i = 0; i < kRowBlocks * kKeyBlocks; ++i) {
    float (&four)[4] = logits[i / kKeyBlocks][i % kKeyBlocks];
#pragma unroll
    for (int warp = 0; warp < kMathWarps; ++warp) {
      const float4 part = parts[warp][i][lane_index()];
      const float terms[] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int e = 0; e < 4; ++e) four[e] = warp ? four[e] + terms[e] : terms[e];
    }
  }
}

// Calls visit(logit, row block, row of the pair, key within the slice).
template <class Visit>
__device__ inline void for_each_logit(Logits& logits, Visit visit) {
#pragma unroll
  for (int i = 0; i < kRowBlocks * kKeyBlocks * 4; ++i) {
    const int rows = i / (kKeyBlocks * 4), block = i / 4 % kKeyBlocks, e = i % 4;
    visit(logits[rows][block][e], rows, e % 2, block * 16 + e / 2 * 8 + lane_index() / 4);
  }
}

__device__ inline void add_alibi(const Params& p, const WarpAssignment& assigned,
                                 const Request& request, int first_key, Logits& logits) {
  const QueryRow mine(p, assigned, threadIdx.x % kWarpRows);
  const int num_heads = (gridDim.y << p.heads_per_cta_log2) * p.group_size;
  const float slope = alibi_slope_log2(p, mine.head, num_heads);
  const float distance = first_key - request.position_of(mine.token);
  float slopes[kRowBlocks][2], distances[kRowBlocks][2];
#pragma unroll
  for (int row = 0; row < 2 * kRowBlocks; ++row) {
    const int lane = row / 2 * 8 + threadIdx.x % 4 * 2 + row % 2;
    slopes[row / 2][row % 2] = __shfl_sync(kAllLanes, slope, lane);
    distances[row / 2][row % 2] = __shfl_sync(kAllLanes, distance, lane);
  }
  for_each_logit(logits, [&](float& logit, int rows, int i, int key) {
    logit = fmaf(slopes[rows][i], distances[rows][i] + key, logit);
  });
}

// Turns logits into weights relative to the running maximum.
__device__ inline void update_softmax(Accumulator& acc, Logits& logits) {
  // A new maximum soon becomes rare, and one vote is far cheaper than shuffling and rescaling.
  bool exceeded = false;
  for_each_logit(logits,
                 [&](float logit, int rows, int i, int) { exceeded |= logit > acc.max[rows][i]; });
  if (__any_sync(kAllLanes, exceeded)) {
#pragma unroll
    for (int row = 0; row < 2 * kRowBlocks; ++row) {
      const int rows = row / 2, i = row % 2;
      float top = acc.max[rows][i];
#pragma unroll
      for (const auto& block : logits[rows]) top = fmaxf(top, fmaxf(block[i], block[i + 2]));
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) {
        top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, lanes));
      }
      const float rescale = fast_exp2(acc.max[rows][i] - top);
      acc.max[rows][i] = top;
      acc.sum[rows][i] *= rescale;
#pragma unroll
      for (auto& block : acc.out[rows]) {
        block[i] *= rescale;
        block[i + 2] *= rescale;
      }
    }
  }
  for_each_logit(logits, [&](float& logit, int rows, int i, int) {
    logit = fast_exp2(logit - acc.max[rows][i]);
    acc.sum[rows][i] += logit;
  });
}

// `live` counts from the slice's first key. Values outside it are cleared, because a zero weight
// would not cancel a NaN.
__device__ inline void multiply_values(Accumulator& acc, const Logits& weights, uint32_t v_slice,
                                       KeyRange live) {
  const auto keep_bits = [&](int key) {
    return (live.contains(key) ? 0xffffu : 0) | (live.contains(key + 1) ? 0xffff0000u : 0);
  };
#pragma unroll
  for (int block = 0; block < kKeyBlocks; ++block) {
    uint2 operands[kRowBlocks];
#pragma unroll
    for (int rows = 0; rows < kRowBlocks; ++rows) {
      const float (&w)[4] = weights[rows][block];
      operands[rows] = {transpose_matrix(pack_pair<kMathType>(w[0], w[1])),
                        transpose_matrix(pack_pair<kMathType>(w[2], w[3]))};
    }
    const int key = block * 16 + threadIdx.x % 4 * 2;
    const uint32_t keep_early = keep_bits(key), keep_late = keep_bits(key + 8);
    const auto multiply = [&](int dim_block, uint4 values) {
#pragma unroll
      for (int rows = 0; rows < kRowBlocks; ++rows) {
        mma_16x8x16<kMathType>(acc.out[rows][dim_block], values, operands[rows]);
      }
    };
#pragma unroll
    for (int step = 0; step < kWarpRowBytes / 32; ++step) {
      uint4 m = load_matrices_transposed(matrix_address(v_slice, block, step * 32));
      m = {m.x & keep_early, m.y & keep_late, m.z & keep_early, m.w & keep_late};
      if constexpr (kKvIsFp8) {
        // A register holds two keys by two columns; mma wants each column's keys side by side.
        const auto split = [](uint32_t four) {
          return widen<kKvType>(__byte_perm(four, 0, 0x3120));
        };
        const uint2 x = split(m.x), y = split(m.y), z = split(m.z), w = split(m.w);
        multiply(2 * step, {x.x, x.y, y.x, y.y});
        multiply(2 * step + 1, {z.x, z.y, w.x, w.y});
      } else {
        multiply(step, {m.x, m.z, m.y, m.w});
      }
    }
  }
}

__device__ inline void attend_slice(const Params& p, const WarpAssignment& assigned,
                                    const Request& request, const Query& query,
                                    KvStage<Tile>& stage, int slice, int first_key,
                                    Accumulator& acc) {
  const KeyRange live = keys_seen_by_any(p, request);
  if (!live.overlaps(first_key, kSliceTokens)) return;

  Logits logits;
  multiply_keys(logits, query, shared_address(slice_of(stage.k, slice)));
  if constexpr (kSplitsColumns) sum_over_warps(logits, stage.k);
  if (p.soft_cap > 0) {
    const float cap = p.soft_cap * kLog2E, inverse = fast_reciprocal(cap);
    for_each_logit(logits,
                   [&](float& logit, int, int, int) { logit = cap_logit(logit, cap, inverse); });
  }
  if (p.alibi) add_alibi(p, assigned, request, first_key, logits);
  if (!keys_seen_by_all(p, request).covers(first_key, kSliceTokens)) {
    // One lane works out each row's mask, so nothing is held in registers for this rare case.
    const int token = min(QueryRow(p, assigned, threadIdx.x % kWarpRows).token, request.q_len - 1);
    const uint64_t mine = visible_keys(p, request, token, first_key);
    uint64_t visible[kRowBlocks][2];
#pragma unroll
    for (int row = 0; row < 2 * kRowBlocks; ++row) {
      visible[row / 2][row % 2] =
          __shfl_sync(kAllLanes, mine, row / 2 * 8 + threadIdx.x % 4 * 2 + row % 2);
    }
    for_each_logit(logits, [&](float& logit, int rows, int i, int key) {
      if (!(visible[rows][i] >> key & 1)) logit = minus_infinity();
    });
  }
  update_softmax(acc, logits);
  multiply_values(acc, logits, shared_address(slice_of(stage.v, slice)),
                  {live.begin - first_key, live.end - first_key});
}

}  // namespace decode
