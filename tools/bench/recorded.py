"""Times of an earlier run, which stand in for peers that did not run.

They are by the same method, with driver 580, CUDA 13.0 and torch 2.11, of FlashInfer 0.7.8,
FlashAttention-3 at commit 0251105a and FlashMLA at commit 9241ae3. Decode has none: its peers
are nearer to us than two cards of this model are to each other.
"""

from dataclasses import replace

from tools.bench.results import Results

DEVICE = "NVIDIA H100 80GB HBM3"
MICROSECONDS = {
    "prefill-1x16k": {"flash-attention-3": 3133.2, "flashinfer-fa3": 3304.4},
    "prefill-4x4k": {"flash-attention-3": 893.0, "flashinfer-fa3": 853.1},
    "prefill-full-2x8k": {"flash-attention-3": 3174.9, "flashinfer-fa3": 3347.2},
    "prefill-mix": {"flash-attention-3": 387.1, "flashinfer-fa3": 375.2},
    "prefill-fp8-1x16k": {"flash-attention-3": 2361.5},
    "prefill-paged-2x2k-16k": {"flash-attention-3": 1679.4, "flashinfer-fa3": 1937.3},
    "mla-h16-64x8k": {"flash-mla": 204.8, "flashinfer-fa3": 206.3},
    "mla-h128-64x4k": {"flash-mla": 121.7, "flashinfer-fa3": 132.6},
    "mla-h128-mtp2-64x4k": {"flash-mla": 210.0, "flashinfer-fa3": 241.2},
}


def with_recorded_peers(results: Results) -> Results:
    """On the same model of card, fills in the peers that have no time of their own."""
    if results.device != DEVICE:
        return results
    stand_ins = {
        (workload, peer): replace(
            ours, implementation=peer, microseconds=time, error=None, recorded=True
        )
        for workload, times in MICROSECONDS.items()
        if (ours := results.find(workload)).microseconds
        for peer, time in times.items()
        if not results.find(workload, peer).microseconds
    }
    rows = {(row.workload, row.implementation): row for row in results.measurements} | stand_ins
    return replace(results, measurements=list(rows.values()))
