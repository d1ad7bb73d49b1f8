// The MLA kernel's shape: constants and shared memory.
#pragma once
#include "common/fragment.cuh"
#include "common/kv_tile.cuh"
#include "common/pipeline.cuh"
#include "common/request.cuh"
#include "common/warp.cuh"
#include "generated/mla_params.cuh"
#include "ptx/sm90.cuh"
#include "ptx/sm90a.cuh"

namespace mla {

// Build macros become constants here and appear nowhere else.
constexpr DType kKvType = DType::KV_DTYPE;
constexpr int kLatentDim = LATENT_DIM;     // the width of V; K has 64 rotary columns more
constexpr bool kGathers = GATHERS;         // copies rows one by one, and so needs no tensor map
constexpr bool kOnlySparse = ONLY_SPARSE;  // over whole rows, in pages of a power of two
constexpr bool kWidens = WIDENS;           // K as well as V: see widening_kernel.cu
constexpr bool kHasScales = HAS_SCALES;    // a row is 8-bit latent columns, scales, and bf16
constexpr int kTileRows = TILE_ROWS;
constexpr bool kFixedChunks = FIXED_CHUNKS;
constexpr int kStages = KV_STAGES;
constexpr int kMaxRanks = MAX_RANKS;
constexpr int kSharedBytes = SHARED_BYTES;

constexpr bool kIsFp8 = kKvType == DType::kE4m3;
constexpr int kElementBytes = kIsFp8 ? 1 : 2;
// wgmma cannot read 8-bit values transposed, so they are widened, which is cheapest to fp16.
constexpr DType kWeightType = kIsFp8 ? DType::kFp16 : kKvType;

constexpr int kTileKeys = 64;
constexpr bool kIsThin = kTileRows < 64;
static_assert(kWidens || !kIsThin);
constexpr int kGroupWarps = 4, kGroupThreads = 32 * kGroupWarps, kThreads = 3 * kGroupThreads;
constexpr int kWarpRows = 16;  // of a tile of queries or keys

// The loads run up to a ring's length ahead of the scorer. A segment takes a stage for at least one
// tile, and one for its query unless the scorer fetches that itself.
constexpr int kSegmentsAhead = 1 + (kWidens ? kStages : (kStages + 1) / 2), kQueuedSegments = 8;
static_assert(kSegmentsAhead + 2 <= kQueuedSegments);

// wgmma keeps its sums above the first 24 registers, so an accumulator needs at least 160.
constexpr int kLaunchRegisters = 168;
constexpr int kScorerRegisters = kHasScales ? 168 : kIsFp8 ? 136 : 184;
constexpr int kAccumulatorRegisters = (3 * kLaunchRegisters - kScorerRegisters) / 2;

// wgmma must be told of the weights, by whichever side of their hand-over has time to spare.
constexpr bool kScorerFences = kIsFp8;

// A step of Q K^T takes 32 bytes of each query row. So many find no room in the scorer's registers.
constexpr int kTailSteps = kIsFp8 ? 0 : 5;

enum NamedBarrier { kAmongScorers = 1, kAmongAccumulators, kInFirstHalf, kInSecondHalf };

// A panel is as wide as the 64 rotary columns, and an atom is eight rows of one, swizzled.
constexpr int kPanelBytes = kHasScales ? 128 : 64 * kElementBytes, kAtomBytes = 8 * kPanelBytes;
constexpr int kHalfBytes = kLatentDim / 2 * kElementBytes;
constexpr int kHalfPanels = kHalfBytes / kPanelBytes, kPanels = 2 * kHalfPanels + 1;
constexpr int kKeyTileBytes = kTileKeys * kPanels * kPanelBytes;
constexpr bool kWeightsFitPanel = kPanelBytes == 2 * kTileKeys;

// Each block of a row's latent columns has a scale.
struct KeyScales {
  static constexpr int kBlockColumns = 128, kBlocks = 4;

  float of_key[kTileKeys][kBlocks];
  // In fp16, and in their keys' units. Every 16 keys are in the order that `place_of` gives.
  uint16_t relative[kBlocks][kTileKeys];

  // A thread's four keys of a step of P V lie together.
  __device__ static int place_of(int key) { return (key & ~14) + (key & 6) * 2 + (key & 8) / 4; }
};

// 64 cache rows. Each half has one accumulator's panels, and the second has the
// rotary panel too. A half is [eight rows][panel][atom], so that one TMA box fills it for any page.
struct alignas(1024) Stage {
  uint8_t bytes[kKeyTileBytes + (kWeightsFitPanel ? 0 : kTileRows * kTileKeys * 2) +
                (kHasScales ? sizeof(KeyScales) : 0)];

  __device__ KeyScales& scales() { return reinterpret_cast<KeyScales&>(bytes[kKeyTileBytes]); }

  __device__ static constexpr int group_bytes(int half) {
    return (kHalfPanels + half) * kAtomBytes;
  }
  __device__ static constexpr int start_of(int half) { return half * 8 * group_bytes(0); }

  __device__ static uint32_t offset_of(int half, uint32_t row, uint32_t byte) {
    return start_of(half) + row / 8 * group_bytes(half) + byte / kPanelBytes * kAtomBytes +
           KvTile<8, kPanelBytes>::offset_of(row % 8, byte % kPanelBytes);
  }
};

// A stage that holds a query has one of these for each warp's rows.
struct QueryBox {
  static constexpr int kBytes = kPanels * kWarpRows * kPanelBytes;

  __device__ static uint32_t offset_of(uint32_t row, uint32_t byte) {
    return byte / kPanelBytes * (kWarpRows * kPanelBytes) +
           KvTile<kWarpRows, kPanelBytes>::offset_of(row, byte % kPanelBytes);
  }
};

// A tile's weights, [row][key], replace the rotary panel once the logits are known. An 8-bit panel
// is too small for them, so there they follow the stage's rows.
struct Weights {
  static constexpr int kStart =
      kWeightsFitPanel ? Stage::start_of(1) + kHalfPanels * kAtomBytes : kKeyTileBytes;
  static constexpr int kGroupBytes = kWeightsFitPanel ? Stage::group_bytes(1) : 1024;

  __device__ static uint32_t offset_of(uint32_t row, uint32_t key) {
    return kStart + row / 8 * kGroupBytes + KvTile<8, 128>::offset_of(row % 8, 2 * key);
  }

  __device__ static uint64_t descriptor(uint32_t stage) {
    return matrix_descriptor<128>(stage + kStart, 16, kGroupBytes);
  }
};

// The part of one request that one rank attends, or with fixed chunks, one chunk of that.
struct Segment {
  Request request;  // a negative index ends the queue
  int first_tile, end_tile;
  // The ranks that have the request's segments, or which of its chunks this is.
  union {
    int first_rank, chunk;
  };
  union {
    int last_rank, num_chunks;
  };

  __device__ bool is_split() const {
    return kFixedChunks ? num_chunks > 1 : first_rank != last_rank;
  }
  __device__ int end_key() const { return min(request.kv_len, end_tile * kTileKeys); }
};

// What a merge must know of a request that an earlier rank began, and that this one ends.
struct Remainder {
  int q_start, q_len;  // no rows if there is no such request
  int first_rank;

  // Only a rank's first segment can be one.
  __device__ static Remainder of(const Segment& first) {
    const bool exists = first.is_split() && first.last_rank == blockIdx.y;
    return {first.request.q_start, exists ? first.request.q_len : 0, first.first_rank};
  }

  __device__ Segment segment() const {
    return {{0, q_start, q_len, 0, 0}, 0, 0, first_rank, static_cast<int>(blockIdx.y)};
  }
};

// By which each row's output so far must be multiplied: powers of two, as a float's exponent bits.
struct alignas(2) Rescale {
  static constexpr uint32_t kOne = 127;

  uint8_t exponents[kTileRows];

  __device__ float factor(int row) const { return __uint_as_float(exponents[row] << 23); }
};

// Where a rank stands in the line of requests. See schedule.cuh.
struct Progress {
  int share;
  int pitch;         // from one request to the next; 0 where they lie end to end
  int index, start;  // the next request to visit, and its first unit
  int chunks_done;   // of that request
};

// What only the scorer touches.
template <bool kKeepsWholeQuery>
struct ScorerMemory {
  uint4 query_tail[kTailSteps * kTileRows * 2 + kIsFp8];
};

template <>
struct ScorerMemory<true> {
  using QueryTile = KvTile<kTileRows, 2 * (kLatentDim + 64)>;

  QueryTile query;
  float scales[kTileRows];  // from a row's products to base-2 logits
  float references[kTileRows];
  float of_warp[kGroupWarps][kTileRows];  // each one's part of a row's maximum or sum
  float largest_of_warp[kGroupWarps];
  uint64_t visible[kTileRows];
};

// halves[h].full: accumulator h tells the scorer that its half of a stage has landed.
// scored[h]: the scorer tells accumulator h that the stage has its weights.
// halves[h].free: the accumulators of the whole cluster tell each other that they are done.
// Unless the kernel widens K, a segment's query takes the stage before its first tile.
struct Shared {
  Stage stages[kStages];
  ScorerMemory<kWidens> scorer;
  Rescale rescales[kStages];
  float final_factors[kTileRows];  // under ending_barriers, from the scorer to the accumulators
  Segment segments[kQueuedSegments];
  Remainder remainder;
  Progress progress;
  uint64_t gathered_keys[kStages];  // a bit for each key that exists
  RingBarriers<kStages> halves[2];
  Barrier scored[2][kStages];
  Barrier posted[kQueuedSegments];
  RingBarriers<1> ending_barriers;

  template <bool kIsWatched = false>
  __device__ Segment& wait_for_segment(uint32_t number) {
    (kIsWatched ? barrier_wait_watched : barrier_wait)(posted[number % kQueuedSegments],
                                                       number / kQueuedSegments % 2);
    return segments[number % kQueuedSegments];
  }
};
static_assert(sizeof(Shared) == kSharedBytes, "the index's shared memory size is stale");

// A position in the ring of stages, whose barriers all turn together.
struct StageCursor : RingCursor<kStages> {
  Shared& smem;

  __device__ explicit StageCursor(Shared& shared) : RingCursor{shared.halves[0]}, smem(shared) {}

  __device__ Stage& stage() const { return smem.stages[slot]; }
  __device__ uint32_t address() const { return shared_address(&stage()); }
  __device__ Barrier& full(int half) const { return smem.halves[half].full[slot]; }
  __device__ Barrier& free(int half) const { return smem.halves[half].free[slot]; }
  __device__ Barrier& scored(int half) const { return smem.scored[half][slot]; }
};

// With sparse attention each query token lists its own keys, and so counts as a request.
__device__ inline bool is_sparse(const Params& p) {
  return kOnlySparse || (kGathers && p.lists_rows);
}

__device__ inline bool has_flat_table(const Params& p) {
  return kGathers && !kOnlySparse && p.page_offsets;
}

__device__ inline int warp_in_group() { return threadIdx.x / 32 % kGroupWarps; }

template <class T>
__device__ inline T* pointer_of_lane(T* mine, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(mine), lane));
}

// Of each wgmma operand and result, a thread has two rows.
__device__ inline int row_of_thread(int i) {
  return warp_in_group() * kWarpRows + lane_index() / 4 + 8 * i;
}

// A request's query rows count heads first, then tokens.
struct QueryRow {
  int token, head;  // token counts from the request's first

  __device__ QueryRow(const Params& p, int row_in_tile) {
    const uint32_t row = blockIdx.x * kTileRows + row_in_tile;
    token = row / p.group_size;
    head = row - token * p.group_size;
  }
};

__device__ inline int live_rows(const Params& p, const Request& request) {
  return min(max(request.q_len * p.group_size - static_cast<int>(blockIdx.x) * kTileRows, 0),
             kTileRows);
}

}  // namespace mla
