"""Which keys the tokens of one forward pass see, in the form that the kernels read."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._ops.masks import pack_bits

Sizes = tuple[int, int, int]  # rows, query tokens of a row, and the length of K
Packing = tuple[Tensor, Tensor]  # where each sequence's queries and keys begin


class _MaskWasRead(UnsupportedProblemError, AttributeError):
    """Also an AttributeError, so that `hasattr` can probe a mask."""


def _refuse_reading(how: str) -> NoReturn:
    raise _MaskWasRead(
        f"This model computes with its attention mask itself ({how}), instead of handing it to "
        'the attention function, so it cannot run with attn_implementation="cubin_dispatch". '
        'Load it with "sdpa" or "eager".'
    )


class Mask:
    """Built once a step and shared by the layers. Each row of the batch is one request.

    It is no tensor on purpose. A long prompt's dense mask would take gigabytes, and a model that
    added anything but eager's mask to its logits would be silently wrong.

    Nothing in it but tensors changes from one step over a static cache to the next, so a compiled
    forward pass is not compiled again.
    """

    ndim = 4  # tells transformers that the mask is finished

    def __init__(
        self,
        sizes: Sizes,
        kv_lens: Tensor,
        *,
        causal: bool = False,
        window_left: int | None = None,
        window_right: int | None = None,
        bits: Tensor | None = None,
        tokens: Tensor | None = None,
        sequence_offsets: Tensor | None = None,
        is_open: bool = False,
    ) -> None:
        self.sizes = sizes
        self.kv_lens = kv_lens
        self.causal = causal
        self.window_left = window_left
        self.window_right = window_right
        self.bits = bits  # uint8 [rows or 1, query tokens or 1, bytes], on top of the rest
        self.tokens = tokens  # for one query token: [rows or 1, keys], those that it sees first
        self.sequence_offsets = sequence_offsets  # of sequences that are packed into the rows
        self.is_open = is_open  # hides nothing, so it fits any shape
        counting = torch.arange(sizes[0] + 1, dtype=torch.int32, device=kv_lens.device)
        self.row_pages = counting[:-1, None]
        self.q_offsets = counting if sizes[1] == 1 else counting * sizes[1]
        self.repeat: Any = None  # the latest layer's settings, held call and other operands
        self._token_tables: list[tuple[int, Tensor]] = []

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes[0], 1, *self.sizes[1:]

    def token_table(self, tokens: Tensor, row_pitch: int) -> Tensor:
        """`tokens` as pages of one token, in a cache whose rows begin `row_pitch` tokens apart."""
        for pitch, table in self._token_tables:
            if pitch == row_pitch:
                return table
        table = torch.add(tokens, self.row_pages, alpha=row_pitch).int()
        self._token_tables.append((row_pitch, table))
        return table

    def contiguous(self) -> "Mask":
        """`generate` calls this on a static cache's masks, in transformers 5.18 to 5.23."""
        return self

    def to(self, device: Any = None, non_blocking: bool = False, **others: Any) -> "Mask":
        """accelerate calls this for layers that are spread over several GPUs."""
        if others or not isinstance(device, (torch.device, str, int)):
            _refuse_reading("it converts it")
        if torch.device(device) == self.kv_lens.device:
            return self
        moved = object.__new__(Mask)
        for name, value in vars(self).items():
            setattr(moved, name, value.to(device) if isinstance(value, Tensor) else value)
        moved.repeat, moved._token_tables = None, []
        return moved

    def __getattr__(self, name: str) -> NoReturn:
        _refuse_reading(f"it reads .{name}")

    def __getitem__(self, index: Any) -> "Mask":
        """Gemma 4's later layers take only the last query tokens, with `[:, :, -count:, :]`."""
        match index:
            case (
                slice(start=None, stop=None, step=None),
                slice(start=None, stop=None, step=None),
                slice(start=int(start), stop=None, step=None),
                slice(start=None, stop=None, step=None),
            ) if start <= 0:
                return self._of_last_queries(-start) if 0 < -start < self.sizes[1] else self
        _refuse_reading("it indexes it")

    def _of_last_queries(self, count: int) -> "Mask":
        """The kernels align the last query with the last key, so only the bits change."""
        rows, q_len, kv_len = self.sizes
        bits = None if self.bits is None else self.bits[:, -count:]
        if (offsets := self.sequence_offsets) is not None:
            bits = same_sequence_bits((offsets, offsets), rows, q_len, count)
        return Mask(
            (rows, count, kv_len),
            self.kv_lens,
            causal=self.causal,
            window_left=self.window_left,
            window_right=self.window_right if count > 1 else None,
            bits=bits,
            is_open=self.is_open,
        )

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse_reading(f"it passes it to {function.__name__}")


def lengths(rows: int, length: int | Tensor, device: torch.device | str) -> Tensor:
    if isinstance(length, Tensor):
        return length.to(torch.int32).repeat(rows)
    return torch.full((rows,), length, dtype=torch.int32, device=device)


def same_sequence_bits(packing: Packing, rows: int, length: int, last_queries: int) -> Tensor:
    tokens = torch.arange(rows * length, dtype=torch.int32, device=packing[0].device)
    queries, keys = (torch.bucketize(tokens, x, right=True).view(rows, length) for x in packing)
    return pack_bits(queries[:, -last_queries:, None] == keys[:, None, :])


def of_visible_keys(visible: Tensor) -> Mask:
    """For one query token a row, from boolean [rows, keys].

    A list of keys suits the decode kernel, which takes no mask, and hidden keys are never read.
    """
    rows, keys = visible.shape
    tokens = visible.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    return Mask((rows, 1, keys), visible.sum(1, dtype=torch.int32), tokens=tokens)
