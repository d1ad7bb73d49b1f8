"""What a call looks like, without its tensors."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import torch

from tools.cases.realistic import NOISE, Data

BF16, FP16 = torch.bfloat16, torch.float16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPE_NAMES = {BF16: "bf16", FP16: "fp16", E4M3: "e4m3", E5M2: "e5m2"}
# Of the query and the cache.
DECODE_DTYPES = [(BF16, BF16), (FP16, FP16), (BF16, E4M3), (FP16, E4M3), (E4M3, E4M3)]
PREFILL_DTYPES = [*DECODE_DTYPES, (E5M2, E5M2)]
MLA_DTYPES = DECODE_DTYPES
ROTARY_DIM = 64


class Fork(NamedTuple):
    """`request` begins with the first `keys` keys of `source`, and the pages that they fill."""

    request: int
    source: int
    keys: int


@dataclass(frozen=True)
class Spec:
    kind: Literal["decode", "prefill", "mla"]
    q_lens: list[int]
    kv_lens: list[int]
    dtypes: tuple[torch.dtype, torch.dtype] = (BF16, BF16)
    heads: int = 8
    kv_heads: int = 1
    widths: tuple[int, int] = (128, 128)  # of K and of V
    page_size: int | None = 16  # None: prefill without pages
    kv_layout: str = "NHD"
    data: Data = NOISE
    e4m3_output: bool = False
    has_sinks: bool = False
    sinks_dtype: torch.dtype = torch.float32
    has_alibi_slopes: bool = False
    # A tree of drafts in decode and MLA; in prefill, bits, block-sparse bits, items or key ranges.
    mask: Literal["tree", "bits", "blocks", "items", "ranges"] | None = None
    has_flat_table: bool = False  # prefill goes through FlashInfer's wrapper even without a mask
    top_k: int | None = None
    has_top_k_lens: bool = False
    has_scaled_rows: bool = False  # MLA's e4m3 cache is in the fp8_ds_mla format
    apart: tuple[Literal["query", "cache"], ...] = ()  # whose rotary part is a tensor of its own
    options: dict[str, Any] = field(default_factory=dict)  # numbers and flags of the native API
    forks: tuple[Fork, ...] = field(default=(), repr=False)  # applied in turn, so they can nest

    @property
    def softmax_scale(self) -> float:
        head_dim = 192 if self.kind == "mla" else self.widths[0]
        return self.options.get("softmax_scale", head_dim**-0.5)

    @property
    def out_dtype(self) -> torch.dtype:
        return E4M3 if self.e4m3_output else FP16 if self.dtypes[0] == FP16 else BF16

    def __str__(self) -> str:
        shown = [each.name for each in fields(self)[3:] if each.repr]
        rest = [*(f"{name}={getattr(self, name)}" for name in shown), f"{len(self.forks)} forks"]
        return (
            f"{self.kind} of {len(self.kv_lens)} requests, {min(self.q_lens)} to "
            f"{max(self.q_lens)} queries over {min(self.kv_lens)} to {max(self.kv_lens)} keys; "
            + ", ".join(rest).replace("torch.", "")
        )
