// The math warpgroups. Each has 64 of a work's rows.
//
// A step multiplies the next tile's keys and the previous tile's values together, and takes the
// softmax while the second product runs, if registers allow. The warpgroups issue their steps in
// turn, so that one's softmax runs beside the others' products. The dispatcher watches their waits.
#pragma once
#include "hopper/prefill/fetch.cuh"
#include "hopper/prefill/finish.cuh"
#include "hopper/prefill/halves.cuh"
#include "hopper/prefill/merge.cuh"
#include "hopper/prefill/query_fp16.cuh"
#include "hopper/prefill/totals.cuh"
#include "ptx/sm90a.cuh"

namespace prefill {

template <class Tile>
__device__ inline uint64_t step_of(uint64_t descriptor, int step) {
  constexpr int kSteps = Tile::kPanelBytes / 32;
  return moved(descriptor, step / kSteps * Tile::kRows * Tile::kPanelBytes + step % kSteps * 32);
}

class PingPongBarrier {
 public:
  __device__ explicit PingPongBarrier(int warpgroup)
      : mine(warpgroup), own_barrier(uniform(warpgroup + 1)) {}
  __device__ void start() const {
    if (mine == kMathGroups - 1) pass();
  }
  __device__ void await() const { sync_threads_on<256>(own_barrier); }
  __device__ void pass() const {
    // Only forms without a division keep the barrier's number in a uniform register.
    arrive_on<256>(kMathGroups == 2 ? 2 - mine : (mine == 2 ? 1 : mine + 2));
  }

 private:
  const int mine, own_barrier;
};

// The shuffle keeps the compiler from working it out again in each tile, ahead of the product.
__device__ inline uint64_t key_ring_descriptor(const Shared& smem) {
  const uint64_t whole = matrix_descriptor<KeyTile::kPanelBytes>(shared_address(smem.keys));
  return whole >> 32 << 32 | static_cast<uint32_t>(uniform(whole));
}

__device__ inline void multiply_keys(uint64_t queries, uint64_t key_ring, int slot,
                                     Logits& logits) {
  const uint64_t keys = moved(key_ring, slot * sizeof(KeyTile));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < KeyTile::kRowBytes / 32; ++step) {
    Wgmma<kKeyType, kTileKeys>::issue(logits, step_of<QueryTile>(queries, step),
                                      step_of<KeyTile>(keys, step), step > 0);
  }
  wgmma_commit();
}

__device__ inline void multiply_values(const Weights& weights, const Shared& smem, int slot,
                                       Output& out, bool accumulates) {
  // One instruction must fit the registers that a thread has at launch.
  constexpr int kColumns = kValueDim / 2 < kLaunchRegisters ? kValueDim : kValueDim / 2;
  constexpr int kPanelStride = kTransposesValues ? 16 : ValueTile::kRows * ValueTile::kPanelBytes;
  const uint64_t values =
      moved(matrix_descriptor<ValueTile::kPanelBytes>(shared_address(smem.values), kPanelStride),
            slot * sizeof(ValueTile));
  pin_registers(out);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Weights::kSteps; ++step) {
    const uint64_t part = kTransposesValues ? step_of<ValueTile>(values, step)
                                            : moved(values, step * 16 * ValueTile::kPanelBytes);
#pragma unroll
    for (int column = 0; column < kValueDim; column += kColumns) {
      Wgmma<kWeightType, kColumns>::issue<!kTransposesValues>(
          reinterpret_cast<float (&)[kColumns / 2]>(out[column / 2]), weights.steps[step],
          column ? moved(part, column / 64 * kPanelStride) : part, step > 0 || accumulates);
    }
  }
  wgmma_commit();
}

struct MathRings {
  uint32_t queries_done, tiles_done;  // K and V advance together
  uint32_t trades_done;
};

__device__ inline void attend(const Params& p, const WorkTile& work, Shared& smem, MathRings& rings,
                              const PingPongBarrier& ping_pong, int math_warp, RowState& rows,
                              Output& out) {
  int first_key = uniform(work.first_key);
  const int last_key = work.last_key();
  const KeyRange plain = {uniform(work.plain.begin), uniform(work.plain.end)};
  const KeyRange live = {uniform(work.live.begin), uniform(work.live.end)};
  // Gathered tiles are ordinary writes, of which wgmma must be told.
  const auto await_keys = [&](const RingCursor<kStages>& ring) {
    ring.wait_until_full_watched();
    if (!kRewritesKeys && gathers_keys(p)) fence_async_proxy();
  };
  const auto await_values = [&](const RingCursor<kStages>& ring, int key) {
    ring.wait_until_full_watched();
    if (!kRewritesValues && gathers_values(p, live, key)) fence_async_proxy();
  };

  const auto query_slot = [&] { return cursor_at(smem.query_barriers, rings.queries_done); };
  LogitTrade trade(p, work, smem, math_warp, rings.trades_done);
  query_slot().wait_until_full_watched();
  if constexpr (kKeyType != kQueryType) {
    QueryTile& tile = smem.queries[query_slot().slot];
    const float2 units = {convert_query_row(tile, tile_row(math_warp, 0)),
                          convert_query_row(tile, tile_row(math_warp, 1))};
    if constexpr (kSplitsColumns) {
      trade.set_query_units(units);
    } else {
      rows.set_scales(p, work, math_warp, units);
    }
    fence_async_proxy();  // the ping-pong's barrier then orders the warps
  }
  const uint64_t queries = matrix_descriptor<QueryTile::kPanelBytes>(
      shared_address(smem.queries[query_slot().slot].bytes[0][math_warp / 4 * 64]));
  const uint64_t key_ring = key_ring_descriptor(smem);
  Logits logits;
  Weights weights;
  const auto release_keys = [&](const RingCursor<kStages>& keys) {
    pin_registers(logits);
    release_operand<kRewritesKeys>(keys);
    if (first_key == last_key) {
      query_slot().release_as_warp();
      ++rings.queries_done;
    }
  };
  const auto take_softmax = [&](bool is_first, Weights& result) {
    trade.add_received(logits);
    const bool needs_mask = !plain.covers(first_key, kTileKeys);
    take_weights(p, work, rows, math_warp, first_key, is_first, needs_mask, logits, result);
  };

  auto first = cursor_at(smem.key_barriers, rings.tiles_done);
  trade.ask();
  await_keys(first);
  ping_pong.await();
  multiply_keys(queries, key_ring, first.slot, logits);
  ping_pong.pass();
  fetch_custom_mask(p, work, rows, math_warp, first_key);
  wgmma_wait<0>();
  release_keys(first);
  trade.send(logits);
  take_softmax(true, weights);

  static_assert(!kSpanKeys || !kOverlapsSoftmax, "a span ends between a product and a softmax");
  int span_key = first_key;  // of the span's first tile
  const auto has_totals = [&] { return span_key != uniform(work.first_key); };
  const auto continues_span = [&] { return !kSpanKeys || first_key != span_key; };
  const auto step = [&](const Weights& previous, Weights& next) {
    const int next_key = work.key_after(first_key);  // early, since a custom mask makes it slow
    auto values = cursor_at(smem.value_barriers, rings.tiles_done);
    auto keys = cursor_at(smem.key_barriers, ++rings.tiles_done);
    trade.ask();
    await_keys(keys);
    ping_pong.await();
    multiply_keys(queries, key_ring, keys.slot, logits);
    await_values(values, first_key);
    multiply_values(previous, smem, values.slot, out, continues_span());
    ping_pong.pass();
    first_key = next_key;
    fetch_custom_mask(p, work, rows, math_warp, first_key);
    // Three warpgroups get through a narrow head so fast that its keys must be refilled early too.
    constexpr bool kNeedsLogitsEarly =
        kOverlapsSoftmax || kSplitsColumns || (kMathGroups == 3 && !kSpanKeys);
    if constexpr (kNeedsLogitsEarly) {
      wgmma_wait<1>();
      release_keys(keys);
      trade.send(logits);
    }
    if constexpr (kOverlapsSoftmax) take_softmax(false, next);
    wgmma_wait<0>();
    pin_registers(out);
    release_operand<kRewritesValues>(values);
    if (kSpanKeys && span_of(first_key) != span_of(span_key)) {
      end_span(p, smem, math_warp, has_totals(), rows, out);
      span_key = first_key;
    }
    if constexpr (!kNeedsLogitsEarly) release_keys(keys);
    if constexpr (!kOverlapsSoftmax) take_softmax(false, next);
    if (rows.must_rescale) {
#pragma unroll
      for (int i = 0; i < kValueDim / 2; ++i) out[i] *= rows.rescale[row_of(i)];
    }
  };
  const auto last_step = [&](const Weights& previous) {
    auto values = cursor_at(smem.value_barriers, rings.tiles_done++);
    await_values(values, first_key);
    multiply_values(previous, smem, values.slot, out, continues_span());
    wgmma_wait<0>();
    pin_registers(out);
    release_operand<kRewritesValues>(values);
  };

#pragma unroll 1
  while (first_key != last_key) {
    if constexpr (kOverlapsSoftmax) {
      // wgmma reads one set of weights while the next is written, and the two then swap roles.
      Weights others;
      step(weights, others);
      if (first_key == last_key) return last_step(others);
      step(others, weights);
    } else {
      step(weights, weights);
    }
  }
  last_step(weights);
  if (kSpanKeys && has_totals()) add_totals(smem, math_warp, rows, out);
}

// For a warpgroup without rows: takes its turns, and leaves the tensor cores to the others.
__device__ inline void sit_out(int num_tiles, Shared& smem, MathRings& rings,
                               const PingPongBarrier& ping_pong) {
  const auto queries = cursor_at(smem.query_barriers, rings.queries_done++);
  queries.wait_until_full_watched();
  queries.release_as_warp();
#pragma unroll 1
  for (int tile = 0; tile <= num_tiles; ++tile) {
    if (tile < num_tiles) {
      const auto keys = cursor_at(smem.key_barriers, rings.tiles_done + tile);
      keys.wait_until_full_watched();
      release_operand<kRewritesKeys>(keys);
      ping_pong.await();
      ping_pong.pass();
    }
    if (tile > 0) {
      const auto values = cursor_at(smem.value_barriers, rings.tiles_done + tile - 1);
      values.wait_until_full_watched();
      release_operand<kRewritesValues>(values);
    }
  }
  rings.tiles_done += num_tiles;
}

__device__ inline void run_math(const Params& p, Shared& smem) {
  MathRings rings = {};
  PingPongBarrier(math_warp_index() / 4).start();
  for (uint32_t round = 0;; ++round) {
    // Found afresh, so that nothing which follows from it is kept in registers between work tiles.
    const int math_warp = math_warp_index();
    const PingPongBarrier ping_pong(math_warp / 4);
    const auto queue = cursor_at(smem.work_barriers, round);
    queue.wait_until_full_watched();
    const WorkTile& work = smem.work[queue.slot];
    if (uniform(work.request) < 0) break;
    const int num_tiles = uniform(work.num_tiles);
    if (math_warp / 4 * 64 < uniform(work.num_tokens) * p.heads_per_tile) {
      RowState rows(p, work, math_warp);
      Output out = {};
      if (num_tiles > 0) attend(p, work, smem, rings, ping_pong, math_warp, rows, out);
      finish(p, work, smem, rows, math_warp, out);
    } else if (num_tiles > 0) {
      sit_out(num_tiles, smem, rings, ping_pong);
    }
    queue.release_as_warp();
  }
  if (smem.plan.tally.pieces > 0) merge_records(p, smem, math_warp_index());
}

}  // namespace prefill
