// Brings a segment's query rows into shared memory, in fp16, as the B operand of S^T = K Q^T.
#pragma once
#include "common/fp16_unit.cuh"
#include "hopper/mla/rows.cuh"

namespace mla {

using Scratchpad = ScorerMemory<true>;
using QueryTile = Scratchpad::QueryTile;

// Four lanes share a row, and each has 16 of every 64 columns.
class QuarterRow {
 public:
  // A row that does not exist is zeros, and so is a rotary part that does not.
  __device__ QuarterRow(const Params& p, const Request& request, int row) {
    const QueryRow at(p, row);
    const int token = request.q_start + at.token;
    const int column_bytes = is_8_bit(p) ? 1 : 2, first = quarter * 16 * column_bytes;
    const uint8_t* latent = p.query + token * p.q_token_bytes + at.head * p.q_head_bytes;
    const uint8_t* rotary =
        p.q_rotary + token * p.q_rotary_token_bytes + at.head * p.q_rotary_head_bytes;
    const bool is_live = row < live_rows(p, request);
#pragma unroll
    for (int panel = 0; panel <= kRotary; ++panel) {
      const uint8_t* start = panel == kRotary ? rotary : latent + panel * 64 * column_bytes;
      const auto* source = reinterpret_cast<const uint4*>(start + first);
      const bool exists = is_live && (panel < kRotary || p.q_rotary);
      const uint4 low = exists ? load_coherent(source) : uint4{};
      const uint4 high = exists && !is_8_bit(p) ? load_coherent(source + 1) : uint4{};
      panels[panel] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    }
  }

  // Returns what one unit of the row is then worth.
  __device__ float convert(const Params& p) {
    if (kHasScales || p.q_dtype == DType::kBf16) return convert_bf16();
    if (is_8_bit(p)) {
#pragma unroll
      for (Sixteen& panel : panels) {
#pragma unroll
        for (int i = 3; i >= 0; --i) {
          const uint2 wide = widen_e4m3(panel.pairs[i]);
          panel.pairs[2 * i] = wide.x;
          panel.pairs[2 * i + 1] = wide.y;
        }
      }
    }
    return 1;
  }

  // A lane widens four neighbouring columns of K, where wgmma expects two and another two eight
  // columns on. A sum may be taken in any order, so the query's columns move to match.
  __device__ void store(QueryTile& tile, int row) const {
#pragma unroll
    for (int panel = 0; panel <= kRotary; ++panel) {
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const auto pair = [&](int i) {
          return panels[panel].pairs[stays_bf16(panel) ? 4 * chunk + i : 2 * i + chunk];
        };
        const uint32_t offset = QueryTile::offset_of(row, quarter * 32 + 16 * chunk);
        *reinterpret_cast<uint4*>(tile.bytes[panel][0] + offset) = {pair(0), pair(1), pair(2),
                                                                    pair(3)};
      }
    }
  }

 private:
  static constexpr int kRotary = QueryTile::kPanels - 1;

  struct Sixteen {
    uint32_t pairs[8];
  } panels[QueryTile::kPanels];
  const int quarter = fresh_thread_index() % 4;  // the tile loop has no registers to keep it

  __device__ static bool is_8_bit(const Params& p) {
    return !kHasScales && p.q_dtype == DType::kE4m3;
  }

  __device__ static constexpr bool stays_bf16(int panel) { return kHasScales && panel == kRotary; }

  // All elements down to 2^-31 of the row's largest convert exactly.
  __device__ float convert_bf16() {
    uint32_t magnitudes = 0;  // which order like their bits
#pragma unroll
    for (const Sixteen& panel : panels) {
#pragma unroll
      for (const uint32_t pair : panel.pairs) magnitudes = __vmaxu2(magnitudes, pair & 0x7fff7fff);
    }
    const float2 largest = unpack_pair<DType::kBf16>(magnitudes);
    const Fp16Unit unit(max_over_row(fmaxf(fmaxf(largest.x, largest.y), 1e-30f)));
#pragma unroll
    for (int panel = 0; panel <= kRotary; ++panel) {
#pragma unroll
      for (uint32_t& pair : panels[panel].pairs) {
        const float2 two = unpack_pair<DType::kBf16>(pair);
        pair = pack_result(!stays_bf16(panel), two.x * unit.inverse(), two.y * unit.inverse());
      }
    }
    return unit.value();
  }
};

// The caller's warps must meet before they use the query.
__device__ inline void fetch_query(const Params& p, const Request& request, float scale_log2,
                                   Scratchpad& pad) {
#pragma unroll 1
  for (int first = uniform(warp_in_group()) * 8; first < kTileRows; first += kGroupWarps * 8) {
    const int row = first + fresh_thread_index() % 32 / 4;
    QuarterRow mine(p, request, row);
    const float unit = mine.convert(p);
    mine.store(pad.query, row);
    if (lane_index() % 4 == 0) pad.scales[row] = scale_log2 * unit;
  }
  fence_async_proxy();
}

}  // namespace mla
