"""The two clocks: GPU time in a CUDA graph, and host time of eager calls."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

NUM_GPU_SAMPLES = 13
# Keeps one implementation's power draw from lowering the next one's clocks.
COOL_DOWN_SECONDS = 0.15

# A function, and the arguments of each of a series of calls to it.
Step = tuple[Callable[..., object], Sequence[tuple[Any, ...]]]


def gpu_microseconds(step: Step, rest: float = 0) -> float:
    """Median time per call, over replays of a graph of the step.

    After each sample the GPU idles for `rest` times as long as it worked.
    """
    function, calls = step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in calls:
            function(*arguments)
    time.sleep(COOL_DOWN_SECONDS)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    samples = []
    for _ in range(NUM_GPU_SAMPLES):
        # The GPU is busy with this replay while the host submits the timed one.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        replay_seconds = start.elapsed_time(end) / 1e3
        samples.append(replay_seconds * 1e6 / len(calls))
        time.sleep(rest * 2 * replay_seconds)
    return float(statistics.median(samples))


def host_microseconds(steps: Iterable[Step]) -> float:
    """Host time per call, in the median step."""
    samples = []
    for function, calls in steps:
        # A full launch queue would block the host, so each step starts on an empty one.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        samples.append((time.perf_counter() - start) * 1e6 / len(calls))
    return statistics.median(samples)
