"""The attention function. Each row's K and V are one page of a cache, so they are not copied."""

import operator
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._integrations.transformers.arguments import (
    checked,
    refuse_others,
    with_kernel_rows,
)
from cubin_dispatch._integrations.transformers.calls import OVER_ROWS, Logits, over_sequences
from cubin_dispatch._integrations.transformers.continuous import attend_continuous
from cubin_dispatch._integrations.transformers.mask import Mask, Packing, Sizes, same_sequence_bits
from cubin_dispatch._integrations.transformers.other_masks import callers_mask, implied_mask
from cubin_dispatch._torch.dispatch import hold
from cubin_dispatch._torch.entry import run


def _mask_for(
    module: Any, given: Any, sizes: Sizes, query: Tensor, is_causal: Any, window: int | None
) -> Mask:
    """As in eager attention, a mask says everything: `is_causal` and `window` only replace one."""
    if isinstance(given, Mask):
        if given.sizes == sizes:
            return given
        if given.is_open:
            return implied_mask(sizes, query.device, False, None)
        raise InvalidArgumentError(
            f"attention_mask was built for {list(given.sizes)} as [batch, queries, keys], but this "
            f"layer has {list(sizes)}. Check the mask's shape against the inputs and the cache."
        )
    if given is not None:
        return callers_mask(given, sizes, module)
    if is_causal is None and (is_causal := getattr(module, "is_causal", None)) is None:
        raise UnsupportedProblemError(
            f"{type(module).__name__} has no attention_mask and no is_causal, so its attention "
            "is ambiguous. Set is_causal on the module."
        )
    return implied_mask(sizes, query.device, bool(is_causal), window)


def _tokens(heads: Tensor) -> Tensor:
    """[rows, heads, tokens, width] as [all tokens, heads, width]."""
    return heads.transpose(1, 2).flatten(0, 1)


def _row_pitch(heads: Tensor) -> int | None:
    """How many tokens apart the rows begin, if that is a whole number."""
    row_stride, _, token_stride, _ = heads.stride()
    return row_stride // token_stride if token_stride and row_stride % token_stride == 0 else None


def _token_pages(key: Tensor, value: Tensor, mask: Mask, tokens: Tensor) -> tuple[Tensor, ...]:
    """K, V and the table, for reading the listed tokens alone."""
    if (pitch := _row_pitch(key)) is None or pitch != _row_pitch(value):
        key, value = (x.clone(memory_format=torch.contiguous_format) for x in (key, value))
        pitch = key.shape[1] * key.shape[2]
    return key, value, mask.token_table(tokens, pitch)


def _packing(q_offsets: Any, kv_offsets: Any, sizes: Sizes) -> Packing:
    if q_offsets is None or kv_offsets is None or sizes[1] != sizes[2]:
        raise UnsupportedProblemError(
            "cu_seq_lens_q and cu_seq_lens_k must come together, and without cached tokens. For "
            "those, use continuous batching."
        )
    return q_offsets.int(), kv_offsets.int()


def _call_over_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, packing: Packing | None, logits: Logits
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The options and operands of OVER_ROWS."""
    (rows, q_len, _), bits, table = mask.sizes, mask.bits, mask.row_pages
    if rows > 1 and q_len > 1 and query.stride(0) != q_len * query.stride(2):
        query = query.transpose(1, 2).contiguous().transpose(1, 2)  # spaces its tokens evenly
    if mask.tokens is not None:
        key, value, table = _token_pages(key, value, mask, mask.tokens)
    elif packing is not None and bits is not None:
        bits = bits & same_sequence_bits(packing, rows, q_len, q_len)
    causal, q_offsets = (
        (True, None) if q_len == 1 and bits is None else (logits.causal, mask.q_offsets)
    )
    options = (
        causal,
        logits.window_left,
        logits.window_right,
        logits.soft_cap,
        mask.tokens is not None,
    )
    return options, (
        query,
        key,
        value,
        table,
        mask.kv_lens,
        q_offsets,
        bits,
        logits.scale,
        logits.sinks,
    )


def attend_layer(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, head_dim], and returns [batch, tokens, heads, V's head_dim]."""
    if "write_index" in others:
        return attend_continuous(
            module, query, key, value, attention_mask, scaling, is_causal, sliding_window, softcap,
            s_aux, cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k, **others,
        )  # fmt: skip
    refuse_others(others)
    # Eager decode is bound by the host, so later layers skip what the first one has worked out.
    heads, settings = (query, key, value), (scaling, softcap)
    can_repeat = (
        not is_dynamo_compiling()
        and type(attention_mask) is Mask
        and s_aux is cu_seq_lens_q is cu_seq_lens_k is None
        and not torch.is_grad_enabled()
    )
    if can_repeat and attention_mask.repeat is not None:
        same_settings, repeat, rest = attention_mask.repeat
        if settings == same_settings and (out := repeat(heads + rest)) is not None:
            return out, None

    query, key, value, sinks = checked(query, key, value, s_aux)
    rows, num_heads, q_len, width = query.shape
    _, _, kv_len, value_width = value.shape
    sizes = rows, q_len, kv_len
    mask = _mask_for(module, attention_mask, sizes, query, is_causal, sliding_window)
    scale = width**-0.5 if scaling is None else scaling
    logits = Logits(scale, softcap, sinks, mask.causal, mask.window_left, mask.window_right)
    query, key, value = with_kernel_rows(query), with_kernel_rows(key), with_kernel_rows(value)
    packing = None if mask.sequence_offsets is None else (mask.sequence_offsets,) * 2
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        packing = _packing(cu_seq_lens_q, cu_seq_lens_k, sizes)

    if packing is not None and mask.tokens is None and mask.bits is None:
        out = over_sequences(_tokens(query), _tokens(key), _tokens(value), *packing, q_len, logits)
        out = out.view(rows, q_len, num_heads, value.shape[3])
    else:
        options, operands = _call_over_rows(query, key, value, mask, packing, logits)
        out = cast(Tensor, run(OVER_ROWS, options, operands))
        if can_repeat and all(map(operator.is_, heads, operands)):
            attention_mask.repeat = settings, hold(OVER_ROWS, options, operands), operands[3:]
    return out if value.shape[3] == value_width else out[..., :value_width].contiguous(), None
