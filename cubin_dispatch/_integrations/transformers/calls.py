"""The calls that a layer makes."""

from typing import NamedTuple

import torch
from torch import Tensor

from cubin_dispatch._ops.decode import DECODE
from cubin_dispatch._ops.prefill import PREFILL, RAGGED
from cubin_dispatch._ops.rows import ROWS
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._torch.entry import run

_SPELLING = {
    "softmax_scale": "scaling",
    "soft_cap": "softcap",
    "sinks": "s_aux",
    "mask_bits": "attention_mask",
    "q_offsets": "cu_seq_lens_q",
    "kv_offsets": "cu_seq_lens_k",
}
OVER_ROWS = Signature(
    ROWS,
    options="causal window_left window_right soft_cap has_token_pages",
    operands="query key value page_table kv_lens q_offsets mask_bits softmax_scale sinks",
    spelling=_SPELLING,
    kv_layout="HND",
    cache_grows=True,
)
_OVER_SEQUENCES = Signature(
    RAGGED,
    options="causal window_left window_right soft_cap",
    operands="query key value out q_offsets q_len softmax_scale sinks kv_offsets",
    spelling=_SPELLING,
)
_OVER_SLOTS = Signature(
    PREFILL,
    options="causal window_left window_right soft_cap",
    operands="query key value out q_offsets q_len softmax_scale sinks page_offsets page_table "
    "kv_lens",
    spelling=_SPELLING,
    kv_layout="HND",
    cache_grows=True,
)
_ONE_TOKEN_OVER_SLOTS = _OVER_SLOTS.varied(DECODE)


class Logits(NamedTuple):
    scale: float
    soft_cap: float | None
    sinks: Tensor | None
    causal: bool
    window_left: int | None
    window_right: int | None = None


def over_sequences(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    max_q_len: int,
    logits: Logits,
    slots: Tensor | None = None,
) -> Tensor:
    """All are [tokens, heads, head_dim]. `kv_offsets` parts K and V, or else their `slots`."""
    # The kernels skip tokens past the last offset, but the rest of the model reads them.
    out = torch.zeros((*query.shape[:2], value.shape[-1]), dtype=query.dtype, device=query.device)
    options = (logits.causal, logits.window_left, logits.window_right, logits.soft_cap)
    shared = (out, q_offsets, max_q_len, logits.scale, logits.sinks, kv_offsets)
    if slots is None:
        run(_OVER_SEQUENCES, options, (query, key, value, *shared))
    else:
        pages = (key[:, :, None], value[:, :, None])
        signature = _ONE_TOKEN_OVER_SLOTS if max_q_len == 1 else _OVER_SLOTS
        run(signature, options, (query, *pages, *shared, slots.int(), kv_offsets.diff()))
    return out
