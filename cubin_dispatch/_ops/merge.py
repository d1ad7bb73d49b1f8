"""From the partial results that a merge is given to a MergeProblem."""

import torch

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._core.problem import DType, MergeProblem, Operand
from cubin_dispatch._ops.call import Call
from cubin_dispatch._ops.checks import (
    FLOAT32,
    FLOAT_DTYPES,
    require_distinct_elements,
    require_shape,
    with_axes,
    with_unit_axis,
    without_axis_1,
)
from cubin_dispatch._ops.signature import Arguments, Operation, Result

_FLAGS = {torch.bool: DType.INT8, torch.uint8: DType.INT8}
_ROWS = "tokens, heads, head_dim"
_TENSORS = ("first", "first_lse", "other", "other_lse", "out", "lse", "token_mask")


def _state(call: Call, slot: str, lse_slot: str, axes: str) -> tuple[Operand, Operand]:
    values = call.operand(slot, FLOAT_DTYPES, axes)
    if values.shape[-1] == 0:
        raise InvalidArgumentError(f"{values.name} has head_dim 0; it needs at least one column.")
    lse = call.operand(lse_slot, FLOAT32, packed_rows=False)
    require_shape(lse, values.shape[:-1], f"one LSE for each row of {values.name}")
    return values, lse


def _other_as_rest(call: Call, first: Operand) -> tuple[Operand, Operand]:
    other, other_lse = _state(call, "other", "other_lse", _ROWS)
    require_shape(other, first.shape, f"that of {first.name}")
    if other.dtype != first.dtype:
        raise InvalidArgumentError(
            f"{other.name} is {other.dtype}, but {first.name} is {first.dtype}. They must match."
        )
    return with_unit_axis(other, 1), with_unit_axis(other_lse, 1)


def _merged(call: Call) -> tuple[Operand, Operand]:
    out, lse = call.results()
    return call.allocated("out", out, FLOAT_DTYPES), call.allocated("lse", lse, FLOAT32)


def _describe_pair(given: Arguments) -> MergeProblem:
    first = _state(call := Call(given), "first", "first_lse", _ROWS)
    return MergeProblem(
        2, *first, *_other_as_rest(call, first[0]), *_merged(call), None, call.has_natural_log_lse()
    )


def _describe_in_place(given: Arguments) -> MergeProblem:
    out, lse = _state(call := Call(given), "out", "lse", _ROWS)
    rest = _other_as_rest(call, out)
    require_distinct_elements(out)
    require_distinct_elements(lse)
    if mask := call.optional("token_mask", _FLAGS):
        require_shape(mask, out.shape[:1], "one flag for each token")
    return MergeProblem(2, out, lse, *rest, out, lse, mask, call.has_natural_log_lse())


def _after_first_part(stack: Operand) -> Operand:
    tokens, count, *shape = stack.shape
    rest = (tokens, max(count - 1, 0), *shape)
    return stack._replace(shape=rest, offset_bytes=stack.stride_bytes[1])


def _describe_stack(given: Arguments) -> MergeProblem:
    axes = "tokens, parts, heads, head_dim"
    values, lse = _state(call := Call(given), "first", "first_lse", axes)
    first = with_axes(values, 0, 2, 3), with_axes(lse, 0, 2)
    rest = _after_first_part(values), _after_first_part(lse)
    return MergeProblem(values.shape[1], *first, *rest, *_merged(call))


def _results(given: Arguments) -> tuple[Result, Result]:
    first = given.out if given.first is None else given.first
    is_stack = given.signature.operation is MERGE_STACK
    shape = without_axis_1(first.shape) if is_stack else tuple(first.shape)
    return (shape, first.dtype), (shape[:-1], torch.float32)


def _varying_axes(given: Arguments) -> dict[str, slice]:
    return dict.fromkeys(_TENSORS, slice(1))


MERGE_PAIR = Operation("merge_pair", _describe_pair, _results, _varying_axes)
MERGE_IN_PLACE = Operation("merge_in_place", _describe_in_place, _results, _varying_axes)
MERGE_STACK = Operation("merge_stack", _describe_stack, _results, _varying_axes)
