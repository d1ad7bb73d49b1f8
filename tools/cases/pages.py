"""Deals a pool's pages out to requests."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tools.cases.spec import Fork

SPARE_PAGES = 2


def owners_and_places(counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For items laid out request after request: whose each is, and its index there."""
    sizes = torch.tensor(counts, dtype=torch.int64)
    owners = torch.repeat_interleave(sizes)
    return owners, torch.arange(len(owners)) - (sizes.cumsum(0) - sizes)[owners]


def shuffled_pages(
    kv_lens: Sequence[int],
    page_size: int,
    seed: int,
    table_width: int = 0,
    forks: Sequence[Fork] = (),
) -> tuple[Tensor, Tensor, int]:
    """A page table whose tails hold -1, every token's row of the pool, and the pool's pages."""
    counts = [-(-length // page_size) for length in kv_lens]
    pool_pages = sum(counts) + SPARE_PAGES
    order = torch.randperm(pool_pages, generator=torch.Generator().manual_seed(seed))
    table = torch.full((len(counts), max(*counts, table_width, 1)), -1)
    table[owners_and_places(counts)] = order[:-SPARE_PAGES]
    for request, source, keys in forks:
        # A page that is partly shared is copied, unless the request has nothing to add to it.
        pages = counts[request] if keys == kv_lens[request] else keys // page_size
        table[request, :pages] = table[source, :pages]
    owners, places = owners_and_places(kv_lens)
    rows = table[owners, places // page_size] * page_size + places % page_size
    return table.int(), rows, pool_pages
