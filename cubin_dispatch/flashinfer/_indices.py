"""Checks the index tensors that a wrapper's `plan` is given, and derives lengths and tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import integer, require_tensor
from .._errors import InvalidArgumentError
from .page import get_seq_lens

HOST = torch.device("cpu")
_DTYPES = (torch.int32, torch.int64, torch.uint32, torch.int16, torch.uint16)
_MOST = (1 << 31) - 1


def index_tensor(name: str, value: Any, rank: int = 1) -> Tensor:
    if require_tensor(name, value).dtype not in _DTYPES or value.ndim != rank:
        raise InvalidArgumentError(
            f"{name} is {value.dtype} of shape {list(value.shape)}, but must be a {rank}-D tensor "
            "of integers, such as torch.int32."
        )
    return value  # type: ignore[no-any-return]


def per_request(
    name: str, value: Any, count: int | None = None, device: torch.device = HOST
) -> Tensor:
    """As int64, in which torch can do arithmetic and no product here overflows."""
    if len(index_tensor(name, value)) != count and count is not None:
        raise InvalidArgumentError(f"{name} has {len(value)} entries, but the batch needs {count}.")
    if value.is_meta:
        raise InvalidArgumentError(f"{name} is a meta tensor, but plan reads it. Pass a CPU one.")
    return value.to(device, torch.int64, non_blocking=device != HOST)  # type: ignore[no-any-return]


def require_between(name: str, values: Tensor, least: int, most: int | Tensor, why: str) -> None:
    if (wrong := (values < least) | (values > most)).any():
        i = int(wrong.nonzero()[0])
        limit = most if isinstance(most, int) else int(most[i])
        raise InvalidArgumentError(
            f"{name}[{i}] is {int(values[i])}, but must be from {least} to {limit}: {why}."
        )


class Spans(NamedTuple):
    """An indptr, on the host."""

    offsets: Tensor
    lens: Tensor
    longest: int
    end: int


def read_spans(name: str, indptr: Any, batch_size: int | None = None) -> Spans:
    offsets = per_request(name, indptr, None if batch_size is None else batch_size + 1)
    if not len(offsets):
        raise InvalidArgumentError(f"{name} is empty, but even an empty batch has one offset.")
    lens = offsets.diff()
    shortest, longest = map(int, lens.aminmax()) if len(lens) else (0, 0)
    if shortest < 0 or int(offsets[0]) < 0 or (end := int(offsets[-1])) > _MOST:
        raise InvalidArgumentError(
            f"{name} must hold cumulative offsets, which never fall and go from 0 to 2^31 - 1."
        )
    return Spans(offsets, lens, longest, end)


def longest_of(lens: Tensor) -> int:
    return int(lens.max()) if len(lens) else 0


def bound_of(name: str, given: Any, longest: int) -> int | None:
    if given is not None and integer(name, given, least=0) < longest:
        raise InvalidArgumentError(f"{name}={given}, but a request has {longest} tokens.")
    return None if given is None else int(given)


def require_agreement(name: str, given: Any, source: str, expected: Tensor) -> None:
    """For arguments that only repeat another."""
    if given is None:
        return
    if not torch.equal(per_request(name, require_tensor(name, given).flatten()), expected):
        raise InvalidArgumentError(f"{name} disagrees with {source}. Leave it out.")


class Pages(NamedTuple):
    """A batch's pages as the caller gave them. The last two, if given, win over the others."""

    page_offsets: Any
    page_table: Any
    last_page_len: Any
    seq_lens: Any = None
    block_tables: Any = None


def lens_on_device(
    word: Callable[[str], str], pages: Pages, page_size: int, batch_size: int, device: torch.device
) -> Tensor:
    """KV lengths without waiting for the GPU. What cannot be checked becomes -1, and so NaN."""
    offsets = per_request(word("page_offsets"), pages.page_offsets, batch_size + 1, device)
    entries = len(index_tensor(word("page_table"), pages.page_table))
    if pages.seq_lens is None:
        last = per_request(word("last_page_len"), pages.last_page_len, batch_size, device)
        counts = offsets.diff()
        lens = last.add(counts - 1, alpha=page_size).masked_fill_(counts == 0, 0)
    else:
        lens = per_request("seq_lens", pages.seq_lens, batch_size, device)
    return lens.masked_fill(offsets[1:] > entries, -1)


def lens_on_host(
    word: Callable[[str], str], pages: Pages, page_size: int, batch_size: int
) -> tuple[Spans, Tensor]:
    spans = read_spans(word("page_offsets"), pages.page_offsets, batch_size)
    if pages.block_tables is not None:
        rows, width = index_tensor("block_tables", pages.block_tables, rank=2).shape
        if rows < batch_size:
            raise InvalidArgumentError(f"block_tables has {rows} rows for {batch_size} requests.")
        counts = torch.full_like(spans.lens, width)
    elif (entries := len(index_tensor(word("page_table"), pages.page_table))) < spans.end:
        raise InvalidArgumentError(
            f"{word('page_offsets')} ends at {spans.end}, but {word('page_table')} has {entries} "
            "entries. The offsets count pages, not tokens."
        )
    else:
        counts = spans.lens
    if pages.seq_lens is None:
        name = word("last_page_len")
        # Engines pad a batch with requests that have no pages, and any number here.
        last = per_request(name, pages.last_page_len, batch_size) * (spans.lens > 0)
        require_between(name, last, 0, page_size, "the page size")
        lens = get_seq_lens(spans.offsets, last, page_size)
    else:
        lens = per_request(
            "seq_lens", require_tensor("seq_lens", pages.seq_lens).flatten(), batch_size
        )
    if pages.seq_lens is not None or pages.block_tables is not None:
        holder = word("page_offsets") if pages.block_tables is None else "block_tables"
        require_between("seq_lens", lens, 0, counts * page_size, f"what its pages in {holder} hold")
    return spans, lens


def dense_table(spans: Spans, indices: Tensor) -> Tensor:
    """[requests, pages]. A row's tail repeats valid pages, which NVIDIA's kernels may read."""
    starts = spans.offsets[:-1, None].to(indices.device, non_blocking=True)
    entries = starts + torch.arange(spans.longest, device=indices.device)
    return indices[: spans.end].int()[entries.clamp_(max=spans.end - 1)]
