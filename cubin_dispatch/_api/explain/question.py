"""The calls that `explain` can be asked about."""

from dataclasses import dataclass, replace
from typing import Any

ROPE_DIM = 64
SCALED_ROWS = "fp8_ds_mla"


@dataclass(frozen=True)
class Question:
    """One call, in the words of `explain`'s flags. The defaults are Llama-3-8B's."""

    phase: str = "decode"
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    head_dim_v: int | None = None
    dtype: str = "bf16"
    kv_dtype: str | None = None
    out_dtype: str | None = None
    page_size: int = 16
    batch: int = 8
    q_len: int = 1
    kv_len: int = 4096
    window: int | None = None
    soft_cap: float | None = None
    top_k: int | None = None
    non_causal: bool = False
    skip_softmax: bool = False
    window_right: int | None = None
    alibi: bool = False

    def but(self, changes: dict[str, Any]) -> "Question":
        """An MLA model's prefill reads keys that were expanded from the cache, not its rows."""
        if self.phase == "ragged" and changes.get("kv_dtype") == SCALED_ROWS:
            changes = changes | {"kv_dtype": None}
        return replace(self, **changes)


_PREFILL = Question(phase="prefill", batch=1, q_len=4096)
USUAL = {
    "decode": Question(),
    "prefill": _PREFILL,
    "ragged": replace(_PREFILL, phase="ragged"),
    "mla": Question(phase="mla", heads=128, kv_heads=1, head_dim=576, page_size=64),
}
DTYPES = ("bf16", "fp16", "e4m3", "e5m2")
CHOICES = {
    "phase": tuple(USUAL),
    "dtype": DTYPES,
    "kv_dtype": (*DTYPES, "nvfp4", SCALED_ROWS),
    "out_dtype": (*DTYPES, "nvfp4"),
}
