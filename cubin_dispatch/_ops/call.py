"""Turns a call's tensors into operands, without touching their data."""

import math
import numbers

import torch

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import DType, Operand, Scalar, Scale
from cubin_dispatch._ops.checks import (
    FLOAT32,
    TensorLayout,
    contiguous_strides,
    not_a_tensor,
    one_of,
    require_rank,
)
from cubin_dispatch._ops.signature import Arguments, Result

Dtypes = dict[torch.dtype, DType]


def _without_unused(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    is_empty = 0 in shape
    axes = zip(shape, strides, strict=True)
    return tuple(0 if is_empty or size == 1 else stride for size, stride in axes)


class Call:
    """One call on its way to being a problem. Its tensors have become TensorLayouts."""

    def __init__(self, given: Arguments) -> None:
        self.given, self._first = given, given.signature.operands[0]
        self.layout(self._first)

    def name(self, slot: str) -> str:
        """What the caller calls that argument."""
        return self.given.spelling.get(slot, slot)

    def layout(self, slot: str, name: str = "") -> TensorLayout:
        tensor, name = getattr(self.given, slot), name or self.name(slot)
        if not isinstance(tensor, TensorLayout):
            raise not_a_tensor(name, tensor)
        if tensor.device != (device := getattr(self.given, self._first).device):
            raise InvalidArgumentError(
                f"{name} is on {tensor.device}, but {self.name(self._first)} is on {device}. "
                "Put all of a call's tensors on one device."
            )
        return tensor

    def operand(
        self, slot: str, dtypes: Dtypes, axes: str = "", name: str = "", packed_rows: bool = True
    ) -> Operand:
        tensor, name = self.layout(slot, name), name or self.name(slot)
        if tensor.dtype not in dtypes:
            usual = [str(dtype) for dtype in dtypes][:3]
            raise UnsupportedProblemError(
                f"{name} has dtype {tensor.dtype}, which no kernel takes. "
                f"Pass {' or '.join(usual)}."
            )
        shape, strides = tensor.shape, _without_unused(tensor.shape, tensor.strides)
        if packed_rows and shape and 0 not in shape and shape[-1] != 1 and strides[-1] != 1:
            raise UnsupportedProblemError(
                f"{name} has strides {tensor.strides}, but its last axis must have stride 1. "
                "Nothing is copied for you: pass a tensor that is laid out so."
            )
        dtype, outer_stride = dtypes[tensor.dtype], sum(tensor.strides[:1])
        operand = Operand(name, slot, dtype, shape, strides, 0, outer_stride, (shape, strides))
        if axes:
            require_rank(operand, axes)
        return operand

    def optional(self, slot: str, dtypes: Dtypes, axes: str = "") -> Operand | None:
        return None if getattr(self.given, slot) is None else self.operand(slot, dtypes, axes)

    def results(self) -> tuple[Result, Result]:
        return self.given.signature.operation.results(self.given)

    def allocated(self, slot: str, result: Result, dtypes: Dtypes) -> Operand:
        shape, dtype = result
        strides = _without_unused(shape, contiguous_strides(shape))
        return Operand(self.name(slot), slot, dtypes[dtype], shape, strides, whole=(shape, strides))

    def scale(self, slot: str, factor: float = 1.0) -> Scale:
        name, value = self.name(slot), getattr(self.given, slot)
        if isinstance(value, (TensorLayout, torch.Tensor)):
            operand = self.operand(slot, FLOAT32)
            if math.prod(operand.shape) != 1:
                raise InvalidArgumentError(
                    f"{name} has shape {list(value.shape)}, but a scale tensor holds one element."
                )
            return Scale(operand, factor)
        if not isinstance(value, numbers.Real):
            raise InvalidArgumentError(
                f"{name}={value!r} must be a number or a one-element float32 tensor."
            )
        if slot not in self.given.signature.operands:
            return Scale(None, factor * float(value))
        return Scale(Scalar(name, slot), factor)

    def has_natural_log_lse(self) -> bool:
        one_of("lse_base", self.given.lse_base, ("log2", "ln"))
        return self.given.lse_base == "ln" or bool(self.given.natural_log_lse)

    def buffer_bytes(self, slot: str) -> int:
        tensor = self.layout(slot)
        shape, strides = tensor.shape, tensor.strides
        if _without_unused(shape, strides) != _without_unused(shape, contiguous_strides(shape)):
            raise InvalidArgumentError(
                f"{self.name(slot)} has strides {strides}; make it contiguous."
            )
        return math.prod(shape) * tensor.dtype.itemsize
