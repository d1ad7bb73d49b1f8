// Turns a bf16 query into fp16, in place, for an 8-bit cache. One instruction widens two keys to
// fp16, where bf16 would take four, and the warps that widen have no time for those.
#pragma once
#include "common/fp16_unit.cuh"
#include "hopper/prefill/config.cuh"

namespace prefill {

// Runs on the four lanes that share the row, and returns what one unit of it is then worth. All
// elements down to 2^-31 of the row's largest convert exactly.
__device__ inline float convert_query_row(QueryTile& tile, int row) {
  constexpr int kVectors = QueryTile::kRowBytes / 64;
  const auto vector = [&](int i) -> uint4& {
    const uint32_t offset = QueryTile::offset_of(row, 64 * i + lane_index() % 4 * 16);
    return *reinterpret_cast<uint4*>(tile.bytes[0][0] + offset);
  };
  uint4 held[kVectors];
  uint32_t largest = 0;  // the magnitudes of bf16 values order like their bits
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    held[i] = vector(i);
    const uint32_t pairs[] = {held[i].x, held[i].y, held[i].z, held[i].w};
#pragma unroll
    for (const uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
  }
  const float2 two = unpack_pair<DType::kBf16>(largest);
  const Fp16Unit unit(max_over_row(fmaxf(fmaxf(two.x, two.y), 1e-30f)));
  const auto convert = [&](uint32_t pair) {
    const float2 values = unpack_pair<DType::kBf16>(pair);
    return pack_pair<DType::kFp16>(values.x * unit.inverse(), values.y * unit.inverse());
  };
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    vector(i) = {convert(held[i].x), convert(held[i].y), convert(held[i].z), convert(held[i].w)};
  }
  return unit.value();
}

}  // namespace prefill
