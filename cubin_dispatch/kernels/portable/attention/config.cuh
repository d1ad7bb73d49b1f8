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

using KeyTile = KvTile<kTileKeys, kHeadDim * kKvBytes>;
using ValueTile = KvTile<kTileKeys, (kValueIsInKey ? kHeadDim : kValueDim) * kKvBytes>;
constexpr int kValueOffset = kValueIsInKey ? 0 : sizeof(KeyTile);
constexpr int kStageBytes = kValueOffset + sizeof(ValueTile);

using Logits = float[kRowBlocks][kWarpKeys / 8][4];
using Output = float[kRowBlocks][2 * kValueDimBlocks][4];

__device__ inline int column_warp() { return threadIdx.x / 32 % kColumnWarps; }
__device__ inline int key_warp() { return threadIdx.x / 32 / kColumnWarps % kKeyWarps; }
__device__ inline int row_warp() {
  return kRowWarps == 1 ? 0 : threadIdx.x / (32 * kColumnWarps * kKeyWarps);
}

// The first column of a warp's block. Column warps take turns, 32 bytes at a time.
__device__ inline int first_column_of_block(int block) {
  constexpr int kRun = 2 / kKvBytes;
  return 16 * ((block / kRun * kColumnWarps + column_warp()) * kRun + block % kRun);
}

// One head of K or of V, for one request.
struct Pool {
  const uint8_t* rows;
  const int32_t* table;  // null if the keys are unpaged
  int64_t page_bytes, token_bytes;
};

// A tile of query rows over one split of their keys. It stays in shared memory, to spare registers.
struct Work {
  Pool pools[2];
  int64_t mask_bit, mask_pitch;  // the request's first, and from one token to the next
  Request request;
  KeyRange keys;         // others are not read
  KeyRange seen_by_all;  // these need no masking
  int kv_head, first_row, num_rows;
  int splits, first_record;  // the record of the request's first token and head, for this split
  int prefix_len;
  int exists;
  uint32_t met_bad_page;
};

struct alignas(8 * kRowBlocks) RowScales {
  float of[2 * kRowBlocks];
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
  RowScales ones;
  Work work;
  Cursor cursor;
  uint32_t next_item;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "tools/bundle/variants/portable.py has another size");

// One of the warp's query rows. Those past the request's last stand for that one.
struct QueryRow {
  int token, head;  // the token is counted within the request
  bool exists;

  __device__ QueryRow(const Params& p, const Work& work, int warp_row) {
    const int in_tile = row_warp() * kWarpRows + warp_row;
    const int row = work.first_row + min(in_tile, work.num_rows - 1);
    exists = in_tile < work.num_rows;
    token = token_of_row(p, row);
    head = (work.kv_head - token) * p.group_size + row;
  }
};

__device__ inline RowScales& logit_scales(Shared& smem) {
  return smem.logit_scales[row_warp() * 8 + lane_index() / 4];
}

// A thread's rows are numbered 2 * block + half.
__device__ inline int warp_row_of(int row) { return 8 * row + lane_index() / 4; }

}  // namespace portable
