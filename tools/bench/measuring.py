"""Run implementations on workloads: check each result, time it, and record what went wrong."""

import traceback
from collections.abc import Callable, Iterator
from functools import partial

from tools.bench import first_result, ours, peers, timing
from tools.bench.checking import Checker, tolerance
from tools.bench.inputs import Call, Inputs
from tools.bench.results import OURS, OURS_NO_PDL, Measurement, is_ours
from tools.bench.workloads import FIRST_RESULT, HOST_OVERHEAD, Workload

Prepare = Callable[[Inputs], Call | None]
Wanted = Callable[[str], object]

OUR_KERNELS: dict[str, Prepare] = {
    OURS: ours.flashinfer_named,
    # With programmatic dependent launch, back-to-back launches overlap. This shows one alone.
    OURS_NO_PDL: partial(ours.flashinfer_named, enable_pdl=False),
}
OUR_ENTRY_POINTS: dict[str, Prepare] = {
    OURS: ours.flashinfer_named,
    "ours-native": ours.native,
    "ours-plan": ours.held_plan,
}
PEERS: dict[str, Prepare] = {
    "flashinfer-fa2": peers.flashinfer_fa2,
    "flashinfer-xqa": peers.flashinfer_xqa,
    "flash-attention-3": peers.flash_attention_3,
    "flash-attention-3-planned": partial(peers.flash_attention_3, planned=True),
}

HOST_STEPS = 21
HOST_CALLS_PER_STEP = 100
NUM_LAYERS = 80
GROWING_MAX_SEQ_LENS = range(64, 4097, 64)


def gpu_times(workload: Workload, wanted: Wanted, *, with_peers: bool) -> Iterator[Measurement]:
    inputs = Inputs(workload, workload.num_cache_copies)
    yield from measure_each(
        inputs,
        OUR_KERNELS | PEERS if with_peers else OUR_KERNELS,
        wanted,
        lambda call: timing.gpu_microseconds(call, inputs.caches),
    )


def host_times(wanted: Wanted) -> Iterator[Measurement]:
    inputs = Inputs(HOST_OVERHEAD, num_caches=1)
    caches = inputs.caches * HOST_CALLS_PER_STEP
    yield from measure_each(
        inputs,
        OUR_ENTRY_POINTS | PEERS,
        wanted,
        lambda call: timing.host_microseconds([call] * HOST_STEPS, caches),
    )


def growing_host_time(wanted: Wanted) -> Iterator[Measurement]:
    """As in an engine: every layer has its own cache, and every step a larger `max_seq_len`."""
    table_width = GROWING_MAX_SEQ_LENS[-1] // HOST_OVERHEAD.page_size
    inputs = Inputs(HOST_OVERHEAD, NUM_LAYERS, min_table_width=table_width)

    def clock(_: Call) -> float:
        steps = [ours.flashinfer_named(inputs, max_seq_len=bound) for bound in GROWING_MAX_SEQ_LENS]
        return timing.host_microseconds(steps, inputs.caches)

    yield from measure_each(inputs, {"ours-growing": ours.flashinfer_named}, wanted, clock)


def first_result_time(wanted: Wanted) -> Iterator[Measurement]:
    if wanted(OURS):
        yield from _record(FIRST_RESULT, OURS, first_result.measure_in_subprocess)


def measure_each(
    inputs: Inputs,
    implementations: dict[str, Prepare],
    wanted: Wanted,
    clock: Callable[[Call], float],
    checker_type: type = Checker,
) -> Iterator[Measurement]:
    """`clock` must end on the last cache, which is the one that results are checked against."""
    checker = checker_type(inputs)

    def attempt(prepare: Prepare) -> tuple[float, float] | None:
        # XQA keeps counters in the workspace, where the previous implementation left its scratch.
        inputs.workspace.zero_()
        call = prepare(inputs)
        if call is None:
            return None
        inputs.poison_output()
        call(inputs.caches[-1])
        first_error = checker.error()
        inputs.poison_output()
        microseconds = clock(call)
        return microseconds, max(first_error, checker.error())

    for name, prepare in implementations.items():
        if wanted(name):
            yield from _record(inputs.workload, name, partial(attempt, prepare))


def _record(
    workload: Workload, name: str, attempt: Callable[[], tuple[float, float] | None]
) -> Iterator[Measurement]:
    """Yield the outcome of `attempt`, which gives microseconds and error, or None to pass."""
    measurement = partial(Measurement, workload.name, name, workload.kv_bytes)
    try:
        outcome = attempt()
    except Exception as failure:  # one missing or broken implementation must not end the run
        if is_ours(name):
            traceback.print_exc()
        yield measurement(failure=f"{type(failure).__name__}: {failure}")
        return
    if outcome is None:
        return
    microseconds, error = outcome
    limit = tolerance(workload, name)
    if error <= limit:
        yield measurement(microseconds, error)
    else:
        yield measurement(failure=f"wrong result: relative error {error:.1e}, limit {limit:.0e}")
