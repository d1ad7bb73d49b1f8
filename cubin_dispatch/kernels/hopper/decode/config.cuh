// The decode kernel's shape: constants, shared memory, and who does what.
#pragma once
#include "common/kv_tile.cuh"
#include "common/mask.cuh"
#include "common/pipeline.cuh"
#include "common/split_scheduler.cuh"
#include "generated/decode_params.cuh"
#include "ptx/sm90.cuh"

namespace decode {

// Build macros become constants here and appear nowhere else.
constexpr DType kKvType = DType::KV_DTYPE;
constexpr int kHeadDim = HEAD_DIM;
constexpr int kWarpRows = WARP_ROWS;        // query rows that a math warp holds
constexpr int kSliceTokens = SLICE_TOKENS;  // keys that it takes in one step
// Of a wide head, each math warp takes some columns of Q, K and V, and all the rows and keys.
constexpr bool kSplitsColumns = SPLIT_COLUMNS;
constexpr int kStages = KV_STAGES;
constexpr int kRegisters = REGISTERS;
constexpr int kSharedBytes = SHARED_BYTES;

constexpr bool kKvIsFp8 = element_bytes(kKvType) == 1;
constexpr int kKvElementBytes = kKvIsFp8 ? 1 : 2;
// One instruction widens two 8-bit values to fp16; bf16 would take four.
constexpr DType kMathType = kKvIsFp8 ? DType::kFp16 : kKvType;

constexpr int kMathWarpsLog2 = 2, kMathWarps = 1 << kMathWarpsLog2;
constexpr int kMathThreads = 32 * kMathWarps;
constexpr int kWarpColumns = kSplitsColumns ? kHeadDim / kMathWarps : kHeadDim;
constexpr int kWarpRowBytes = kWarpColumns * kKvElementBytes;
constexpr int kRowBlocks = kWarpRows / 8, kKeyBlocks = kSliceTokens / 16,
              kDimBlocks = kWarpColumns / 16;
constexpr int kQueuedWork = 4;

using Tile = KvTile<(kSplitsColumns ? 1 : kMathWarps) * kSliceTokens, kHeadDim * kKvElementBytes>;

__device__ inline void sync_math_warps() { sync_threads<1, kMathThreads>(); }

__device__ inline int first_column_of_warp() {
  return kSplitsColumns ? threadIdx.x / 32 * kWarpColumns : 0;
}

// Eight partial rows of each math warp, on their way to being merged.
struct Exchange {
  float out[kMathWarps][8][kWarpColumns];
  float2 max_and_sum[kMathWarps][8];

  // Spreads the four row pairs that a warp writes at once over different banks.
  __device__ float& at(int warp, int row, int column) {
    return out[warp][row][column ^ (row / 2 * 8)];
  }
};

struct Shared {
  KvStage<Tile> stages[kStages];
  Exchange exchange;
  SplitWork work[kQueuedWork];  // a negative request index ends the queue
  int bad_page[kStages];
  int keys_seen_twice[kMathWarps];
  Barrier has_inputs, has_glances;
  RingBarriers<kStages> stage_barriers;
  RingBarriers<kQueuedWork> work_barriers;
};
static_assert(sizeof(Shared) == kSharedBytes, "the index's shared memory size is stale");

// Runs on the math warps. The loader can then tell, without waiting, that it may start to load.
__device__ inline void await_inputs(Shared& smem) {
  wait_for_previous_grid();
  barrier_arrive_if(threadIdx.x == 0, smem.has_inputs);
}

// A KV head's query rows count heads first, then tokens. A grid row covers some KV heads and some
// tiles of kWarpRows rows.
struct CtaAssignment {
  int first_kv_head, first_row;

  __device__ explicit CtaAssignment(const Params& p)
      : first_kv_head(blockIdx.y << p.heads_per_cta_log2),
        first_row((blockIdx.z << p.row_tiles_per_cta_log2) * kWarpRows) {}
};

// The warps of a row group share a KV head and a row tile, and split each stage's keys.
struct WarpAssignment {
  int row_group, key_splits, key_split;
  int kv_head, first_row;
  int first_slice, num_slices;  // of a stage

  __device__ WarpAssignment(const Params& p, int warp) {
    if constexpr (kSplitsColumns) {
      row_group = key_split = first_slice = 0;
      key_splits = num_slices = 1;
      kv_head = CtaAssignment(p).first_kv_head;
      first_row = CtaAssignment(p).first_row;
    } else {
      const int key_splits_log2 = kMathWarpsLog2 - p.heads_per_cta_log2 - p.row_tiles_per_cta_log2;
      row_group = warp >> key_splits_log2;
      key_splits = 1 << key_splits_log2;
      key_split = warp & (key_splits - 1);
      num_slices = 1 << p.row_tiles_per_cta_log2;
      const int head = row_group >> p.row_tiles_per_cta_log2;
      const CtaAssignment cta(p);
      kv_head = cta.first_kv_head + head;
      first_row = cta.first_row + (row_group & (num_slices - 1)) * kWarpRows;
      first_slice = (head * key_splits + key_split) * num_slices;
    }
  }
};

struct QueryRow {
  int token, head;  // token counts from the request's first

  __device__ QueryRow(const Params& p, const WarpAssignment& assigned, int row_in_warp) {
    const uint32_t row = assigned.first_row + row_in_warp;
    token = row / p.group_size;
    head = assigned.kv_head * p.group_size + row - token * p.group_size;
  }
};

struct Tiling {
  __device__ static TileRange tiles_of(const Params& p, const Request& request) {
    const KeyRange keys = keys_seen_by_any(p, request);
    if (request.q_len * p.group_size <= CtaAssignment(p).first_row) return {0, 0};
    return {keys.begin >> p.tile_tokens_log2, ((keys.end - 1) >> p.tile_tokens_log2) + 1};
  }
};

}  // namespace decode
