"""The native attention API."""

from typing import Any

import torch
from torch import Tensor

from ._decode_problem import DecodeOperands, Dialect, describe_decode
from ._dispatch import Prepared, attend, prepare
from ._dry_run import stand_in
from ._errors import InvalidArgumentError
from ._paged import split_cache

KvCache = Tensor | tuple[Tensor, Tensor]

_NATIVE = Dialect()


def _q_len_of(q_len: int | None, q_offsets: Tensor | None) -> int:
    if q_len is None and q_offsets is not None:
        raise InvalidArgumentError(
            "q_offsets needs q_len as well: the most query tokens that any request has."
        )
    return 1 if q_len is None else q_len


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
    window_left: int | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    pdl: bool = True,
) -> Any:
    """Causal attention of each request's newest tokens over its pages.

    query: [tokens, heads, head_dim], request after request.
    kv_cache: (k, v), each [pages, tokens per page, KV heads, head_dim] ("NHD") or with the middle
        axes swapped ("HND"); or one tensor with K and V along a new axis 1.
    page_table, kv_lens: int32 [requests, pages] and [requests]. Lengths include the new tokens.
    q_len: query tokens a request, 1 by default; with int32 [requests + 1] `q_offsets`, the most.
    softmax_scale, out_scale: multiply q.k and the result. The first defaults to head_dim ** -0.5.
    window_left: how many keys before its own a token sees.
    sinks: float32 [heads]; exp(sink) joins the softmax's denominator.
    soft_cap: logits become soft_cap * tanh(logit / soft_cap).
    pdl: let the launch overlap the end of the previous kernel.

    Returns `out`, or `(out, lse)` with `return_lse`. LSE is float32 [tokens, heads], in base 2.
    """
    q_len = _q_len_of(q_len, q_offsets)
    options = (_NATIVE, kv_layout, q_len, window_left, soft_cap, out_dtype, return_lse, pdl, None)
    operands = (
        query, *split_cache(kv_cache), out, lse, None, page_table, kv_lens, q_offsets, sinks, None,
        softmax_scale, out_scale,
    )  # fmt: skip
    return attend(describe_decode, options, operands)


class DecodePlan:
    """A decode call, checked and loaded ahead of time. Get one from `plan_decode`.

    It holds the page table, lengths and other tensors that it was given, and each run reads their
    present contents. Threads and streams may share it.
    """

    def __init__(self, options: tuple[Any, ...], operands: DecodeOperands) -> None:
        self._options, self._out, self._lse = options, operands.out, operands.lse
        self._held = tuple(operands[DecodeOperands._fields.index("workspace") :])
        self._prepared: dict[tuple[bool, bool, bool], Prepared] = {}
        self._prepare(operands)

    def _prepare(self, operands: DecodeOperands) -> Prepared:
        prepared = prepare(describe_decode, self._options, operands)
        if stand_in.get() is None:
            omitted = operands.value is ..., operands.out is None, operands.lse is None
            self._prepared[omitted] = prepared
        return prepared

    def run(
        self,
        query: Tensor,
        kv_cache: KvCache,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Any:
        """Returns what `decode` would. `out` and `lse` default to those that the plan was given.

        Tensors laid out otherwise than before are checked afresh, which takes longer.
        """
        key, value = split_cache(kv_cache)
        if out is None:
            out = self._out
        if lse is None:
            lse = self._lse
        operands = (query, key, value, out, lse, *self._held)
        prepared = self._prepared.get((value is ..., out is None, lse is None))
        if prepared is not None and stand_in.get() is None:
            tensors = prepared.pick_tensors(operands)
            if prepared.guard(*tensors):
                return prepared.launch(operands, tensors)
        prepared = self._prepare(DecodeOperands(*operands))
        return prepared.launch(operands, prepared.pick_tensors(operands))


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
    window_left: int | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    pdl: bool = True,
) -> DecodePlan:
    """Takes the arguments of `decode`, checks them and loads the kernel, but launches nothing."""
    q_len = _q_len_of(q_len, q_offsets)
    options = (_NATIVE, kv_layout, q_len, window_left, soft_cap, out_dtype, return_lse, pdl, None)
    key, value = split_cache(kv_cache)
    tensors = (query, key, value, out, lse, None, page_table, kv_lens, q_offsets, sinks, None)
    return DecodePlan(options, DecodeOperands(*tensors, softmax_scale, out_scale))
