// The dispatcher warp: takes this CTA's next piece of work, announces it, and loads its queries.
#pragma once
#include "prefill/order.cuh"
#include "prefill/tickets.cuh"

__device__ inline int4 query_panel(const Work& work, int panel) {
  return {panel * QueryTile::kPanelBytes / kQueryBytes, work.first_head, work.first_token, 0};
}

__device__ inline void prefetch_queries(const KernelParams& p, const Work& work) {
#pragma unroll
  for (int panel = 0; panel < QueryTile::kPanels; ++panel) {
    tma_prefetch_to_l2(p.q_map, query_panel(work, panel));
  }
}

// Rows past the request's last token are loaded too, and never written out.
__device__ inline void load_queries(const KernelParams& p, Shared& smem, const Work& work,
                                    const RingCursor<kQueryStages>& ring) {
  barrier_arrive_expecting(ring.full(),
                           p.tokens_per_tile * p.heads_per_tile * QueryTile::kRowBytes);
#pragma unroll
  for (int panel = 0; panel < QueryTile::kPanels; ++panel) {
    tma_load(shared_address(smem.queries[ring.slot].bytes[panel]), p.q_map,
             query_panel(work, panel), ring.full(), l2_evict_first_policy());
  }
}

// The whole warp does the waiting: one lane alone would spin, and slow the math warps beside it.
__device__ inline int next_ticket(const KernelParams& p, Shared& smem, uint32_t round) {
  __syncwarp();
  if (cluster_rank() == 0) {
    // Drawing any sooner would commit this cluster before it is known to be the next one free.
    barrier_wait(smem.wants_work, round & 1);
    const int ticket = uniform(lane_index() == 0 ? Tickets(p).draw(round == 0) : 0);
    if (lane_index() == 0 && cluster_size() == 2) send_to(1, smem.ticket, ticket, smem.has_ticket);
    return ticket;
  }
  if (lane_index() == 0) barrier_arrive_expecting(smem.has_ticket, sizeof(smem.ticket));
  __syncwarp();
  barrier_wait(smem.has_ticket, round & 1);
  return smem.ticket;
}

__device__ inline void run_dispatcher(const KernelParams& p, Shared& smem) {
  RingCursor<kQueuedWork> queue{smem.work_barriers};
  RingCursor<kQueryStages> queries{smem.query_barriers};
  const bool leads = lane_index() == 0;
  WorkOrder order(p);
  int ticket = first_ticket();
  const bool draws = leads && cluster_rank() == 0;
  for (uint32_t round = 0;; ++round) {
    queue.wait_until_free();
    Work& work = smem.work[queue.slot];
    const bool found = order.find(ticket, work);
    __syncwarp();
    if (kHasCustomMask && found && p.prefix_lens) skip_earlier_items(p, work);
    if (leads) {
      if (!found) work.request = -1;
      barrier_arrive(queue.full());
    }
    if (!found) break;
    if (work.num_tiles > 0) {
      if (leads) prefetch_queries(p, work);
      __syncwarp();
      queries.wait_until_free();
      if (leads) load_queries(p, smem, work, queries);
      queries.advance();
    }
    queue.advance();
    if (draws && ticket == 0) Tickets(p).open();
    ticket = next_ticket(p, smem, round);
  }
  if (draws) Tickets(p).close_after(ticket, order.amount_of_work());
}
