// The prefill kernel's shape: constants and shared memory.
#pragma once
#include "common/fragment.cuh"
#include "common/kv_tile.cuh"
#include "common/mask.cuh"
#include "common/pipeline.cuh"
#include "common/shared_prefix.cuh"
#include "common/warp.cuh"
#include "generated/prefill_params.cuh"
#include "ptx/sm90.cuh"

namespace prefill {

// Build macros become constants here and appear nowhere else.
constexpr DType kQueryType = DType::Q_DTYPE, kKvType = DType::KV_DTYPE;
constexpr DType kWeightType = DType::WEIGHT_DTYPE;         // of P, and of V when it is multiplied
constexpr int kHeadDim = HEAD_DIM, kValueDim = VALUE_DIM;  // that one CTA takes
constexpr bool kSplitsColumns = SPLIT_COLUMNS;             // see halves.cuh
constexpr int kRecordDim = kValueDim << kSplitsColumns;
constexpr int kTileRows = TILE_ROWS, kTileKeys = TILE_KEYS;
constexpr int kQueryStages = Q_STAGES, kStages = KV_STAGES;
constexpr bool kOverlapsSoftmax = OVERLAP_SOFTMAX;
constexpr int kSpanKeys = SPAN_KEYS;  // see totals.cuh; 0: all keys are one span
constexpr bool kHasCustomMask = CUSTOM_MASK;
constexpr int kMathRegisters = MATH_REGISTERS;
constexpr int kSharedBytes = SHARED_BYTES;

constexpr int kQueryBytes = element_bytes(kQueryType), kKvBytes = element_bytes(kKvType);
constexpr int kWeightBytes = element_bytes(kWeightType);
// wgmma wants operands of one width, and an 8-bit V with its keys side by side.
constexpr bool kRewritesKeys = kKvBytes != kQueryBytes, kRewritesValues = kKvBytes == 1;
constexpr DType kKeyType = kRewritesKeys ? DType::kFp16 : kQueryType;  // when it is multiplied
constexpr bool kTransposesValues = kWeightBytes == 1;

constexpr int kMathGroups = kTileRows / 64, kMathWarps = 4 * kMathGroups, kLoaderWarps = 3;
constexpr bool kHasWideners = WIDENERS;  // a warpgroup of their own; else the loaders rewrite
constexpr int kRewriterWarps = kHasWideners ? 4 : kLoaderWarps;
constexpr int kThreads = 128 + 32 * kMathWarps + 128 * kHasWideners;
constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
constexpr int kWidenerRegisters = 40;
constexpr int kFeederRegisters = kLaunchRegisters +
                                 kMathGroups * (kLaunchRegisters - kMathRegisters) +
                                 kHasWideners * (kLaunchRegisters - kWidenerRegisters);
constexpr int kQueuedWork = 4, kRawStages = 2;
constexpr bool kSharesPrefixes = !kHasCustomMask, kSavesSchedules = !kHasCustomMask;
constexpr int kMostSplitRequests = kMostMembers;  // later ones are not cut
constexpr int kMaskBlocks = kHasCustomMask ? 256 : 1;

__device__ inline void await_inputs() {
  __syncwarp();
  wait_for_previous_grid();
  let_next_grid_start();
}

// Barriers 1 to 3 are the ping-pong's.
__device__ inline void sync_planners() { sync_threads<4, 32 * kMathWarps>(); }

// Nothing that follows from it is worked out early and kept in a register.
__device__ inline int fresh_lane_index() { return fresh_thread_index() % 32; }

// Kernels with totals have no register to spare.
__device__ inline int lane_index() { return kSpanKeys ? fresh_lane_index() : ::lane_index(); }

__device__ inline int math_warp_index() { return warp_index() - 4; }
__device__ inline int planner_index() { return threadIdx.x - 128; }  // the math warps make the plan
__device__ inline int num_clusters() { return gridDim.x >> (cluster_size() - 1); }

// Neighbouring clusters start on the same kind of work, and must not all fall to one GPC, whose
// path to L2 they would saturate. So they are numbered in an order of their own.
__device__ inline uint32_t cluster_index() {
  constexpr uint32_t kPrime = 181;  // larger than any number of clusters
  return (blockIdx.x >> (cluster_size() - 1)) * kPrime % num_clusters();
}

__device__ inline int num_heads(const Params& p) { return p.head_tiles * p.heads_per_tile; }

// The CTAs of a cluster divide either the tokens or the columns.
__device__ inline int token_parts() { return kSplitsColumns ? 1 : cluster_size(); }
__device__ inline int token_part() { return kSplitsColumns ? 0 : cluster_rank(); }
__device__ inline int first_column_of_cta() {
  return kSplitsColumns ? cluster_rank() * kValueDim : 0;
}

__device__ inline uint32_t cluster_tokens(const Params& p) {
  return p.tokens_per_tile * token_parts();
}

using QueryTile = KvTile<kTileRows, kHeadDim * kQueryBytes>;
using RawKeyTile = KvTile<kTileKeys, kHeadDim * kKvBytes>;
using RawValueTile = KvTile<kTileKeys, kValueDim * kKvBytes>;
using KeyTile = KvTile<kTileKeys, kHeadDim * kQueryBytes>;
using ValueTile = KvTile<kTransposesValues ? kValueDim : kTileKeys,
                         kTransposesValues ? (kTileKeys + 63) / 64 * 64 : kValueDim * 2>;
using OutputPanel = KvTile<16, 128>;

// A math warp's own memory. Its totals are back in registers before its output passes through.
union WarpOutput {
  OutputPanel panel;
  float4 totals[kSpanKeys ? kValueDim / 8 : 1][32];
  float4 inbox[kSplitsColumns ? kTileKeys / 8 : 1][32];
};

// Some tokens of one request, times some query heads of one KV head. Rows count heads first.
// The two CTAs of a cluster have neighbouring tokens and the same keys, and each loads half of
// those. A thin tile has too few tokens for that, so they may have neighbouring heads instead.
struct WorkExtent {
  int request;  // negative: there is no more work
  int first_token, num_tokens, first_position;
  int first_head, kv_head;
  int kv_start;    // of the request, in unpaged K and V, or else in its row of the page table
  KeyRange live;   // keys outside it may hold anything
  KeyRange plain;  // keys inside it need no mask
  int first_key, num_tiles;
  int corrupt;
  int sharers;       // the CTAs that share the loads of its keys
  int is_streamed;   // no other work tile reads its keys
  int is_group;      // then first_token is a place in the token list
  int first_record;  // negative: the tile has all its tokens' keys, and writes the output
};

struct WorkTile : WorkExtent {
  float logit_scale, out_scale;

  // The rest is for custom masks.
  int64_t mask_bit, mask_pitch;  // where the first token's row of mask_bits starts, and its length
  int prefix_len, tokens_left, first_block_key, last_seen_key;
  uint8_t block_tiles_log2;
  uint8_t hidden_blocks[kMaskBlocks];  // how many blocks of tiles to skip, from each one on

  __device__ int last_key() const {
    return uniform(kHasCustomMask ? last_seen_key : first_key + (num_tiles - 1) * kTileKeys);
  }

  // Where the next tile starts, for any but the last.
  __device__ int key_after(int key) const {
    key += kTileKeys;
    if constexpr (!kHasCustomMask) return key;
    const uint32_t tile = static_cast<uint32_t>(key - first_block_key) / kTileKeys;
    const int hidden = hidden_blocks[(tile >> block_tiles_log2) % kMaskBlocks];
    return key + uniform(hidden << block_tiles_log2) * kTileKeys;
  }

  // Makes the result NaN, and reads nothing for it.
  __device__ void mark_corrupt() {
    corrupt = true;
    num_tiles = 0;
  }
};

struct Span {
  int start, length;
};

// A thin work tile has rows for only one warpgroup.
constexpr int kFull = 0, kThin = 1, kKinds = 2;

// One kind's work. Lengths and costs are in key tiles.
struct Load {
  int tiles;  // work tiles
  int cost;
  int longest, longest_group;
};

// Sums over the jobs, and over each window of 32. Windows 32 apart share a word of classes.
struct Tally {
  Load loads[kKinds];
  int pieces;        // work tiles that write records, counted for each CTA of a cluster
  int group_splits;  // the most of any group
  int deepest;       // kMostSplitRequests * the longest mean of any full request, + that request
  uint32_t window_classes[32];
  int window_records[32], window_tokens[32];
};

// See last_wave.cuh.
struct Offcut {
  int request;
  Span query, keys;
  int splits;  // 0: there is none
};

// How the work is divided. Zeros leave every request whole.
struct Division {
  float density[kKinds];  // pieces for each key tile of a job; 0: none is cut
  int thin_share;         // the clusters for which the densities were chosen
  int thin_clusters;      // that start on thin work
  Offcut offcut;
  Tally tally;
};

// See plan.cuh.
struct Plan : Division {
  uint64_t fingerprint;  // of all that the division depends on: see schedule.cuh
  uint64_t saved_for;    // the fingerprint that the saved division is right for
  int keys_seen_twice, num_groups, shared_tokens;
  uint32_t window_digests[kSavesSchedules ? 32 : 1];
};

// See order.cuh.
struct OrderCursor {
  uint32_t classes;  // those not yet passed
  uint32_t window;   // of the 32 jobs that the lanes look at
  int passed;        // work before them
};

// What the dispatcher has no registers for.
struct Progress {
  OrderCursor order;
  int own_kind;
  int kinds_spent, looks;
  int own_pieces;
};

// The first planners take a word each.
template <class Words>
__device__ inline void clear(Words& words) {
  const uint32_t word = planner_index();
  if (word < sizeof(Words) / 4) reinterpret_cast<uint32_t*>(&words)[word] = 0;
}

struct Shared {
  WarpOutput output[kMathWarps];
  QueryTile queries[kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
  // K's landing stages and then V's, for those that are rewritten.
  uint8_t raw[kRawStages *
                  (kRewritesKeys * sizeof(RawKeyTile) + kRewritesValues * sizeof(RawValueTile)) +
              16 * !kRewritesValues];
  float2 total_max_and_sum[kSpanKeys ? kTileRows : 1];
  WorkTile work[kQueuedWork];
  Plan plan;
  Barrier has_survey, has_plan, has_records;
  Barrier wants_work;  // the cluster's loaders tell its first CTA that they are nearly through
  Barrier has_work_index;
  int work_index;
  Progress progress;
  RingBarriers<kQueuedWork> work_barriers;
  RingBarriers<kQueryStages> query_barriers;
  RingBarriers<kStages> key_barriers, value_barriers;
  RingBarriers<kRawStages> raw_key_barriers, raw_value_barriers;
  RingBarriers<1> inbox_barriers[kSplitsColumns ? kMathWarps : 1];

  __device__ RawKeyTile* raw_keys() { return reinterpret_cast<RawKeyTile*>(raw); }
  __device__ RawValueTile* raw_values() {
    return reinterpret_cast<RawValueTile*>(raw_keys() + kRewritesKeys * kRawStages);
  }
};
static_assert(sizeof(Shared) == kSharedBytes, "the index's shared memory size is stale");

struct QueryRow {
  int token, head;  // token counts from the work's first

  __device__ QueryRow(const Params& p, const WorkTile& work, int row)
      : token(row * p.inverse_heads_per_tile >> 16),
        head(work.first_head + row - token * p.heads_per_tile) {}
};

// Frees a slot that the other CTA of a cluster may also write.
template <int kDepth>
__device__ inline void release_to_cluster(const RingCursor<kDepth>& ring) {
  __syncwarp();
  if (::lane_index() < cluster_size())
    barrier_arrive_at(::lane_index(), ring.barriers.free[ring.slot]);
}

template <bool kIsRewritten, int kDepth>
__device__ inline void release_operand(const RingCursor<kDepth>& ring) {
  if constexpr (kIsRewritten) {
    ring.release_as_warp();
  } else {
    release_to_cluster(ring);
  }
}

}  // namespace prefill
