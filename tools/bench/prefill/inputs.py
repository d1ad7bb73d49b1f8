"""Random tensors for one prefill workload, and a result's error against float64."""

import math
from itertools import accumulate

import torch

from cubin_dispatch._reference import attend, gather_tokens, relative_error
from tools.bench.checking import sampled_requests
from tools.bench.inputs import WORKSPACE_BYTES
from tools.bench.prefill.workloads import PrefillWorkload

SAMPLED_ROWS = 16

Cache = tuple[torch.Tensor, torch.Tensor]


class PrefillInputs:
    """A query, an output, and copies of K and V. Pages are NHD, and shuffled."""

    def __init__(self, workload: PrefillWorkload, num_caches: int, device: str = "cuda") -> None:
        self.workload, self.device = workload, device
        rows = (sum(workload.q_lens), workload.num_q_heads)
        self.query = self._random((*rows, workload.head_dim), workload.q_dtype)
        self.out = torch.empty((*rows, workload.head_dim_v), dtype=torch.bfloat16, device=device)
        self.result = self.out  # an implementation that cannot write `out` replaces this
        self.workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self.kv_lens = self.int32(workload.kv_lens)
        self.q_offsets, self.kv_offsets = map(self.offsets, (workload.q_lens, workload.kv_lens))

        self.page_counts = [-(-length // (workload.page_size or 1)) for length in workload.kv_lens]
        if workload.page_size:
            self.pages = torch.randperm(sum(self.page_counts), device=device).int()
            self.page_table = torch.nn.utils.rnn.pad_sequence(
                list(self.pages.split(self.page_counts)), batch_first=True
            )
        self.caches = [self._cache() for _ in range(num_caches)]

    def int32(self, values: tuple[int, ...]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths: tuple[int, ...]) -> torch.Tensor:
        return self.int32((0, *accumulate(lengths)))

    def poison_output(self) -> None:
        self.result = self.out.fill_(math.nan)

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device).to(dtype)

    def _cache(self) -> Cache:
        workload, count = self.workload, sum(self.page_counts)
        heads, dtype = workload.num_kv_heads, workload.kv_dtype
        if workload.page_size:
            pool = self._random((count, 2, workload.page_size, heads, workload.head_dim), dtype)
            return pool[:, 0], pool[:, 1]
        key = self._random((count, heads, workload.head_dim), dtype)
        return key, self._random((count, heads, workload.head_dim_v), dtype)


class PrefillChecker:
    """Holds float64 results for the first, middle and last rows of some requests."""

    def __init__(self, inputs: PrefillInputs) -> None:
        self._inputs, workload = inputs, inputs.workload
        self._expected: list[tuple[slice, torch.Tensor]] = []
        for request in sampled_requests(workload.kv_lens):
            keys, values = self._tokens_of(request)
            q_start, q_len = sum(workload.q_lens[:request]), workload.q_lens[request]
            for end in {min(SAMPLED_ROWS, q_len), (q_len + 1) // 2, q_len}:
                rows = slice(q_start + max(end - SAMPLED_ROWS, 0), q_start + end)
                seen = workload.cached + (end if workload.causal else q_len)
                expected, _ = attend(
                    inputs.query[rows],
                    keys[:seen],
                    values[:seen],
                    scale=workload.softmax_scale,
                    causal=workload.causal,
                    window_left=workload.window_left,
                )
                self._expected.append((rows, expected))

    def _tokens_of(self, request: int) -> list[torch.Tensor]:
        inputs, lengths = self._inputs, self._inputs.workload.kv_lens
        if inputs.workload.page_size:
            page_ids = inputs.page_table[request]
            return [gather_tokens(pool, page_ids, lengths[request]) for pool in inputs.caches[-1]]
        return [tokens.split(lengths)[request] for tokens in inputs.caches[-1]]

    def error(self) -> float:
        """The worst sample's relative error; infinite if any row is still poisoned."""
        result = self._inputs.result.reshape(self._inputs.out.shape)
        if not result.isfinite().all():
            return math.inf
        return max(relative_error(result[rows], expected) for rows, expected in self._expected)
