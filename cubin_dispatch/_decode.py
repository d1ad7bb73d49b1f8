"""The path that every decode entry point takes. Each microsecond of it is paid once a layer."""

from typing import Any

import torch
from torch import Tensor

from ._decode_problem import DecodeArguments, DecodeOptions, describe_decode, output_dtype
from ._dry_run import stand_in
from ._runtime import Prepared

_REMEMBERED_KINDS = 4096  # engines have one for each batch size and kind of layer


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()


def address_or_number(scale: Any) -> Any:
    return scale.data_ptr() if isinstance(scale, Tensor) else scale


def _kind_of_scale(scale: Any) -> Any:
    return layout_of(scale) if isinstance(scale, Tensor) else scale.__class__


class PreparedDecode(Prepared):
    def __init__(self, call: DecodeArguments) -> None:
        problem = describe_decode(call)
        super().__init__(problem, call.query.device)
        options = DecodeOptions(*call.options)
        self.return_lse = bool(options.return_lse)
        self._out_shape = problem.out.shape
        self._out_dtype = output_dtype(call.query, call.out, options.out_dtype)

    def new_out(self) -> Tensor:
        return torch.empty(self._out_shape, dtype=self._out_dtype, device=self.device)

    def new_lse(self) -> Tensor:
        return torch.empty(self._out_shape[:2], dtype=torch.float32, device=self.device)


_prepared: dict[tuple[Any, ...], PreparedDecode] = {}


def _prepare(kind: tuple[Any, ...] | None, call: DecodeArguments) -> PreparedDecode:
    prepared = PreparedDecode(call)
    if kind is not None and stand_in.get() is None:
        if len(_prepared) >= _REMEMBERED_KINDS:
            _prepared.clear()
        _prepared[kind] = prepared
    return prepared


def run_decode(
    options: tuple[Any, ...],
    query: Any,
    kv_cache: Any,
    out: Any,
    lse: Any,
    workspace: Any,
    page_table: Any,
    kv_lens: Any,
    q_offsets: Any,
    sinks: Any,
    draft_mask: Any,
    qk_scale: Any,
    out_scale: Any,
) -> Any:
    """Takes the fields of DecodeArguments. `kind` holds all that describe_decode looks at."""
    kind: tuple[Any, ...] | None
    value: Any
    try:
        key, value = (kv_cache, None) if isinstance(kv_cache, Tensor) else kv_cache
        kind = (
            options,
            layout_of(query),
            layout_of(key),
            key is kv_cache or layout_of(value),
            layout_of(page_table),
            layout_of(kv_lens),
            out is None or layout_of(out),
            lse is None or layout_of(lse),
            workspace is None
            or (workspace.nbytes, workspace.is_contiguous(), workspace.get_device()),
            q_offsets is None or layout_of(q_offsets),
            sinks is None or layout_of(sinks),
            draft_mask is None or layout_of(draft_mask),
            qk_scale.__class__ is float or _kind_of_scale(qk_scale),
            out_scale.__class__ is float or _kind_of_scale(out_scale),
        )
        prepared = _prepared.get(kind)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        kind = prepared = None  # describe_decode says which argument is at fault
    if prepared is None or stand_in.get() is not None:
        tensors = (query, kv_cache, out, lse, workspace, page_table, kv_lens, q_offsets, sinks)
        prepared = _prepare(
            kind, DecodeArguments(options, *tensors, draft_mask, qk_scale, out_scale)
        )

    stream = prepared.current_stream(prepared.ordinal)
    if out is None:
        out = prepared.new_out()
    if lse is None and prepared.return_lse:
        lse = prepared.new_lse()
    if workspace is None:
        workspace = prepared.scratch(stream)
    key_address = key.data_ptr()
    values = (  # in the order of Slot
        query.data_ptr(),
        key_address,
        key_address if value is None else value.data_ptr(),
        out.data_ptr(),
        lse is None or lse.data_ptr(),
        workspace.data_ptr(),
        page_table.data_ptr(),
        kv_lens.data_ptr(),
        q_offsets is None or q_offsets.data_ptr(),
        sinks is None or sinks.data_ptr(),
        draft_mask is None or draft_mask.data_ptr(),
        qk_scale if qk_scale.__class__ is float else address_or_number(qk_scale),
        out_scale if out_scale.__class__ is float else address_or_number(out_scale),
    )
    prepared.run(values, stream)
    return (out, lse) if prepared.return_lse else out
