// The scorer's query rows, held in registers as the A operand of S = Q K^T.
#pragma once
#include "hopper/mla/config.cuh"

namespace mla {

using Logits = float[kTileKeys / 2];

class Query {
 public:
  // The softmax looks for maxima before it scales, so the sign of the scale goes into the query.
  // Rows from `live_rows` on may hold anything, and become zero.
  __device__ Query(Shared& smem, uint32_t stage, int live_rows, bool negate) {
    const uint32_t signs = negate ? (kIsFp8 ? 0x80808080 : 0x80008000) : 0;
    const uint32_t keep[] = {row_of_thread(0) < live_rows ? ~0u : 0,
                             row_of_thread(1) < live_rows ? ~0u : 0};
    const uint32_t box = stage + warp_in_group() * QueryBox::kBytes;
    const int row = warp_in_group() * kWarpRows + lane_index() % 16;
#pragma unroll
    for (int step = 0; step < kPanels * kPanelSteps; ++step) {
      const int byte = step % kPanelSteps * 32 + lane_index() / 16 * 16;
      uint4 m = load_matrices(box + QueryBox::offset_of(lane_index() % 16, byte) +
                              QueryBox::offset_of(0, step / kPanelSteps * kPanelBytes));
      m = {(m.x ^ signs) & keep[0], (m.y ^ signs) & keep[1], (m.z ^ signs) & keep[0],
           (m.w ^ signs) & keep[1]};
      if (step < kRegisterSteps) {
        fragments[step] = m;
      } else {
        const int in_step = row / 8 * 256 + lane_index() / 16 * 128 + row % 8 * 16;
        store_matrices(shared_address(smem.scorer.query_tail) + tail_offset(step) + in_step, m);
      }
    }
    fence_async_proxy();
    sync_threads<kAmongScorers, kGroupThreads>();
  }

  // Starts the products of one panel. Panel 0 overwrites the logits.
  __device__ void multiply(Logits& logits, Shared& smem, uint32_t stage, int panel) const {
    using Product = Wgmma<kKvType, kTileKeys>;
    const int half = panel >= kHalfPanels;
    const uint64_t rows = matrix_descriptor<kPanelBytes>(stage, 16, Stage::group_bytes(half));
    const uint64_t tail = plain_matrix_descriptor(shared_address(smem.scorer.query_tail));
#pragma unroll
    for (int i = 0; i < kPanelSteps; ++i) {
      const int step = panel * kPanelSteps + i;
      const uint64_t keys =
          moved(rows, Stage::start_of(half) + (panel - half * kHalfPanels) * kAtomBytes + 32 * i);
      if (step < kRegisterSteps) {
        Product::issue(logits, fragments[step], keys, step > 0);
      } else {
        Product::issue(logits, moved(tail, tail_offset(step)), keys, true);
      }
    }
  }

 private:
  static constexpr int kPanelSteps = kPanelBytes / 32;
  static constexpr int kRegisterSteps = kPanels * kPanelSteps - kTailSteps;

  uint4 fragments[kRegisterSteps];

  __device__ static int tail_offset(int step) { return (step - kRegisterSteps) * kTileRows * 32; }
};

}  // namespace mla
