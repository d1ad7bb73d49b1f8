"""Compare an implementation's output with float64."""

import math

import torch

from cubin_dispatch._reference import relative_error
from tools.bench.inputs import Inputs
from tools.bench.results import is_ours
from tools.bench.workloads import E4M3, Workload
from tools.paged_reference import attend_paged

# Rounding the weights and the output to bf16 costs about 2e-3; rounding weights to e4m3, 3e-2.
TOLERANCE_16_BIT = 5e-3
TOLERANCE_8_BIT = 6e-2


def tolerance(workload: Workload, implementation: str) -> float:
    """A peer may compute in 8 bits over any 8-bit cache; we only may under an 8-bit query."""
    narrowest = workload.q_dtype if is_ours(implementation) else workload.kv_dtype
    return TOLERANCE_8_BIT if narrowest == E4M3 else TOLERANCE_16_BIT


def sampled_requests(kv_lens: tuple[int, ...]) -> list[int]:
    """The first, middle, last, longest and shortest requests."""
    ends = {0, len(kv_lens) // 2, len(kv_lens) - 1}
    return sorted(ends | {kv_lens.index(max(kv_lens)), kv_lens.index(min(kv_lens))})


class Checker:
    """Holds float64 results for a sample of the requests, over the last of the caches."""

    def __init__(self, inputs: Inputs) -> None:
        workload = inputs.workload
        cache = inputs.caches[-1]
        if workload.kv_layout == "HND":
            cache = cache.transpose(2, 3)
        self._out = inputs.out
        self._expected: list[tuple[slice, torch.Tensor]] = []
        for request in sampled_requests(workload.kv_lens):
            rows = slice(request * workload.q_len, (request + 1) * workload.q_len)
            expected, _ = attend_paged(
                inputs.query[rows],
                cache,
                inputs.page_table[request],
                workload.kv_lens[request],
                scale=workload.softmax_scale,
                window_left=workload.window_left,
            )
            self._expected.append((rows, expected))

    def error(self) -> float:
        """The worst sampled request's relative error; infinite if any row is still poisoned."""
        if not self._out.isfinite().all():
            return math.inf
        return max(relative_error(self._out[rows], expected) for rows, expected in self._expected)
