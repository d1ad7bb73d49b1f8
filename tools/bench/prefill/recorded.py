"""Times of an earlier run, which stand in for peers that cannot run here.

They are from one H100 80GB HBM3 with driver 580, CUDA 13.0 and torch 2.11, by the same method, of
FlashInfer 0.7.8 and of FlashAttention-3 at commit 0251105a.
"""

import statistics
from dataclasses import replace

from tools.bench.results import Measurement, Results

SUFFIX = "-recorded"

_PEERS = ("flashinfer-fa2", "flashinfer-fa3", "cudnn", "flash-attention-3")
_MICROSECONDS = {
    "prefill-1x16k": (5767.1, 3304.4, 3682.2, 3133.2),
    "prefill-4x4k": (1530.9, 853.1, 1002.5, 893.0),
    "prefill-full-2x8k": (5508.1, 3347.2, 3481.9, 3174.9),
    "prefill-mix": (551.1, 375.2, None, 387.1),
    "prefill-fp8-1x16k": (None, None, None, 2361.5),
    "prefill-paged-2x2k-16k": (2961.9, 1937.3, None, 1679.4),
}


def recorded_times(workload: str) -> dict[str, float]:
    times = zip(_PEERS, _MICROSECONDS.get(workload, ()), strict=False)
    return {peer: time for peer, time in times if time}


def calibration(results: Results) -> float | None:
    """cuDNN's time in this run over its recorded time; None if it did not run."""
    ratios = [
        now / recorded_times(workload)["cudnn"]
        for workload in results.workloads("prefill-")
        if (now := results.peer_times(workload).get("cudnn"))
    ]
    return statistics.geometric_mean(ratios) if ratios else None


def with_recorded_peers(results: Results) -> Results:
    """Adds the peers that have no time of their own, scaled to this card."""
    if (factor := calibration(results)) is None:
        return results
    absent = [
        Measurement(workload, peer + SUFFIX, 0, time * factor)
        for workload in results.workloads("prefill-")
        for peer, time in recorded_times(workload).items()
        if peer not in results.peer_times(workload)
    ]
    return replace(results, measurements=results.measurements + absent)
