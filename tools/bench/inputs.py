"""Random tensors for one workload, shared by every implementation that runs it."""

import math
from collections.abc import Callable

import torch

from tools.bench.workloads import Workload

WORKSPACE_BYTES = 256 << 20

# Attends over the given cache and writes `Inputs.out`.
Call = Callable[[torch.Tensor], object]


class Inputs:
    """A query, an output, and copies of a paged cache that share one shuffled page table."""

    def __init__(
        self, workload: Workload, num_caches: int, device: str = "cuda", min_table_width: int = 0
    ) -> None:
        self.workload = workload
        self.device = device
        query_shape = (
            len(workload.kv_lens) * workload.q_len,
            workload.num_q_heads,
            workload.head_dim,
        )
        # Zeros would hide wrong indexing, and draw less power than real data.
        self.query = self._random(query_shape, workload.q_dtype)
        self.out = torch.empty(query_shape, dtype=torch.bfloat16, device=device)
        self.workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self.kv_lens = self.int32(list(workload.kv_lens))

        page_table, num_pages = _shuffled_page_table(workload, min_table_width)
        self.page_table = page_table.to(device)
        page_shape = (workload.page_size, workload.num_kv_heads)
        if workload.kv_layout == "HND":
            page_shape = page_shape[::-1]
        cache_shape = (num_pages, 2, *page_shape, workload.head_dim)
        self.caches = [self._random(cache_shape, workload.kv_dtype) for _ in range(num_caches)]

    def int32(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def poison_output(self) -> None:
        self.out.fill_(math.nan)

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device).to(dtype)


def _shuffled_page_table(workload: Workload, min_width: int) -> tuple[torch.Tensor, int]:
    """Return the table and the number of pages in the pool.

    As in a serving engine, pages that have left the window are not held. Their entries, like the
    padding, name page 0.
    """
    lengths = torch.tensor(workload.kv_lens)
    first = (lengths - torch.tensor(workload.visible_lens)) // workload.page_size
    end = (lengths + workload.page_size - 1) // workload.page_size
    columns = torch.arange(max(int(end.max()), min_width))
    held = (first[:, None] <= columns) & (columns < end[:, None])
    num_pages = int(held.sum())
    table = torch.zeros(held.shape, dtype=torch.int32)
    table[held] = torch.randperm(num_pages, dtype=torch.int32)
    return table, num_pages
