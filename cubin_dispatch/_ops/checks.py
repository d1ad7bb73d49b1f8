"""Checks of single arguments, and views of operands."""

import math
import numbers
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import DType, Operand
from cubin_dispatch._core.sizes import Size, larger

FLOAT_DTYPES = {
    torch.bfloat16: DType.BF16,
    torch.float16: DType.FP16,
    torch.float8_e4m3fn: DType.E4M3,
    torch.float8_e5m2: DType.E5M2,
    torch.uint8: DType.NVFP4,
    torch.float32: DType.FP32,
}
RAGGED_DTYPES = {**FLOAT_DTYPES, torch.int8: DType.INT8}
TORCH_DTYPES = {ours: theirs for theirs, ours in RAGGED_DTYPES.items()}
FLOAT32 = {torch.float32: DType.FP32}
SINK_DTYPES = {**FLOAT32, torch.bfloat16: DType.BF16, torch.float16: DType.FP16}
INDEX_DTYPES = {torch.int32: DType.INT32, torch.uint32: DType.INT32}
BIT_DTYPES = {torch.uint16: DType.UINT16, torch.int16: DType.UINT16}


@dataclass(repr=False, eq=False)
class TensorLayout:
    """All that a plan may know of a tensor. Its sizes and strides may be traced ones."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    start: object  # equal for tensors that start at one address, in the call that is planned for

    def __repr__(self) -> str:
        return "<a tensor>"


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    sizes = [larger(size, 1) for size in shape]
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, Size) and value >= least:
        return cast(int, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name}={_shown(value)} must be an integer, {least} or more.")
    return int(value)


def non_negative(name: str, value: Any) -> float:
    try:
        if isinstance(value, numbers.Real) and 0 <= float(value) < math.inf:
            return float(value)
    except OverflowError:  # older releases of torch.compile cannot trace contextlib.suppress
        pass
    raise InvalidArgumentError(f"{name}={_shown(value)} must be a finite number, 0 or more.")


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    is_array = isinstance(value, torch.Tensor) or not isinstance(value, Hashable)
    if is_array or value not in tuple(choices):
        raise InvalidArgumentError(
            f"{name}={_shown(value)} is not one of {', '.join(map(repr, choices))}."
        )


def _shown(value: Any) -> str:
    """Printing a tensor would wait for the GPU."""
    return "<a tensor>" if isinstance(value, torch.Tensor) else repr(value)


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def not_a_tensor(name: str, value: Any) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} must be a dense tensor, not {type(value).__name__}.")


def require_tensor(name: str, value: Any) -> torch.Tensor:
    if not is_dense(value):
        raise not_a_tensor(name, value)
    return value  # type: ignore[no-any-return]


def require_shape(operand: Operand, shape: Sequence[int], meaning: str) -> None:
    if operand.shape != tuple(shape):
        raise InvalidArgumentError(
            f"{operand.name} has shape {list(operand.shape)}, but must be {list(shape)}: {meaning}."
        )


def require_rank(operand: Operand, axes: str) -> None:
    if len(operand.shape) != axes.count(",") + 1:
        raise InvalidArgumentError(
            f"{operand.name} has shape {list(operand.shape)}, but must be [{axes}]."
        )


def require_distinct_elements(operand: Operand) -> None:
    """Rows that share memory would overwrite one another's results."""
    if 0 in operand.shape:
        return
    span = 1
    for stride, size in sorted(zip(operand.strides, operand.shape, strict=True)):
        if size != 1 and stride < span:
            raise InvalidArgumentError(
                f"{operand.name} has shape {list(operand.shape)} and strides {operand.strides}, "
                "so its elements overlap. Pass a tensor that was not expanded."
            )
        span += (size - 1) * stride


def with_axes(operand: Operand, *axes: int) -> Operand:
    return operand._replace(
        shape=tuple(operand.shape[axis] for axis in axes),
        strides=tuple(operand.strides[axis] for axis in axes),
    )


def with_unit_axis(operand: Operand, *places: int) -> Operand:
    """With a new axis of size 1 at each of those places in the result."""
    shape, strides = list(operand.shape), list(operand.strides)
    for place in places:
        shape.insert(place, 1)
        strides.insert(place, 0)
    return operand._replace(shape=tuple(shape), strides=tuple(strides))


def without_axis_1(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:1], *shape[2:])


def fold_leading_axes(operand: Operand) -> Operand:
    """[requests, q_len, ...] as [tokens, ...]."""
    (requests, q_len, *rest), (request_stride, stride, *strides) = operand.shape, operand.strides
    if q_len == 1:
        stride = request_stride
    if requests not in (0, 1) and request_stride != q_len * stride:
        raise UnsupportedProblemError(
            f"{operand.name} has strides {operand.strides}, so its requests' tokens are not "
            "evenly spaced. Make it contiguous."
        )
    return operand._replace(shape=(requests * q_len, *rest), strides=(stride, *strides))
