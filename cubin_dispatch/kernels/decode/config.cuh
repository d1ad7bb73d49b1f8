// The decode kernel's shape: constants, shared memory, and who does what.
#pragma once
#include "kv_tile.cuh"
#include "mask.cuh"
#include "pipeline.cuh"
#include "scheduler.cuh"

// Build macros become constants here and appear nowhere else.
constexpr DType kKvType = DType::KV_DTYPE;
constexpr int kHeadDim = HEAD_DIM;
constexpr int kWarpRows = WARP_ROWS;        // query rows that a math warp holds
constexpr int kSliceTokens = SLICE_TOKENS;  // keys that it takes in one step
constexpr int kStages = KV_STAGES;
constexpr int kRegisters = REGISTERS;
constexpr int kSharedBytes = SHARED_BYTES;

constexpr bool kKvIsFp8 = kKvType == DType::kE4m3;
constexpr int kKvElementBytes = kKvIsFp8 ? 1 : 2;
// One instruction widens two e4m3 values to fp16; bf16 would take four.
constexpr DType kMathType = kKvIsFp8 ? DType::kFp16 : kKvType;

constexpr int kMathWarpsLog2 = 2, kMathWarps = 1 << kMathWarpsLog2;
constexpr int kMathThreads = 32 * kMathWarps;
constexpr int kRowBlocks = kWarpRows / 8, kKeyBlocks = kSliceTokens / 16,
              kDimBlocks = kHeadDim / 16;
constexpr int kQueuedWork = 4;

using Tile = KvTile<kMathWarps * kSliceTokens, kHeadDim * kKvElementBytes>;

// Eight partial rows of each math warp, on their way to being merged.
struct Exchange {
  float out[kMathWarps][8][kHeadDim];
  float2 max_and_sum[kMathWarps][8];

  // Spreads the four row pairs that a warp writes at once over different banks.
  __device__ float& at(int warp, int row, int column) {
    return out[warp][row][column ^ (row / 2 * 8)];
  }
};

struct Shared {
  KvStage<Tile> stages[kStages];
  Exchange exchange;
  Work work[kQueuedWork];  // a negative request index ends the queue
  int bad_page[kStages];
  RingBarriers<kStages> stage_barriers;
  RingBarriers<kQueuedWork> work_barriers;
};
static_assert(sizeof(Shared) == kSharedBytes, "the selector's shared memory size is stale");

// A KV head's query rows count heads first, then tokens. A grid row covers some KV heads and some
// tiles of kWarpRows rows.
struct CtaSeat {
  int first_kv_head, first_row;

  __device__ explicit CtaSeat(const KernelParams& p)
      : first_kv_head(blockIdx.y << p.heads_per_cta_log2),
        first_row((blockIdx.z << p.row_tiles_per_cta_log2) * kWarpRows) {}
};

// Warps that share a KV head and a row tile form a team, and divide each stage's keys.
struct WarpSeat {
  int team, team_size, member;
  int kv_head, first_row;
  int first_slice, num_slices;  // of a stage

  __device__ WarpSeat(const KernelParams& p, int warp) {
    const int team_size_log2 = kMathWarpsLog2 - p.heads_per_cta_log2 - p.row_tiles_per_cta_log2;
    team = warp >> team_size_log2;
    team_size = 1 << team_size_log2;
    member = warp & (team_size - 1);
    num_slices = 1 << p.row_tiles_per_cta_log2;
    const int head = team >> p.row_tiles_per_cta_log2;
    const CtaSeat cta(p);
    kv_head = cta.first_kv_head + head;
    first_row = cta.first_row + (team & (num_slices - 1)) * kWarpRows;
    first_slice = (head * team_size + member) * num_slices;
  }
};

struct QueryRow {
  int token, head;  // token counts from the request's first

  __device__ QueryRow(const KernelParams& p, const WarpSeat& seat, int row_in_warp) {
    const uint32_t row = seat.first_row + row_in_warp;
    token = row / p.group_size;
    head = seat.kv_head * p.group_size + row - token * p.group_size;
  }
};

struct DecodeTiling {
  __device__ static TileRange tiles_of(const KernelParams& p, const Request& request) {
    const KeyRange keys = keys_seen_by_any(p, request);
    if (request.q_len * p.group_size <= CtaSeat(p).first_row) return {0, 0};
    return {keys.begin >> p.tile_tokens_log2, ((keys.end - 1) >> p.tile_tokens_log2) + 1};
  }
};
