// Heads wider than 256. A warpgroup cannot hold their output, nor a CTA their tiles, so the two
// CTAs of a cluster take the same rows and keys, and each half of the columns of Q, K and V.
//
// Q K^T is then the sum of what each finds. A math warp sends its half to its twin in the other
// CTA while P V runs. Both get the same sum, and so the same weights.
#pragma once
#include "hopper/prefill/weights.cuh"

namespace prefill {

class LogitTrade {
 public:
  // A warp without rows has nothing to trade, which spares thin tiles most of the traffic.
  __device__ LogitTrade(const Params& p, const WorkTile& work, Shared& shared, int math_warp,
                        uint32_t& trades_done)
      : smem(shared),
        warp(math_warp),
        has_rows(kSplitsColumns && math_warp * 16 < uniform(work.num_tokens) * p.heads_per_tile),
        done(trades_done) {}

  // Each CTA converts its half of a bf16 query on its own scale.
  __device__ void set_query_units(float2 of_rows) { units = of_rows; }

  // The inbox is also where the warp's output passes through, so the twin must wait to be asked.
  __device__ void ask() const {
    if (!has_rows) return;
    __syncwarp();
    if (elect_one()) {
      barrier_arrive_expecting(barriers().full[0], sizeof(WarpOutput::inbox));
      barrier_arrive_at(cluster_rank() ^ 1, barriers().free[0]);
    }
  }

  __device__ void send(Logits& logits) const {
    if (!has_rows) return;
    if constexpr (kKeyType != kQueryType) {
#pragma unroll
      for (int i = 0; i < kLogits; ++i) logits[i] *= row_of(i) ? units.y : units.x;
    }
    barrier_wait_watched(barriers().free[0], done & 1);
    const uint32_t inbox =
        address_at(cluster_rank() ^ 1, &smem.output[warp].inbox[0][lane_index()]);
    const uint32_t full = address_at(cluster_rank() ^ 1, &barriers().full[0]);
#pragma unroll
    for (int i = 0; i < kLogits; i += 4) {
      send_four(inbox + i / 4 * sizeof(WarpOutput::inbox[0]),
                {logits[i], logits[i + 1], logits[i + 2], logits[i + 3]}, full);
    }
  }

  __device__ void add_received(Logits& logits) const {
    if (!has_rows) return;
    barrier_wait_watched(barriers().full[0], done++ & 1);
#pragma unroll
    for (int i = 0; i < kLogits; i += 4) {
      const float4 four = smem.output[warp].inbox[i / 4][lane_index()];
      const float theirs[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) logits[i + n] = __fadd_rn(logits[i + n], theirs[n]);
    }
  }

 private:
  Shared& smem;
  const int warp;
  const bool has_rows;
  uint32_t& done;
  float2 units;

  __device__ RingBarriers<1>& barriers() const { return smem.inbox_barriers[warp]; }
};

}  // namespace prefill
