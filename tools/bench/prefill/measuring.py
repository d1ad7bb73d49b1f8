"""Runs implementations on the prefill workloads."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tools.bench import timing
from tools.bench.measuring import HOST_CALLS_PER_STEP, HOST_STEPS, Wanted, measure_each
from tools.bench.prefill import ours, peers
from tools.bench.prefill.inputs import PrefillChecker, PrefillInputs
from tools.bench.prefill.workloads import HOST_OVERHEAD, PREFILL, PrefillWorkload
from tools.bench.results import OURS, Measurement

# Prefill runs at the power limit, so what ran just before matters more than for decode.
COOL_DOWN_SECONDS = 0.5

Prepare = Callable[[PrefillInputs], ours.Attend | None]

ON_EVERY_SHAPE: dict[str, Prepare] = {OURS: ours.flashinfer_named, "cudnn": peers.cudnn}
PEERS: dict[str, Prepare] = {
    "flash-attention-3": peers.flash_attention_3,
    "flashinfer-fa3": partial(peers.flashinfer_wrapper, backend="fa3"),
    "flashinfer-fa2": partial(peers.flashinfer_wrapper, backend="fa2"),
}
ENTRY_POINTS: dict[str, tuple[Prepare, int | None]] = {  # with a page size
    OURS: (ours.flashinfer_named, None),
    "ours-paged": (ours.flashinfer_named, 16),
    "ours-fmha-v2": (ours.fmha_v2, None),
    "ours-native": (ours.native, None),
    "ours-single": (ours.single, None),
}


def _measure(
    inputs: PrefillInputs, implementations: dict[str, Prepare], wanted: Wanted, clock: Any
) -> Iterator[Measurement]:
    def over_a_cache(prepare: Prepare, _: Any) -> Any:
        attend = prepare(inputs)
        return attend and (lambda cache, query=inputs.query: attend(query, *cache))

    calls = {name: partial(over_a_cache, prepare) for name, prepare in implementations.items()}
    return measure_each(inputs, calls, wanted, clock, PrefillChecker)


def gpu_times(workload: PrefillWorkload, wanted: Wanted) -> Iterator[Measurement]:
    inputs = PrefillInputs(workload, workload.num_cache_copies)
    return _measure(
        inputs,
        ON_EVERY_SHAPE | PEERS if workload in PREFILL else ON_EVERY_SHAPE,
        wanted,
        lambda call: timing.gpu_microseconds(call, inputs.caches, COOL_DOWN_SECONDS),
    )


def _copies(tensor: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """For each step, one for each of its calls."""
    copies = tensor.new_empty((HOST_STEPS, HOST_CALLS_PER_STEP, *tensor.shape)).copy_(tensor)
    return [step.unbind() for step in copies]


def _host_clock(inputs: PrefillInputs, prepare: Prepare, _: Any) -> float:
    """No call's Q, K or V has been at its address before."""
    attend = prepare(inputs)
    steps = [
        lambda i, q=q, k=k, v=v: attend(q[i], k[i], v[i])
        for q, k, v in zip(*map(_copies, (inputs.query, *inputs.caches[-1])), strict=True)
    ]
    return timing.host_microseconds(steps, range(HOST_CALLS_PER_STEP))


def host_times(wanted: Wanted) -> Iterator[Measurement]:
    for name, (prepare, page_size) in ENTRY_POINTS.items():
        inputs = PrefillInputs(replace(HOST_OVERHEAD, page_size=page_size), num_caches=1)
        inputs.caches = [tuple(pool.contiguous() for pool in inputs.caches[0])]
        yield from _measure(inputs, {name: prepare}, wanted, partial(_host_clock, inputs, prepare))
