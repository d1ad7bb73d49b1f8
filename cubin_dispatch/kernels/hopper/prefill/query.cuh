// Brings a work tile's queries to shared memory. Runs on the dispatcher warp.
#pragma once
#include "hopper/prefill/scratch.cuh"

namespace prefill {

__device__ inline int4 query_panel(const WorkTile& work, int panel) {
  return {first_column_of_cta() + panel * QueryTile::kPanelBytes / kQueryBytes, work.first_head,
          work.first_token, 0};
}

// Rows past the request's last token are loaded too, and never written out.
__device__ inline void load_run_of_queries(const Params& p, const WorkTile& work, QueryTile& tile,
                                           const RingCursor<kQueryStages>& ring) {
  const bool leads = lane_index() == 0;
#pragma unroll
  for (int panel = 0; panel < QueryTile::kPanels; ++panel) {
    if (leads) tma_prefetch_to_l2(p.q_map, query_panel(work, panel));
  }
  __syncwarp();
  ring.wait_until_free();
  if (!leads) return;
  barrier_arrive_expecting(ring.full(),
                           p.tokens_per_tile * p.heads_per_tile * QueryTile::kRowBytes);
#pragma unroll
  for (int panel = 0; panel < QueryTile::kPanels; ++panel) {
    tma_load(shared_address(tile.bytes[panel]), p.q_map, query_panel(work, panel), ring.full(),
             l2_evict_first_policy());
  }
}

// A group's tokens lie anywhere in the query. Each lane copies whole rows.
__device__ inline void gather_queries(const Params& p, const WorkTile& work, QueryTile& tile,
                                      const RingCursor<kQueryStages>& ring) {
  ring.wait_until_free();
#pragma unroll 1
  for (int row = lane_index(); row < kTileRows; row += 32) {
    const QueryRow at(p, work, row);
    const bool is_live = at.token < work.num_tokens;
    const int token = is_live ? scratch_of(p).grouping.token_list[work.first_token + at.token] : 0;
    const uint8_t* from = p.query + token * p.q_token_bytes + at.head * p.q_head_bytes +
                          first_column_of_cta() * kQueryBytes;
    const int bytes = is_live ? (p.head_dim_qk - first_column_of_cta()) * kQueryBytes : 0;
#pragma unroll 4
    for (int byte = 0; byte < QueryTile::kRowBytes; byte += 16) {
      copy_16_async(shared_address(&tile) + QueryTile::offset_of(row, byte), from + byte,
                    byte < bytes);
    }
  }
  wait_for_copies();
  fence_async_proxy();
  __syncwarp();
  if (lane_index() == 0) barrier_arrive(ring.full());
}

__device__ inline void load_queries(const Params& p, Shared& smem, const WorkTile& work,
                                    const RingCursor<kQueryStages>& ring) {
  if (kSharesPrefixes && work.is_group) {
    gather_queries(p, work, smem.queries[ring.slot], ring);
  } else {
    load_run_of_queries(p, work, smem.queries[ring.slot], ring);
  }
}

}  // namespace prefill
