"""The clocks: GPU time in a CUDA graph, and host time of eager calls."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

NUM_GPU_SAMPLES = 13
# Keeps one implementation's power draw from lowering the next one's clocks.
COOL_DOWN_SECONDS = 0.15
SETTLING_SECONDS, SUSTAINED_SECONDS = 0.45, 0.2

# A function, and the arguments of each of a series of calls to it.
Step = tuple[Callable[..., object], Sequence[tuple[Any, ...]]]


def _captured(step: Step) -> torch.cuda.CUDAGraph:
    function, calls = step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in calls:
            function(*arguments)
    return graph


def _seconds_per_replay(graph: torch.cuda.CUDAGraph, untimed: int, timed: int) -> float:
    """The GPU is busy with the untimed replays while the host submits the others."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for count, event in ((untimed, start), (timed, end)):
        for _ in range(count):
            graph.replay()
        event.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / timed


def gpu_microseconds(step: Step, rest: float = 0) -> float:
    """Median time per call, over replays of a graph of the step.

    After each sample the GPU idles for `rest` times as long as it worked.
    """
    graph, samples = _captured(step), []
    time.sleep(COOL_DOWN_SECONDS)
    for _ in range(NUM_GPU_SAMPLES):
        samples.append(_seconds_per_replay(graph, 1, 1))
        time.sleep(rest * 2 * samples[-1])
    return statistics.median(samples) * 1e6 / len(step[1])


def sustained_microseconds(step: Step) -> float:
    """Mean time per call with no rest, once the power limit has settled the clocks."""
    graph = _captured(step)
    once = _seconds_per_replay(graph, 1, 1)
    counts = (math.ceil(seconds / once) for seconds in (SETTLING_SECONDS, SUSTAINED_SECONDS))
    return _seconds_per_replay(graph, *counts) * 1e6 / len(step[1])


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
