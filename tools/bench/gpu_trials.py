"""Which implementations are timed on the GPU, on which workloads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from tools.bench import ours, peers, timing
from tools.bench.inputs import Call, Inputs
from tools.bench.measuring import Prepare, Trial, trials_on
from tools.bench.results import (
    OURS,
    OURS_FIRST_LAYER,
    OURS_INVARIANT,
    OURS_NO_PDL,
    OURS_SHARING,
    OURS_WRAPPER,
)
from tools.bench.shapes import EXTRA, REFERENCE, SERVING, VARIED
from tools.bench.workloads import Workload

# After about 50 ms of prefill an H100 lowers its clocks, which then swing for hundreds more.
# Short bursts with rests between them stay clear of that, and repeat to about 0.2%.
PREFILL_REST = 4

PEERS: dict[str, dict[str, Prepare]] = {
    "decode": {
        "flashinfer-fa2": peers.flashinfer_fa2,
        "flashinfer-xqa": peers.flashinfer_xqa,
        "flash-attention-3": peers.flash_attention_3_decode,
        "flash-attention-3-planned": partial(peers.flash_attention_3_decode, planned=True),
    },
    "prefill": {
        "flash-attention-3": peers.flash_attention_3_prefill,
        "flashinfer-fa3": peers.flashinfer_fa3,
        "cudnn": peers.cudnn,
        "flashinfer-fa2": peers.flashinfer_fa2,
    },
    "mla": {"flash-mla": peers.flash_mla, "flashinfer-fa3": peers.flashinfer_mla},
}
_DEFAULT_AND_INVARIANT: dict[str, Prepare] = {
    OURS: ours.native,
    OURS_INVARIANT: partial(ours.native, batch_invariant=True),
}
_ON_SERVING_STEPS: dict[str, Prepare] = {
    **_DEFAULT_AND_INVARIANT,
    OURS_FIRST_LAYER: ours.first_layer,
    "flash-attention-3-planned": partial(peers.flash_attention_3_step, may_split=True),
    "flash-attention-3-unsplit": partial(peers.flash_attention_3_step, may_split=False),
}


def _ours(workload: Workload) -> dict[str, Prepare]:
    # Only the wrappers take a custom mask.
    chosen = {OURS: ours.wrapper if workload.masked else ours.native}
    if workload.kind != "prefill":
        # With programmatic dependent launch, back-to-back launches overlap. This shows one alone.
        chosen[OURS_NO_PDL] = partial(ours.native, pdl=False)
    if workload in REFERENCE:
        chosen |= _DEFAULT_AND_INVARIANT
        if workload.kind != "mla":
            chosen[OURS_WRAPPER] = ours.wrapper
        if workload.kind == "decode":
            chosen[OURS_SHARING] = partial(ours.native, shared_prefixes=True)
    return chosen


def _peers(workload: Workload) -> dict[str, Prepare]:
    """An extra shape gets the peers that serve it with the reference workloads' kernels."""
    every = PEERS[workload.kind]
    has_odd_pages = workload.page_size and (
        workload.page_size == 1 or workload.page_size.bit_count() > 1
    )
    if workload in REFERENCE or workload.kind == "mla" or workload.masked or has_odd_pages:
        return every
    return {"cudnn": peers.cudnn} if workload.kind == "prefill" else {}


def _between_other_kernels(step: timing.Step) -> float:
    """As in a model, where no attention call can overlap the one before it."""
    call, calls = step
    activations = torch.zeros(64, 4096, device="cuda")
    alone = timing.gpu_microseconds((activations.add_, [(1,)] * 64))
    both = (lambda *arguments: (activations.add_(1), call(*arguments)), calls)
    return timing.gpu_microseconds(both, PREFILL_REST) - alone


def _implementations(workload: Workload) -> dict[str, Prepare]:
    if workload.is_serving_step:
        return _ON_SERVING_STEPS
    return _DEFAULT_AND_INVARIANT if workload in VARIED else _ours(workload) | _peers(workload)


def clock(inputs: Inputs, call: Call) -> float:
    step = (call, [(inputs.query, cache) for cache in inputs.caches])
    if inputs.workload.is_serving_step:
        return _between_other_kernels(step)
    if inputs.workload.name.startswith("sustained-"):
        return timing.sustained_microseconds(step)
    if inputs.workload.kind == "prefill":
        return timing.gpu_microseconds(step, PREFILL_REST)
    return timing.gpu_microseconds(step)


def trials() -> Iterator[Trial]:
    for workload in REFERENCE + SERVING + VARIED + EXTRA:
        yield from trials_on(
            workload,
            _implementations(workload),
            clock,
            also_realistic=True,
            num_caches=workload.num_cache_copies,
        )
    # These come last, since they leave the card hot.
    contenders = {OURS: ours.native, **PEERS["prefill"]}
    del contenders["flashinfer-fa2"]
    for workload in REFERENCE:
        if workload.kind == "prefill":
            sustained = replace(workload, name=f"sustained-{workload.name}")
            yield from trials_on(sustained, contenders, clock, num_caches=workload.num_cache_copies)
