"""The native attention API."""

from typing import Any

import torch
from torch import Tensor

from ._decode import PreparedDecode, address_or_number, layout_of, run_decode
from ._decode_problem import DecodeArguments, Dialect
from ._dry_run import stand_in
from ._errors import InvalidArgumentError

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
    return run_decode(
        options, query, kv_cache, out, lse, None, page_table, kv_lens, q_offsets, sinks, None,
        softmax_scale, out_scale,
    )  # fmt: skip


def _cache_layout(kv_cache: Any) -> Any:
    if isinstance(kv_cache, Tensor):
        return layout_of(kv_cache)
    key, value = kv_cache
    return layout_of(key), layout_of(value)


class DecodePlan:
    """A decode call, checked and loaded ahead of time. Get one from `plan_decode`.

    It holds the page table, lengths and other tensors that it was given, and each run reads their
    present contents. Threads and streams may share it.
    """

    def __init__(self, call: DecodeArguments) -> None:
        self._prepared = prepared = PreparedDecode(call)
        self._runs_on_gpu = stand_in.get() is None
        self._query_layout = layout_of(call.query)
        self._cache_layout = _cache_layout(call.kv_cache)
        self._out_layout = layout_of(prepared.new_out() if call.out is None else call.out)
        self._lse_layout = None
        if call.lse is not None or prepared.return_lse:
            self._lse_layout = layout_of(prepared.new_lse() if call.lse is None else call.lse)
        # Aliases keep the checked shapes even if the caller's tensors are reshaped in place.
        held = [x.detach() if isinstance(x, Tensor) else x for x in call]
        self._call = DecodeArguments(*held)._replace(
            query=None, kv_cache=None, out=call.out, lse=call.lse
        )
        self._page_table, self._kv_lens = self._call.page_table, self._call.kv_lens
        rest = self._call[DecodeArguments._fields.index("q_offsets") :]
        self._rest, self._rest_has_tensors = rest, any(isinstance(x, Tensor) for x in rest)

    def run(
        self,
        query: Tensor,
        kv_cache: KvCache,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Any:
        """Returns what `decode` would. `out` and `lse` default to those that the plan was given.

        Tensors laid out otherwise than the planned ones take the slower path of `decode`.
        """
        if out is None:
            out = self._call.out
        if lse is None:
            lse = self._call.lse
        prepared = self._prepared
        try:
            as_planned = (
                layout_of(query) == self._query_layout
                and _cache_layout(kv_cache) == self._cache_layout
                and (out is None or layout_of(out) == self._out_layout)
                and (lse is None or layout_of(lse) == self._lse_layout)
            )
        except (AttributeError, TypeError, ValueError, RuntimeError):
            as_planned = False
        if not (as_planned and self._runs_on_gpu and stand_in.get() is None):
            return run_decode(
                *self._call._replace(query=query, kv_cache=kv_cache, out=out, lse=lse)
            )

        stream = prepared.current_stream(prepared.ordinal)
        if out is None:
            out = prepared.new_out()
        if lse is None and prepared.return_lse:
            lse = prepared.new_lse()
        scratch = prepared.scratch(stream)
        if isinstance(kv_cache, Tensor):
            key_address = value_address = kv_cache.data_ptr()
        else:
            key_address, value_address = kv_cache[0].data_ptr(), kv_cache[1].data_ptr()
        values = (  # in the order of Slot
            query.data_ptr(),
            key_address,
            value_address,
            out.data_ptr(),
            lse is None or lse.data_ptr(),
            scratch.data_ptr(),
            self._page_table.data_ptr(),
            self._kv_lens.data_ptr(),
            *(map(address_or_number, self._rest) if self._rest_has_tensors else self._rest),
        )
        prepared.run(values, stream)
        return (out, lse) if prepared.return_lse else out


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
    tensors = (query, kv_cache, out, lse, None, page_table, kv_lens, q_offsets, sinks, None)
    return DecodePlan(DecodeArguments(options, *tensors, softmax_scale, out_scale))
