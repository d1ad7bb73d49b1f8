"""Time MLA decode on one GPU, checking every result against float64. Exits with 1 if one fails."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from cubin_dispatch._reference import relative_error
from tools.bench import timing
from tools.bench.__main__ import parse_arguments, run
from tools.bench.measuring import HOST_CALLS_PER_STEP, HOST_STEPS, measure_each
from tools.bench.mla import tables
from tools.bench.mla.inputs import MlaChecker, MlaInputs, flashinfer_named
from tools.bench.mla.workloads import HOST_OVERHEAD, MATMULS, WORKLOADS, Matmul
from tools.bench.results import OURS, OURS_NO_PDL, Measurement
from tools.bench.workloads import E4M3

KERNELS: dict[str, Any] = {
    OURS: flashinfer_named,
    OURS_NO_PDL: partial(flashinfer_named, enable_pdl=False),
}


def time_matmul(matmul: Matmul) -> Measurement:
    a, b = torch.randn(2, matmul.size, matmul.size, device="cuda").to(matmul.dtype)
    one = torch.ones((), device="cuda")

    def multiply(left: torch.Tensor) -> torch.Tensor:
        if matmul.dtype == E4M3:
            return torch._scaled_mm(left, b.T, one, one, None, None, torch.bfloat16, True)
        return torch.mm(left, b.T)

    error = relative_error(multiply(a)[:8], a[:8].double() @ b.double().T)
    return Measurement(matmul.name, tables.CUBLAS, 0, timing.gpu_microseconds(multiply, [a]), error)


def measurements(arguments: argparse.Namespace) -> Iterator[Measurement]:
    selected, wanted = arguments.only.search, arguments.impl.search
    yield from map(time_matmul, MATMULS)
    for workload in WORKLOADS:
        if selected(workload.name):
            inputs: Any = MlaInputs(workload, workload.num_cache_copies)
            clock = partial(timing.gpu_microseconds, caches=inputs.caches)
            yield from measure_each(inputs, KERNELS, wanted, clock, MlaChecker)
    if selected(HOST_OVERHEAD.name):
        inputs = MlaInputs(HOST_OVERHEAD, num_caches=1)
        caches = inputs.caches * HOST_CALLS_PER_STEP
        yield from measure_each(
            inputs,
            {OURS: KERNELS[OURS]},
            wanted,
            lambda call: timing.host_microseconds([call] * HOST_STEPS, caches),
            MlaChecker,
        )


if __name__ == "__main__":
    arguments = parse_arguments("python -m tools.bench.mla", __doc__)
    sys.exit(run(arguments, measurements(arguments), tables.sections))
