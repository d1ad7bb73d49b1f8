"""What a selector is asked: a call without its data, and a description of the GPU."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class DType(enum.IntEnum):
    """Element types of attention operands. The numbers appear in keys and in kernels."""

    BF16 = 0
    FP16 = 1
    E4M3 = 2
    E5M2 = 3
    NVFP4 = 4  # two values a byte
    FP32 = 5
    INT32 = 6
    UINT16 = 7

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def itemsize(self) -> int:
        """Bytes in one stored element."""
        return (2, 2, 1, 1, 1, 4, 4, 2)[self]


@dataclass(frozen=True)
class Scalar:
    """A number that may change from call to call without a new selection.

    Each call comes with one tuple of such numbers and of tensors; `slot` indexes it.
    """

    name: str
    slot: int


@dataclass(frozen=True)
class Operand:
    """A strided view of one of the call's tensors, whose address arrives in `slot`."""

    name: str
    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 for an axis of size 1, whatever torch says
    offset_bytes: int = 0

    @property
    def stride_bytes(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)


@dataclass(frozen=True)
class Scale:
    """`factor`, times a number given with each call or a float32 that the kernel reads."""

    source: Scalar | Operand | None
    factor: float = 1.0


@dataclass(frozen=True)
class Workspace:
    """Scratch memory. The first `reserved_bytes` belong to other kernels' counters."""

    name: str
    slot: int
    reserved_bytes: int = 0
    given_bytes: int | None = None  # None: allocated for the caller, as large as needed


@dataclass(frozen=True)
class Problem:
    """One causal attention call over a paged cache, already checked for consistency."""

    query: Operand  # [tokens, heads, width]
    key: Operand  # [pages, KV heads, tokens per page, width]
    value: Operand
    out: Operand  # [tokens, heads, width]
    page_table: Operand  # [requests, 1 or 2, pages]; of two rows, the second is V's
    kv_lens: Operand
    workspace: Workspace
    batch_size: int
    max_q_len: int
    qk_scale: Scale
    out_scale: Scale
    lse: Operand | None = None  # [tokens, heads]
    returns_lse: bool = False
    q_offsets: Operand | None = None  # None: every request has max_q_len tokens
    sinks: Operand | None = None
    draft_mask: Operand | None = None  # [tokens, 16-bit words]
    window_left: int | None = None
    soft_cap: float | None = None
    pdl: bool = True

    @property
    def num_kv_heads(self) -> int:
        return self.key.shape[1]

    @property
    def group_size(self) -> int:
        return self.query.shape[1] // self.num_kv_heads

    @property
    def tokens_per_page(self) -> int:
        return self.key.shape[2]


@dataclass(frozen=True)
class Device:
    arch: int  # 90 for sm_90
    sm_count: int
