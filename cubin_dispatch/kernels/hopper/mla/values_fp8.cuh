// Half of a segment's output columns, summed over 8-bit values. The product is taken transposed,
// O^T = V^T P^T, which makes V the operand that can be widened on its way through registers.
#pragma once
#include "hopper/mla/rows.cuh"

namespace mla {

// A warp has blocks of 16 columns, and a thread columns 2 * (lane / 4) and the next of each. Sum i
// of a block is in the column i / 2 % 2 of those, at row i / 4 * 8 + lane % 4 * 2 + i % 2.
class TransposedOutput {
 public:
  __device__ void accumulate(uint32_t stage, int half, const Rescale& by) {
    using Product = Wgmma<DType::kFp16, kTileRows>;
    // A register arrives with two keys by two columns; wgmma wants each column's keys side by side.
    const auto widen = [](uint32_t four, uint32_t scales) {
      const uint2 pairs = widen_e4m3(__byte_perm(four, 0, 0x3120));
      if (!kHasScales) return pairs;
      return uint2{multiply_fp16_pairs(pairs.x, scales), multiply_fp16_pairs(pairs.y, scales)};
    };
    const uint64_t weights = Weights::descriptor(stage);
    const uint32_t first =
        stage + Stage::offset_of(half, lane_index() % 16, first_column() + lane_index() / 16 * 16);
    // A unit is 16 keys by two blocks. Each is read a unit early.
    constexpr int kPairs = kBlocks / 2, kUnits = kTileKeys / 16 * kPairs;
    uint32_t addresses[kPairs];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) addresses[pair] = first ^ pair * 32;
    const auto read = [&](int unit) {
      uint32_t& address = addresses[unit % kPairs];
      const uint4 four = load_matrices_transposed(address);
      address += 2 * Stage::group_bytes(half);
      pin_register(address);  // or the compiler works each one out anew, at the worst time
      return four;
    };
    uint4 next = read(0);
    uint2 scales = read_scales(stage, half, 0);
    rescale(by);
#pragma unroll
    for (auto& block : sums) pin_registers(block);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const uint64_t keys = moved(weights, unit / kPairs * 32);
      uint4 values[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 low = widen(i ? next.z : next.x, scales.x);
        const uint2 high = widen(i ? next.w : next.y, scales.y);
        values[i] = {low.x, low.y, high.x, high.y};
        if (i == 1 && unit + 1 < kUnits) {
          next = read(unit + 1);
          if ((unit + 1) % kPairs == 0) scales = read_scales(stage, half, (unit + 1) / kPairs);
        }
        if ((i + 1) % kGroup) continue;
        wgmma_fence();
#pragma unroll
        for (int j = i + 1 - kGroup; j <= i; ++j) {
          Product::issue(sums[unit % kPairs * 2 + j], values[j], keys, true);
        }
        wgmma_commit();
        if (!kIsThin) wgmma_wait<1>();  // a thin tile leaves registers for every unit
      }
    }
    wgmma_wait<0>();  // each ldmatrix has now fed a product, so TMA may refill without a fence
#pragma unroll
    for (auto& block : sums) pin_registers(block);
  }

  template <class Release>
  __device__ void store(const Params& p, const Segment& segment, const float* factors, Stage&,
                        int half, Release release) const {
    release();
    const bool is_fp16 = writes_fp16(p, uniform(segment.is_split()));
    const int column = half * kLatentDim / 2 + first_column() + lane_index() / 4 * 2;
    uint16_t* held[] = {destination_of(p, segment, lane_index()),
                        destination_of(p, segment, lane_index() + 32)};
#pragma unroll
    for (int i = 0; i < kTileRows / 4; ++i) {
      const int row = i / 2 * 8 + first_column_of_lane() + i % 2, at = i / 2 * 4 + i % 2;
      uint16_t* destination = pointer_of_lane(held[i / 8], row % 32);
      const float factor = factors[row];
      if (!destination) continue;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        __stwb(reinterpret_cast<uint32_t*>(destination + column) + 8 * block,
               pack_result(is_fp16, sums[block][at] * factor, sums[block][at + 2] * factor));
      }
    }
  }

 private:
  // Products that start together. Two are faster, but a scorer of scaled rows needs the registers.
  static constexpr int kGroup = kHasScales ? 1 : 2;
  static constexpr int kBlocks = kLatentDim / 2 / kGroupWarps / 16;

  float sums[kBlocks][kTileRows / 2] = {};

  __device__ void rescale(const Rescale& by) {
    const auto* pairs = reinterpret_cast<const uint16_t*>(by.exponents);
    const bool changes = pairs[lane_index() % (kTileRows / 2)] != Rescale::kOne * 0x101;
    if (!__any_sync(kAllLanes, changes)) return;
#pragma unroll
    for (int rows = 0; rows < kTileRows / 8; ++rows) {
      const int row = rows * 8 + first_column_of_lane();
      const float2 factors = {by.factor(row), by.factor(row + 1)};
#pragma unroll
      for (auto& block : sums) {
#pragma unroll
        for (int i = 0; i < 4; ++i) block[4 * rows + i] *= i % 2 ? factors.y : factors.x;
      }
    }
  }

  __device__ static int first_column() { return warp_in_group() * kBlocks * 16; }

  // Of this thread's two pairs of keys in a step. A warp's columns all have the same scales.
  __device__ static uint2 read_scales(uint32_t stage, int half, int step) {
    if (!kHasScales) return {};
    const int block = (half * kLatentDim / 2 + first_column()) / KeyScales::kBlockColumns;
    const KeyScales& scales = static_cast<Stage*>(__cvta_shared_to_generic(stage))->scales();
    return reinterpret_cast<const uint2*>(scales.relative[block])[4 * step + lane_index() % 4];
  }
};

}  // namespace mla
