"""Appends new tokens to a paged cache, each at a position of its request.

A token is skipped if its request or position is negative, or names no page of that request.
Of `kv_last_page_len` only the length counts, since the positions say where the tokens go.
"""

from torch import Tensor

from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._ops.signature import Operation, Signature
from cubin_dispatch._ops.write_cache import WRITE_CACHE, WRITE_MLA_CACHE
from cubin_dispatch._torch.entry import run

_INDICES = {
    "requests": "batch_indices",
    "positions": "positions",
    "page_table": "kv_indices",
    "page_offsets": "kv_indptr",
    "kv_lens": "kv_last_page_len",
}


def _signature(operation: Operation, options: str, **spelling: str) -> Signature:
    operands = " ".join(("key value out value_out", *_INDICES))
    return Signature(operation, options, operands, spelling=spelling | _INDICES)


_KV = _signature(
    WRITE_CACHE, "kv_layout", key="append_key", value="append_value", out="paged_kv_cache"
)
_MLA = _signature(
    WRITE_MLA_CACHE,
    "",
    key="append_ckv",
    value="append_kpe",
    out="ckv_cache",
    value_out="kpe_cache",
)


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """K and V are [tokens, KV heads, head_dim]. Their pages must be in `kv_indices` already."""
    k_pool, v_pool = split_cache(paged_kv_cache)
    indices = (batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)
    run(_KV, (kv_layout,), (append_key, append_value, k_pool, v_pool, *indices))


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor | None,
    kpe_cache: Tensor | None,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """The new parts are [tokens, width], and their caches [pages, tokens per page, width]."""
    indices = (batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)
    run(_MLA, (), (append_ckv, append_kpe, ckv_cache, kpe_cache, *indices))
