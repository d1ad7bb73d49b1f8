"""From an MLA decode call's arguments to a problem: one KV head, whose V is the start of K."""

from itertools import compress
from numbers import Integral
from typing import Any

import torch

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import (
    SCALED_ROW,
    SCALED_ROW_BYTES,
    AttentionProblem,
    DType,
    Operand,
    Phase,
)
from cubin_dispatch._core.sizes import larger
from cubin_dispatch._ops.attention import AttentionCall, attention_results, paged_varying_axes
from cubin_dispatch._ops.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    fold_leading_axes,
    integer,
    one_of,
    require_shape,
    with_axes,
    with_unit_axis,
)
from cubin_dispatch._ops.decode import describe_draft_mask
from cubin_dispatch._ops.signature import Arguments, Operation, Result


def _describe_query(call: AttentionCall) -> tuple[Operand, Any]:
    """[tokens, heads, width], and the query length that was given or that the shape shows."""
    query, q_len = call.operand("query", FLOAT_DTYPES), call.given.q_len
    is_ragged = call.given.q_offsets is not None
    if len(query.shape) == 4 and not is_ragged:
        if q_len is not None and integer(call.name("q_len"), q_len, 0) != query.shape[1]:
            raise InvalidArgumentError(
                f"query has {query.shape[1]} tokens a request, but {call.name('q_len')}={q_len}."
            )
        return fold_leading_axes(query), larger(query.shape[1], 1)
    if len(query.shape) != 3 or q_len is None:
        raise InvalidArgumentError(
            f"query has shape {list(query.shape)}, but must be [requests, q_len, heads, width]; "
            f"or [tokens, heads, width], with {call.name('q_offsets')} and {call.name('q_len')}."
        )
    return query, q_len


def _describe_pool(call: AttentionCall, slot: str, name: str) -> Operand:
    """[pages, 1, tokens per page, width], from that or from the same without the 1."""
    layout = call.given.kv_layout
    one_of("kv_layout", layout, ("HND", "NHD"))
    pool = given = call.operand(slot, FLOAT_DTYPES, name=name)
    if len(pool.shape) == 3:
        pool = with_unit_axis(pool, 1)
    elif len(pool.shape) == 4 and layout == "NHD":
        pool = with_axes(pool, 0, 2, 1, 3)
    if len(pool.shape) != 4 or pool.shape[1] != 1 or 0 in pool.shape[2:]:
        axes = "tokens per page, 1" if layout == "NHD" else "1, tokens per page"
        raise InvalidArgumentError(
            f"{given.name} has shape {list(given.shape)}, but must be [pages, {axes}, width], "
            "with or without the 1."
        )
    return pool


def _has_rotary_columns(call: AttentionCall, slot: str, name: str) -> bool:
    """Checks the tensor that is given as the rotary part of that one."""
    latent, rotary = call.layout(slot), call.layout(f"{slot}_rotary")
    if latent.dtype != rotary.dtype or latent.shape[:-1] != rotary.shape[:-1]:
        raise InvalidArgumentError(
            f"{name} is {latent.dtype} of shape {list(latent.shape)}, and "
            f"{call.name(f'{slot}_rotary')} is {rotary.dtype} of shape {list(rotary.shape)}. They "
            "may differ only in their last axis."
        )
    return rotary.shape[-1] != 0


def _describe_query_rotary(call: AttentionCall, query: Operand) -> Operand | None:
    if call.given.query_rotary is None or not _has_rotary_columns(call, "query", query.name):
        return None
    rotary = call.operand("query_rotary", FLOAT_DTYPES)
    return fold_leading_axes(rotary) if len(rotary.shape) == 4 else rotary


def _describe_scaled_rows(pool: Operand, has_rotary: bool) -> dict[str, Operand]:
    """A model without rotary columns leaves their bytes unused."""
    if any(stride % 16 for stride in pool.strides[:-1]):
        raise UnsupportedProblemError(
            f"{pool.name} has page and token strides of {pool.strides[:-1:2]} bytes, but each must "
            "be a multiple of 16. The cache is never copied: allocate it with aligned rows."
        )
    parts, offset = {}, 0
    for field, dtype, width in SCALED_ROW[: None if has_rotary else -1]:
        parts[field] = pool._replace(
            name=f"{pool.name} in fp8_ds_mla rows",
            dtype=dtype,
            shape=(*pool.shape[:-1], width),
            strides=(*(stride // dtype.itemsize for stride in pool.strides[:-1]), 1),
            offset_bytes=offset,
        )
        offset += width * dtype.itemsize
    return parts


def _describe_cache(call: AttentionCall, query_width: int) -> dict[str, Operand]:
    """AttentionProblem's `key`, and its `key_rotary` and `latent_scales` if there are any."""
    key = _describe_pool(call, "key", call.name("kv_cache"))
    if call.given.key_rotary is not None:
        if not _has_rotary_columns(call, "key", key.name):
            return {"key": key}
        return {"key": key, "key_rotary": _describe_pool(call, "key_rotary", "")}
    if key.dtype in (DType.NVFP4, DType.E4M3) and key.shape[-1] == SCALED_ROW_BYTES:
        return _describe_scaled_rows(key, has_rotary=query_width != SCALED_ROW[0][2])
    return {"key": key}


def _whole(latent: Operand, rotary: Operand | None) -> Operand:
    """For its width alone."""
    if rotary is None:
        return latent
    return latent._replace(shape=(*latent.shape[:-1], latent.shape[-1] + rotary.shape[-1]))


def _latent_dim(call: AttentionCall, key: Operand, parts: list[Operand]) -> int:
    """Each of `parts` is known to have the latent columns and no others."""
    name, width, rope_dim = call.name("latent_dim"), key.shape[-1], call.given.rope_dim
    latent_dim = integer(name, call.given.latent_dim, least=1)
    if latent_dim > width or (
        rope_dim is not None and latent_dim + integer("qk_rope_head_dim", rope_dim, 0) != width
    ):
        rest = "" if rope_dim is None else f" and qk_rope_head_dim={rope_dim}"
        raise InvalidArgumentError(
            f"query and {key.name} have {width} columns, which does not fit "
            f"{name}={latent_dim}{rest}. A row is the latent part, then the rotary part."
        )
    for part in parts:
        if part.shape[-1] != latent_dim:
            raise InvalidArgumentError(
                f"{part.name} has {part.shape[-1]} latent columns, but {name}={latent_dim}. They "
                "must match."
            )
    return latent_dim


def _describe_rows(call: AttentionCall, query: Operand) -> dict[str, Any]:
    """AttentionProblem's `value`, and the other fields for the parts of the query and the cache."""
    query_rotary = _describe_query_rotary(call, query)
    whole_query = _whole(query, query_rotary)
    cache = _describe_cache(call, whole_query.shape[-1])
    key = cache["key"]
    whole_key = _whole(key, cache.get("key_rotary"))
    call.check_heads(whole_query, whole_key)
    has_parts = (
        call.given.query_rotary is not None,
        call.given.key_rotary is not None or len(cache) > 1,
    )
    latent_dim = _latent_dim(call, whole_key, list(compress((query, key), has_parts)))
    value = key._replace(shape=(*key.shape[:-1], latent_dim))
    return {**cache, "query_rotary": query_rotary, "value": value}


def _describe_selection(call: AttentionCall, query: Operand) -> dict[str, Any]:
    """Which cache rows each query token attends over."""
    rows, tokens = call.operand("page_table", INDEX_DTYPES), query.shape[0]
    top_k = call.given.top_k
    if top_k is ...:  # as many as there are
        top_k = rows.shape[-1] if rows.shape else 1
    top_k = integer(call.name("top_k"), top_k, least=1)
    leading = call.given.query.shape[:-2] if len(rows.shape) != 2 else (tokens,)
    require_shape(rows, (*leading, top_k), f"{top_k} cache rows for each query token")
    if (counts := call.optional("top_k_lens", INDEX_DTYPES)) is not None:
        if len(counts.shape) == 2 and counts.shape == call.given.query.shape[:-2]:
            counts = fold_leading_axes(counts)
        if counts.shape != (tokens,) or counts.strides[0] > 1:
            raise InvalidArgumentError(
                f"{counts.name} must hold {tokens} contiguous counts, one for each query token."
            )
    rows = fold_leading_axes(rows) if len(rows.shape) == 3 else rows
    return {"page_table": None, "sparse_rows": rows, "top_k_lens": counts}


def _describe(given: Arguments) -> AttentionProblem:
    call = AttentionCall(given)
    query, q_len = _describe_query(call)
    rows = _describe_rows(call, query)
    batch_size, q_len, q_offsets = call.requests(query, q_len)
    top_k = call.given.top_k
    if top_k is ... or (top_k is not None and integer(call.name("top_k"), top_k, least=0)):
        keys = _describe_selection(call, query)
    elif call.given.top_k_lens is not None:
        raise InvalidArgumentError(f"{call.name('top_k_lens')} needs {call.name('top_k')} as well.")
    else:
        keys = call.pages(batch_size)
    if call.given.window_cache is not None:
        keys["window_cache"] = window_cache = _describe_pool(call, "window_cache", "")
        call.check_heads(query, window_cache)
    draft_mask = describe_draft_mask(call, query.shape[0], q_len)
    if draft_mask is not None and "sparse_rows" in keys:
        raise InvalidArgumentError(
            f"{draft_mask.name} says which keys a token sees, and so does its list of "
            f"{call.name('top_k')} rows. Leave the mask out, and the hidden rows out of the list."
        )
    return call.problem(
        Phase.MLA,
        query,
        batch_size=batch_size,
        draft_mask=draft_mask,
        **rows,
        max_q_len=q_len,
        q_offsets=q_offsets,
        kv_lens=call.kv_lens(batch_size),
        **keys,
    )


def _results(given: Arguments) -> tuple[Result, Result]:
    (shape, dtype), lse = attention_results(given)
    width = int(given.latent_dim) if isinstance(given.latent_dim, Integral) else given.latent_dim
    is_width = isinstance(width, (int, torch.SymInt)) and width > 0
    return ((*shape[:-1], width) if is_width else shape, dtype), lse


def _is_evenly_aligned(part: torch.Tensor) -> bool:
    token, head, column = part.stride()
    is_even = column == 1 and token == head * part.shape[1]
    return is_even and (head * part.element_size() | part.data_ptr()) % 16 == 0


def may_stay_apart(latent: torch.Tensor, rotary: torch.Tensor) -> bool:
    """Whether every kernel that takes a query in two parts can read these without a copy."""
    return latent.ndim == 3 and _is_evenly_aligned(latent) and _is_evenly_aligned(rotary)


def _varying_axes(given: Arguments) -> dict[str, slice]:
    axes = paged_varying_axes(given)
    return axes | {"query_rotary": axes["query"]}


MLA = Operation("mla", _describe, _results, _varying_axes)
