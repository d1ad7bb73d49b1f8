"""Random tensors for one workload, shared by every implementation that runs it."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tools.bench.workloads import BLOCK_SPARSITY, MASK_BLOCK, Workload
from tools.cases.realistic import Data
from tools.cases.scaled_rows import pack_scaled_rows

WORKSPACE_BYTES = 256 << 20

# Paged, [pages, 2, ...]; for MLA, [pages, page size, width]; unpaged, K and V.
Cache = Tensor | tuple[Tensor, Tensor]
# Attends with the query over the cache, and writes `Inputs.out`.
Call = Callable[[Tensor, Cache], object]


class Inputs:
    """A query, an output, and copies of a cache that share one shuffled page table.

    They hold noise, unless `data` is given.
    """

    def __init__(
        self,
        workload: Workload,
        num_caches: int,
        device: str = "cuda",
        min_table_width: int = 0,
        data: Data | None = None,
    ) -> None:
        self.workload, self.device = workload, device
        rows = (sum(workload.q_lens), workload.num_q_heads)
        # Zeros would hide wrong indexing, and draw less power than real data.
        shape, dtype = (*rows, workload.head_dim), workload.q_dtype
        self.query = data.queries(shape, device).to(dtype) if data else self._random(shape, dtype)
        self.out = torch.empty((*rows, workload.head_dim_v), dtype=torch.bfloat16, device=device)
        self.result = self.out  # an implementation that cannot write `out` replaces this
        self.workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self.kv_lens = self.int32(workload.kv_lens)
        self.q_offsets, self.kv_offsets = map(self.offsets, (workload.q_lens, workload.kv_lens))

        if workload.page_size:
            table, held = _shuffled_page_table(workload, min_table_width)
            self.page_table, self.page_ids = table.to(device), table[held].to(device)
            self.page_counts = held.sum(1).tolist()
        if workload.top_k:
            self.top_k_rows = _drawn_rows(workload, table).to(device)
        self.mask = None  # flat: request after request, each [queries, keys]
        if workload.masked:
            pairs = sum(map(math.prod, zip(workload.q_lens, workload.kv_lens, strict=True)))
            self.mask = torch.rand(pairs, device=device) < 0.5
            if workload.block_sparse:
                shapes = zip(workload.q_lens, workload.kv_lens, strict=True)
                self.mask &= torch.cat([_kept_blocks(*shape, device) for shape in shapes])
        self.caches = [
            self._realistic_cache(data) if data else self._cache() for _ in range(num_caches)
        ]

    def int32(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths: Sequence[int]) -> Tensor:
        return self.int32([0, *accumulate(lengths)])

    def by_request(self, tokens: Tensor) -> Tensor:
        """A view with a batch axis, where all requests have one length."""
        return tokens.unflatten(0, (len(self.workload.q_lens), -1))

    def poison_output(self) -> None:
        self.result = self.out.fill_(math.nan)

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device).to(dtype)

    def _stored(self, keys: Tensor) -> Tensor:
        w = self.workload
        return pack_scaled_rows(keys) if w.scaled_rows else keys.to(w.kv_dtype)

    def _cache(self) -> Cache:
        w = self.workload
        if not w.page_size:
            rows = (sum(w.kv_lens), w.num_kv_heads)
            keys = self._random((*rows, w.head_dim), w.kv_dtype)
            return keys, self._random((*rows, w.head_dim_v), w.kv_dtype)
        if w.kind == "mla":
            shape = (len(self.page_ids), w.page_size, w.head_dim)
            return self._stored(self._random(shape, torch.bfloat16))
        if w.kv_layout == "HND":
            page = (2, w.num_kv_heads, w.page_size)
        else:
            page = (2, w.page_size, w.num_kv_heads)
        return self._random((len(self.page_ids), *page, w.head_dim), w.kv_dtype)

    def _realistic_cache(self, data: Data) -> Cache:
        w = self.workload
        if w.page_size:
            tokens, firsts = len(self.page_ids) * w.page_size, self.page_table[:, 0] * w.page_size
        else:
            tokens, firsts = sum(w.kv_lens), self.kv_offsets[:-1]
        rows, where = (tokens, w.num_kv_heads), (self.device, firsts.tolist())
        keys = self._stored(data.keys((*rows, w.head_dim), *where, w.softmax_scale))
        if w.kind == "mla":
            return keys.view(-1, w.page_size, keys.shape[-1])
        values = data.values((*rows, w.head_dim_v), *where).to(w.kv_dtype)
        if not w.page_size:
            return keys, values
        pages = [part.view(torch.uint8).unflatten(0, (-1, w.page_size)) for part in (keys, values)]
        if w.kv_layout == "HND":
            pages = [part.transpose(1, 2) for part in pages]
        return torch.stack(pages, 1).contiguous().view(w.kv_dtype)


def _shuffled_page_table(workload: Workload, min_width: int) -> tuple[Tensor, Tensor]:
    """Return the table, and which of its entries hold a page.

    As in a serving engine, pages that have left the window are not held. Their entries, like the
    padding, name page 0.
    """
    lengths = torch.tensor(workload.kv_lens)
    end = (lengths + workload.page_size - 1) // workload.page_size
    columns = torch.arange(max(int(end.max()), min_width))
    held = columns < end[:, None]
    if workload.window_left is not None:
        first = (lengths - torch.tensor(workload.visible_lens)) // workload.page_size
        held &= first[:, None] <= columns
    table = torch.zeros(held.shape, dtype=torch.int32)
    table[held] = torch.randperm(int(held.sum()), dtype=torch.int32)
    shared = workload.shared_prefix // workload.page_size
    count = workload.num_groups
    in_turns = [table[i::count] for i in range(count)]
    for group in in_turns if workload.interleaved else table.chunk(count):
        group[1:, :shared] = group[0, :shared]
    return table, held


def _kept_blocks(q_len: int, kv_len: int, device: str) -> Tensor:
    """A flat [queries, keys] mask. Each row of blocks keeps as many, in places of its own."""
    height, width = MASK_BLOCK
    draws = torch.rand(-(-q_len // height), -(-kv_len // width), device=device)
    kept = draws.argsort(1) % BLOCK_SPARSITY == 0
    return kept.repeat_interleave(height, 0).repeat_interleave(width, 1)[:q_len, :kv_len].flatten()


def _drawn_rows(workload: Workload, table: Tensor) -> Tensor:
    """[requests, top_k] rows of the cache, each from its request's own pages."""
    size = workload.page_size
    keys = torch.stack([torch.randperm(length)[: workload.top_k] for length in workload.kv_lens])
    return (table.gather(1, keys // size) * size + keys % size).int()
