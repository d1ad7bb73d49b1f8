"""From FMHAv2's arguments to a problem. Its layouts are all strided views of Q, K and V."""

from typing import Any

import torch

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import AttentionProblem, Operand, Phase
from cubin_dispatch._ops.attention import (
    AttentionCall,
    attention_results,
    paged_varying_axes,
    unpaged_varying_axes,
)
from cubin_dispatch._ops.call import Call
from cubin_dispatch._ops.checks import FLOAT_DTYPES, integer, one_of, with_axes, without_axis_1
from cubin_dispatch._ops.prefill import describe_logits, kv_offsets_of, ragged_requests, unpaged
from cubin_dispatch._ops.signature import Arguments, Operation, Result

PAGED_LAYOUTS = {"Q_PAGED_KV_HND": "HND", "Q_PAGED_KV_NHD": "NHD"}
BIDIRECTIONAL = "bidirectional_sliding_window"
_MASK_MODES = ("padding", "causal", "sliding_window", "chunked", BIDIRECTIONAL)


def _lowered(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    value = value.lower() if isinstance(value, str) else value
    one_of(name, value, choices)
    return value


def _check_bidirectional(window_left: int, chunk_size: int, alibi: bool) -> None:
    if window_left < 0:
        raise InvalidArgumentError(
            f"mask_mode={BIDIRECTIONAL!r} needs window_left, the number of keys that a token sees "
            "to each side. For all keys, pass mask_mode='padding'."
        )
    if chunk_size or alibi:
        raise InvalidArgumentError(
            f"{'chunked_attention_size' if chunk_size else 'pos_encoding_mode'} goes with causal "
            f"attention, but mask_mode is {BIDIRECTIONAL!r}. Leave it out, or change the mode."
        )


def _apply_mask_mode(given: Arguments) -> None:
    mode, encoding = given.mask_mode, given.pos_encoding_mode
    window_left, chunk_size = given.window_left, given.chunk_size
    mode = _lowered("mask_mode", mode, _MASK_MODES)
    alibi = _lowered("pos_encoding_mode", encoding, (None, "none", "alibi")) == "alibi"
    window_left = -1 if window_left is None else integer("window_left", window_left, least=-1)
    chunk_size = 0 if chunk_size is None else integer("chunked_attention_size", chunk_size, least=0)
    if mode == "padding" and (window_left >= 0 or chunk_size):
        raise InvalidArgumentError(
            f"{'chunked_attention_size' if chunk_size else 'window_left'} goes with causal "
            "attention, but mask_mode is 'padding'. Leave it out, or change the mode."
        )
    if mode == "causal" and window_left == 0 and not chunk_size:
        window_left = -1  # as in FlashInfer
    if mode == BIDIRECTIONAL:
        _check_bidirectional(window_left, chunk_size, alibi)
        given.window_right = window_left
    given.causal, given.alibi = mode not in ("padding", BIDIRECTIONAL) or alibi, alibi
    given.window_left, given.chunk_size = window_left, chunk_size or None


def _unstack(call: Call, name: str, count: int) -> list[Operand]:
    stack = call.operand(name, FLOAT_DTYPES, f"tokens, {count}, heads, head_dim")
    if stack.shape[1] != count:
        raise InvalidArgumentError(
            f"{stack.name} has shape {list(stack.shape)}, but must be [tokens, {count}, heads, "
            "head_dim] in this input_layout."
        )
    first = with_axes(stack, 0, 2, 3)
    return [first._replace(offset_bytes=i * stack.stride_bytes[1]) for i in range(count)]


def _from_one_base(key: Operand, value: Operand, distance_bytes: int) -> Operand:
    """One pool that reaches from K's first page to V's last."""
    page_elements = key.shape[1] * key.shape[2] * key.shape[3]
    pages, rest = divmod(distance_bytes, page_elements * key.dtype.itemsize)
    is_alike = (key.dtype, key.shape, key.strides) == (value.dtype, value.shape, value.strides)
    is_packed = key.shape[0] < 2 or key.strides[0] == page_elements
    if rest or not (is_alike and is_packed and 0 <= pages < 1 << 31):
        raise UnsupportedProblemError(
            "block_tables of shape [requests, 2, pages] counts pages from the start of k_cache, "
            "so k_cache and v_cache must be contiguous and alike, with v_cache a whole number of "
            f"pages later; it is {distance_bytes} bytes later. Cut both from one buffer, or pass "
            "block_tables as [requests, pages]."
        )
    return key._replace(
        shape=(pages + key.shape[0], *key.shape[1:]), strides=(page_elements, *key.strides[1:])
    )


def _out_dtype(given: Arguments) -> Any:
    dtype = given.out_dtype
    return getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype


def _describe(given: Arguments) -> AttentionProblem:
    layout, v_distance_bytes = given.input_layout, given.v_distance_bytes
    one_of("save_softmax_stats", given.return_lse, (False, True))
    given.kv_layout, given.out_dtype = PAGED_LAYOUTS.get(layout), _out_dtype(given)
    _apply_mask_mode(given)
    call = AttentionCall(given)

    axes = "tokens, heads, head_dim"
    if layout == "PACKED_QKV":
        query, key, value = _unstack(call, "query", 3)
    else:
        query = call.operand("query", FLOAT_DTYPES, axes)
        if layout == "CONTIGUOUS_Q_KV":
            key, value = _unstack(call, "key", 2)
        elif layout == "SEPARATE_Q_K_V":
            key, value = (call.operand(name, FLOAT_DTYPES, axes) for name in ("key", "value"))
        else:
            key, value = call.paged_cache(query)
    batch_size, max_q_len, q_offsets = ragged_requests(call, query)

    table = call.page_table(batch_size) if layout in PAGED_LAYOUTS else None
    if table is None:
        key, value = unpaged(call, query, key, value)
    elif table.shape[1] == 2:
        if v_distance_bytes is None:
            raise InvalidArgumentError(
                "block_tables of shape [requests, 2, pages] goes with qkv=(q, (k_cache, v_cache)). "
                "For a 5-D cache, pass it as [requests, pages]."
            )
        key = value = _from_one_base(key, value, v_distance_bytes)
    problem = call.problem(
        Phase.PREFILL,
        query,
        value,
        batch_size,
        key=key,
        max_q_len=max_q_len,
        q_offsets=q_offsets,
        page_table=table,
        kv_lens=None,
        kv_offsets=kv_offsets_of(call, batch_size),
        has_empty_rows=True,
        **describe_logits(call, query, key),
    )
    stats = problem.lse and problem.lse._replace(name="save_softmax_stats")
    return problem._replace(lse=None, returns_lse=False, softmax_stats=stats)


def _results(given: Arguments) -> tuple[Result, Result]:
    """In the place of an LSE come each row's maximum and sum."""
    (shape, usual_dtype), _ = attention_results(given)
    shape = without_axis_1(shape) if given.input_layout == "PACKED_QKV" else shape
    dtype = asked if isinstance(asked := _out_dtype(given), torch.dtype) else usual_dtype
    return (shape, dtype), ((*shape[:-1], 2), torch.float32)


def _varying_axes(given: Arguments) -> dict[str, slice]:
    is_paged = given.input_layout in PAGED_LAYOUTS
    return (paged_varying_axes if is_paged else unpaged_varying_axes)(given) | {"query": slice(1)}


FMHA_V2 = Operation("fmha_v2", _describe, _results, _varying_axes)
