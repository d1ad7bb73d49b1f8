"""The native attention API."""

import torch
from torch import Tensor

from cubin_dispatch._api.plan import NATIVE_DECODE, DecodePlan
from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.mla import MLA
from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._ops.prefill import PREFILL, RAGGED
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._torch.entry import Attended, lse_overloads, run

KvCache = Tensor | tuple[Tensor, Tensor]
LatentRows = Tensor | tuple[Tensor, Tensor]  # whole, or their latent and rotary parts

_PREFILL_OPTIONS = (
    "causal window_left window_right chunk_size alibi soft_cap out_dtype return_lse lse_base pdl "
    "batch_invariant"
)
_PREFILL_OPERANDS = (
    "q_len softmax_scale out_scale q_scale k_scale v_scale sinks alibi_slopes key_ranges"
)
_PREFILL = Signature(
    PREFILL,
    options=f"kv_layout {_PREFILL_OPTIONS}",
    operands=f"query key value out lse page_table kv_lens q_offsets {_PREFILL_OPERANDS}",
    spelling={"q_len": "max_q_len"},
)
_RAGGED = Signature(
    RAGGED,
    options=_PREFILL_OPTIONS,
    operands=f"query key value out lse q_offsets kv_offsets {_PREFILL_OPERANDS}",
    spelling={"q_len": "max_q_len"},
)
_MLA = Signature(
    MLA,
    options="latent_dim top_k causal return_lse lse_base pdl batch_invariant",
    operands="query query_rotary key key_rotary out lse page_table kv_lens q_offsets q_len "
    "top_k_lens softmax_scale out_scale sinks draft_mask",
    spelling={"query_rotary": "query[1]", "key_rotary": "kv_cache[1]"},
    kv_layout="HND",
    widens_output=True,
)


def _q_len_of(q_len: int | None, q_offsets: Tensor | None) -> int:
    if q_len is None and q_offsets is not None:
        raise InvalidArgumentError(
            "q_offsets needs q_len as well: the most query tokens that any request has."
        )
    return 1 if q_len is None else q_len


@lse_overloads
def decode(
    query: Tensor,
    kv_cache: KvCache,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    kv_layout: str = "NHD",
    q_len: int | None = None,
    q_offsets: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    out_scale: float | Tensor = 1.0,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    causal: bool = True,
    draft_mask: Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    alibi: bool = False,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base: str = "log2",
    pdl: bool = True,
    batch_invariant: bool = False,
    shared_prefixes: bool = False,
) -> Attended:
    """Attention of each request's newest tokens over its pages.

    query: [tokens, heads, head_dim], request after request.
    kv_cache: (k, v), each [pages, tokens per page, KV heads, head_dim] ("NHD") or with the middle
        axes swapped ("HND"); or one tensor with K and V along a new axis 1.
    page_table, kv_lens: int32 [requests, pages] and [requests]. Lengths include the new tokens.
    q_len: query tokens a request, 1 by default; with int32 [requests + 1] `q_offsets`, the most.
    softmax_scale, out_scale: multiply q.k and the result. The first defaults to head_dim ** -0.5.
    k_scale, v_scale: multiply K and V as well. A tensor is float32, with one element or one for
        each KV head.
    causal: the last query token sees the last key; otherwise every token sees every key.
    draft_mask: 16-bit [tokens, 2 * ceil(q_len / 32)], with a bit for each of its request's query
        tokens that a token sees, low bit first.
    window_left, window_right: how many keys before and after its own a token sees. The second
        needs `causal=False`.
    alibi: adds the head's ALiBi slope * (key position - query position) to each logit.
    alibi_slopes: float32 [heads], in place of the standard slopes. It implies `alibi`.
    sinks: [heads], in float32 or, on Hopper, 16 bits; exp(sink) joins the softmax's denominator.
    soft_cap: logits become soft_cap * tanh(logit / soft_cap).
    lse_base: "log2", or "ln" for a natural logarithm.
    pdl: let the launch overlap the end of the previous kernel.
    batch_invariant: a request's output is bitwise the same in any batch, at some cost in speed.
    shared_prefixes: look for page tables that begin alike, and read those pages once for a group.

    Returns `out`, or `(out, lse)` with `return_lse`. LSE is float32 [tokens, heads].
    """
    if q_len is None:
        q_len = 1 if q_offsets is None else _q_len_of(q_len, q_offsets)
    key, value = (kv_cache, ...) if type(kv_cache) is Tensor else split_cache(kv_cache)
    return run(
        NATIVE_DECODE,
        (kv_layout, causal, window_left, window_right, alibi, soft_cap, out_dtype,
         return_lse, lse_base, pdl, batch_invariant, shared_prefixes),
        (query, key, value, out, lse, page_table, kv_lens, q_offsets, q_len, softmax_scale,
         out_scale, k_scale, v_scale, sinks, alibi_slopes, draft_mask),
    )  # fmt: skip


def plan_decode(
    query: Tensor,
    kv_cache: KvCache,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    kv_layout: str = "NHD",
    q_len: int | None = None,
    q_offsets: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    out_scale: float | Tensor = 1.0,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    causal: bool = True,
    draft_mask: Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    alibi: bool = False,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base: str = "log2",
    pdl: bool = True,
    batch_invariant: bool = False,
    shared_prefixes: bool = False,
) -> DecodePlan:
    """Takes the arguments of `decode`, checks them and loads the kernel, but launches nothing."""
    options = (kv_layout, causal, window_left, window_right, alibi, soft_cap, out_dtype,
               return_lse, lse_base, pdl, batch_invariant, shared_prefixes)  # fmt: skip
    held = (page_table, kv_lens, q_offsets, _q_len_of(q_len, q_offsets), softmax_scale, out_scale,
            k_scale, v_scale, sinks, alibi_slopes, draft_mask)  # fmt: skip
    return DecodePlan(options, query, kv_cache, out, lse, held)


@lse_overloads
def prefill(
    query: Tensor,
    kv_cache: KvCache,
    page_table: Tensor,
    kv_lens: Tensor,
    q_offsets: Tensor,
    max_q_len: int,
    *,
    kv_layout: str = "NHD",
    causal: bool = True,
    softmax_scale: float | Tensor | None = None,
    out_scale: float | Tensor = 1.0,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    chunk_size: int | None = None,
    key_ranges: Tensor | None = None,
    alibi: bool = False,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base: str = "log2",
    pdl: bool = True,
    batch_invariant: bool = False,
) -> Attended:
    """Attention of many new tokens a request over its pages.

    q_offsets: int32 [requests + 1]; where each request's tokens start in `query`.
    max_q_len: no request has more query tokens.
    q_scale: multiplies Q, as `k_scale` does K.
    chunk_size: a power of two; a token sees no key before the start of its own chunk.
    key_ranges: int32 [tokens, 2]; a token sees no key before its first number, or from its
        second on. They count from the request's first key.

    The other arguments, and the result, are as for `decode`.
    """
    key, value = (kv_cache, ...) if type(kv_cache) is Tensor else split_cache(kv_cache)
    return run(
        _PREFILL,
        (kv_layout, causal, window_left, window_right, chunk_size, alibi, soft_cap, out_dtype,
         return_lse, lse_base, pdl, batch_invariant),
        (query, key, value, out, lse, page_table, kv_lens, q_offsets, max_q_len, softmax_scale,
         out_scale, q_scale, k_scale, v_scale, sinks, alibi_slopes, key_ranges),
    )  # fmt: skip


@lse_overloads
def prefill_ragged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    max_q_len: int,
    *,
    causal: bool = True,
    softmax_scale: float | Tensor | None = None,
    out_scale: float | Tensor = 1.0,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    chunk_size: int | None = None,
    key_ranges: Tensor | None = None,
    alibi: bool = False,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base: str = "log2",
    pdl: bool = True,
    batch_invariant: bool = False,
) -> Attended:
    """`prefill` without pages.

    key, value: [tokens, KV heads, head_dim], request after request. V's head_dim may differ.
    kv_offsets: int32 [requests + 1]; where each request's tokens start in them.
    """
    return run(
        _RAGGED,
        (causal, window_left, window_right, chunk_size, alibi, soft_cap, out_dtype, return_lse,
         lse_base, pdl, batch_invariant),
        (query, key, value, out, lse, q_offsets, kv_offsets, max_q_len, softmax_scale, out_scale,
         q_scale, k_scale, v_scale, sinks, alibi_slopes, key_ranges),
    )  # fmt: skip


def _latent_and_rotary(name: str, rows: LatentRows) -> tuple[Tensor, Tensor | None]:
    if not isinstance(rows, (tuple, list)):
        return rows, None
    if len(rows) != 2 or rows[1] is None:
        raise InvalidArgumentError(f"{name} must be a tensor, or a (latent, rotary) pair of them.")
    return rows[0], rows[1]


@lse_overloads
def mla_decode(
    query: LatentRows,
    kv_cache: LatentRows,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    softmax_scale: float | Tensor,
    latent_dim: int = 512,
    q_len: int | None = None,
    q_offsets: Tensor | None = None,
    top_k: int | None = None,
    top_k_lens: Tensor | None = None,
    causal: bool = True,
    draft_mask: Tensor | None = None,
    out_scale: float | Tensor = 1.0,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base: str = "log2",
    pdl: bool = True,
    batch_invariant: bool = False,
) -> Attended:
    """`decode` over a latent cache: one KV head, whose V is the first `latent_dim` columns of K.

    query: [tokens, heads, width], or [requests, q_len, heads, width].
    kv_cache: [pages, tokens per page, width]; or uint8 rows of 656 bytes, in vLLM's `fp8_ds_mla`
        format. Either argument may be a pair instead, of its latent and its rotary columns.
    softmax_scale: has no default, since it follows from the model's head_dim and not from `width`.
    top_k: makes `page_table` [tokens, top_k]: the cache rows that each query token attends over,
        as page * tokens per page + slot, then -1s. `top_k_lens`, int32 [tokens], counts them.

    `out` has the query's shape, but `latent_dim` columns, and defaults to bf16 for an e4m3 query.
    """
    if softmax_scale is None:
        raise InvalidArgumentError("softmax_scale must be given: MLA's widths do not reveal it.")
    query_rotary = key_rotary = None
    if type(query) is not Tensor or type(kv_cache) is not Tensor:
        query, query_rotary = _latent_and_rotary("query", query)
        kv_cache, key_rotary = _latent_and_rotary("kv_cache", kv_cache)
    if q_len is None and isinstance(query, Tensor) and query.ndim == 3:
        q_len = _q_len_of(q_len, q_offsets)
    return run(
        _MLA,
        (latent_dim, top_k, causal, return_lse, lse_base, pdl, batch_invariant),
        (query, query_rotary, kv_cache, key_rotary, out, lse, page_table, kv_lens, q_offsets, q_len,
         top_k_lens, softmax_scale, out_scale, sinks, draft_mask),
    )  # fmt: skip
