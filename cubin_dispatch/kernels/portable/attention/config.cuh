// The attention kernel's shape, which the build sets, and its shared memory.
#pragma once
#include "common/fragment.cuh"
#include "common/kv_tile.cuh"
#include "portable/schedule.cuh"
#include "ptx/sm80.cuh"

namespace portable {

constexpr bool kKvIs8Bit = element_bytes(DType::KV_DTYPE) == 1;  // either type, by the params
constexpr DType kMathType = kKvIs8Bit ? DType::kFp16 : DType::KV_DTYPE;
constexpr int kKvBytes = kKvIs8Bit ? 1 : 2;
constexpr int kHeadDim = HEAD_DIM, kValueDim = VALUE_DIM;
constexpr bool kValueIsInKey = VALUE_IN_KEY;  // MLA

// The warps divide a tile's query rows, its keys, and the columns of K and V.
constexpr int kRowWarps = ROW_WARPS, kKeyWarps = KEY_WARPS, kColumnWarps = COLUMN_WARPS;
constexpr int kWarps = kRowWarps * kKeyWarps * kColumnWarps, kThreads = 32 * kWarps;
constexpr int kRowBlocks = WARP_ROWS / 16, kWarpRows = WARP_ROWS, kWarpKeys = WARP_KEYS;
constexpr int kTileRows = kRowWarps * kWarpRows, kTileKeys = kKeyWarps * kWarpKeys;
// A warp's share of the columns, in blocks of 16.
constexpr int kKeyDimBlocks = kHeadDim / 16 / kColumnWarps;
constexpr int kValueDimBlocks = kValueDim / 16 / kColumnWarps;
// With one stage, V arrives during the products with K, and the next K during those with V.
constexpr int kStages = KV_STAGES;
constexpr int kSharedQueryBlocks = SHARED_QUERY_BLOCKS;  // the others stay in registers

// Full tiles are bound by the number of instructions, so their plain ones get a loop of their own.
constexpr bool kHasPlainLoop = kTileRows > 16 && !kValueIsInKey;
// How far the copies are ahead of the products. With one stage, only those of K are.
constexpr int kTilesAhead = kStages > 1 ? kStages - 1 : 1, kLeadKeys = (kStages - 1) * kTileKeys;

using KeyTile = KvTile<kTileKeys, kHeadDim * kKvBytes>;
using ValueTile = KvTile<kTileKeys, (kValueIsInKey ? kHeadDim : kValueDim) * kKvBytes>;
constexpr int kValueOffset = kValueIsInKey ? 0 : sizeof(KeyTile);
constexpr int kStageBytes = kValueOffset + sizeof(ValueTile);

using Logits = float[kRowBlocks][kWarpKeys / 8][4];
using Weights = uint4[kWarpKeys / 16][kRowBlocks];
using Output = float[kRowBlocks][2 * kValueDimBlocks][4];

// What follows from threadIdx.x itself would be kept in registers, which a full tile lacks.
__device__ inline uint32_t thread_index() {
  return kTileRows > 16 ? fresh_thread_index() : threadIdx.x;
}

__device__ inline int column_warp(uint32_t thread) { return thread / 32 % kColumnWarps; }
__device__ inline int key_warp(uint32_t thread) { return thread / 32 / kColumnWarps % kKeyWarps; }
__device__ inline int row_warp(uint32_t thread) {
  return kRowWarps == 1 ? 0 : thread / (32 * kColumnWarps * kKeyWarps);
}

// The first column of a warp's block. Column warps take turns, 32 bytes at a time.
__device__ inline int first_column_of_block(uint32_t thread, int block) {
  constexpr int kRun = 2 / kKvBytes;
  return 16 * ((block / kRun * kColumnWarps + column_warp(thread)) * kRun + block % kRun);
}

// One head of K or of V, or a part of MLA's rows, for one request.
struct Pool {
  const uint8_t* rows;
  const int32_t* table;  // unused if the keys are unpaged
  int64_t page_bytes, token_bytes;
};

// A tile of query rows over one split of their keys. It stays in shared memory, to spare registers.
struct Work {
  Pool pools[2];
  int64_t mask_bit, mask_pitch;  // the request's first, and from one token to the next
  Request request;
  KeyRange keys;         // others are not read
  KeyRange seen_by_all;  // these need no masking
  KeyRange plain_tiles;  // the first keys of those that need neither masks nor the general loader
  int kv_head, first_row, num_rows;
  int splits, first_record;  // the record of the request's first token and head, for this split
  int prefix_len;
  int exists;
  uint32_t met_bad_page;
  // Whatever follows from the params themselves would be worked out once, and kept in registers.
  int num_heads, has_cap_or_bias;
  float soft_cap;
};

struct alignas(8 * kRowBlocks) RowScales {
  float of[2 * kRowBlocks];

  __device__ static RowScales all(float scale) {
    RowScales scales;
#pragma unroll
    for (float& each : scales.of) each = scale;
    return scales;
  }
};

struct Shared {
  alignas(1024) uint8_t stages[kStages][kStageBytes];
#if SHARED_QUERY_BLOCKS
  uint4 query[kSharedQueryBlocks * kRowBlocks][kThreads];
#endif
#if COLUMN_WARPS > 1
  float4 logits[kRowBlocks * kWarpKeys / 8][kThreads];
#endif
  // For each quad's rows. Positive, so that the largest product is the largest logit.
  RowScales logit_scales[kRowWarps * 8];
  Work work;
  Cursor cursor;
  uint32_t next_item;
};
// Of the stages and the query, which are free once the products are done.
constexpr int kIdleBytes = kStages * kStageBytes + kSharedQueryBlocks * kWarpRows * kThreads;
static_assert(sizeof(Shared) == SHARED_BYTES, "tools/bundle/variants/portable.py has another size");

// One of the warp's query rows. Those past the request's last stand for that one.
struct QueryRow {
  int token, head;  // the token is counted within the request
  bool exists;

  __device__ QueryRow(const Params& p, const Work& work, int warp_row) {
    const int in_tile = row_warp(thread_index()) * kWarpRows + warp_row;
    const int row = work.first_row + min(in_tile, work.num_rows - 1);
    exists = in_tile < work.num_rows;
    token = token_of_row(p, row);
    head = (work.kv_head - token) * p.group_size + row;
  }
};

__device__ inline RowScales& logit_scales(Shared& smem, uint32_t thread) {
  return smem.logit_scales[row_warp(thread) * 8 + thread % 32 / 4];
}

// A thread's rows are numbered 2 * block + half.
__device__ inline int warp_row_of(int row) { return 8 * row + thread_index() % 32 / 4; }

// The lanes of a quad have the same rows. Each works out what concerns one, and tells the others.
__device__ inline int own_row() { return thread_index() % (2 * kRowBlocks); }

// Transposes two by two words, between lanes that are `distance` apart.
__device__ inline void trade_in_quad(int quad, int distance, uint32_t& low, uint32_t& high) {
  const bool is_upper = quad & distance;
  const uint32_t got = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
  low = is_upper ? got : low, high = is_upper ? high : got;
}

template <class Value>
__device__ inline Value from_owner(int row, Value value) {
  return __shfl_sync(kAllLanes, value, row, 4);
}

template <class Element>
__device__ inline Element* from_owner(int row, Element* pointer) {
  return static_cast<Element*>(
      __cvta_global_to_generic(from_owner(row, reinterpret_cast<uint64_t>(pointer))));
}

}  // namespace portable
