"""Compare an implementation's output with float64."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from cubin_dispatch._ops.reference import attend, gather_tokens, relative_error
from tools.bench.inputs import Inputs
from tools.bench.results import is_ours
from tools.bench.workloads import E4M3, Workload
from tools.cases.realistic import MEANS, OUTLIERS, Data, with_sink
from tools.cases.scaled_rows import unpack_scaled_rows

# Rounding the weights and the output to bf16 costs about 2e-3; rounding weights to e4m3, 3e-2.
TOLERANCE_16_BIT = 5e-3
TOLERANCE_8_BIT = 6e-2
SAMPLED_ROWS = 16


def tolerance(workload: Workload, implementation: str) -> float:
    """A peer may compute in 8 bits over any 8-bit cache; we only may under an 8-bit query."""
    narrowest = workload.q_dtype if is_ours(implementation) else workload.kv_dtype
    return TOLERANCE_8_BIT if narrowest == E4M3 else TOLERANCE_16_BIT


def realistic_data(workload: Workload) -> Data:
    """All that a kernel must withstand. An 8-bit query loses accuracy to outliers and sinks."""
    return MEANS if workload.q_dtype == E4M3 else replace(with_sink(8), outliers=OUTLIERS.outliers)


def sampled_requests(kv_lens: tuple[int, ...]) -> list[int]:
    """The first, middle, last, longest and shortest requests."""
    ends = {0, len(kv_lens) // 2, len(kv_lens) - 1}
    return sorted(ends | {kv_lens.index(max(kv_lens)), kv_lens.index(min(kv_lens))})


class Checker:
    """Holds float64 results for the first, middle and last rows of some requests.

    They are over the last of the caches.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, workload = inputs, inputs.workload
        self._expected: list[tuple[slice, Tensor]] = []
        for request in sampled_requests(workload.kv_lens):
            keys, values = _keys_and_values(inputs, request)
            first_row, q_len = sum(workload.q_lens[:request]), workload.q_lens[request]
            for end in {min(SAMPLED_ROWS, q_len), (q_len + 1) // 2, q_len}:
                tokens = slice(max(end - SAMPLED_ROWS, 0), end)
                rows = slice(first_row + tokens.start, first_row + end)
                if workload.masked:
                    mask = _mask_of(inputs, request)[tokens]
                    expected = _attend_masked(workload, inputs.query[rows], keys, values, mask)
                else:
                    seen = len(keys) - (q_len - end if workload.causal else 0)
                    expected = _attend(workload, inputs.query[rows], keys[:seen], values[:seen])
                self._expected.append((rows, expected))

    def error(self) -> float:
        """The worst sample's relative error; infinite if any row is still poisoned."""
        result = self._inputs.result.reshape(self._inputs.out.shape)
        if not result.isfinite().all():
            return math.inf
        return max(relative_error(result[rows], expected) for rows, expected in self._expected)


def _keys_and_values(inputs: Inputs, request: int) -> list[Tensor]:
    workload, cache = inputs.workload, inputs.caches[-1]
    if not workload.page_size:
        return [tokens.split(workload.kv_lens)[request] for tokens in cache]
    page_ids, kv_len = inputs.page_table[request], workload.kv_lens[request]
    if workload.kind != "mla":
        pools = cache.transpose(2, 3) if workload.kv_layout == "HND" else cache
        return [gather_tokens(pool, page_ids, kv_len) for pool in pools.unbind(1)]
    if workload.top_k:
        cache = cache.view(-1, 1, cache.shape[-1])
        page_ids, kv_len = inputs.top_k_rows[request], workload.top_k
    keys = gather_tokens(cache[:, :, None], page_ids, kv_len)
    if workload.scaled_rows:
        keys = unpack_scaled_rows(keys.to(torch.uint8))
    return [keys, keys[..., : workload.head_dim_v]]


def _mask_of(inputs: Inputs, request: int) -> Tensor:
    shapes = list(zip(inputs.workload.q_lens, inputs.workload.kv_lens, strict=True))
    return inputs.mask.split(list(map(math.prod, shapes)))[request].view(shapes[request])


def _attend(workload: Workload, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    masking = {"causal": workload.causal, "window_left": workload.window_left}
    return attend(query, keys, values, scale=workload.softmax_scale, **masking)[0]


def _attend_masked(
    workload: Workload, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    rows = zip(query.split(1), mask, strict=True)
    return torch.cat([_attend(workload, row, keys[kept], values[kept]) for row, kept in rows])
