"""The two clocks: GPU time in a CUDA graph, and host time of eager calls."""

import statistics
import time
from collections.abc import Sequence

import torch

from tools.bench.inputs import Call

NUM_GPU_SAMPLES = 13
# Keeps one implementation's power draw from lowering the next one's clocks.
COOL_DOWN_SECONDS = 0.15


def gpu_microseconds(
    call: Call, caches: Sequence[torch.Tensor], cool_down: float = COOL_DOWN_SECONDS
) -> float:
    """Median time per call, over replays of a graph that visits every cache in turn."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for cache in caches:
            call(cache)
    time.sleep(cool_down)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    samples = []
    for _ in range(NUM_GPU_SAMPLES):
        # The GPU is busy with this replay while the host submits the timed one.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / len(caches))
    return float(statistics.median(samples))


def host_microseconds(steps: Sequence[Call], caches: Sequence[torch.Tensor]) -> float:
    """Median host time per call, over steps that each visit every cache in turn."""
    samples = []
    for call in steps:
        # A full launch queue would block the host, so each step starts on an empty one.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for cache in caches:
            call(cache)
        samples.append((time.perf_counter() - start) * 1e6 / len(caches))
    return statistics.median(samples)
