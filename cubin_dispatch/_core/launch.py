"""What a selector answers: launches, complete but for the addresses and numbers of each call."""

import ctypes
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from cubin_dispatch._core.cubin import Declaration
from cubin_dispatch._core.cubin import Dim3 as Dim3
from cubin_dispatch._core.problem import DType, Operand

PRIVATE_SCRATCH = "private_scratch"  # the slot of a selection's `private_scratch_bytes`


class Files(Protocol):
    """What a launch needs of a bundle."""

    @property
    def sha256(self) -> str: ...

    def read(self, file: str) -> bytes: ...

    def _load(self, file: str) -> bytes: ...

    def _note_use(self, file: str) -> None: ...


class Kernel(NamedTuple):
    """One row of a bundle's index."""

    name: str
    file: str
    key: int
    threads: int
    shared_bytes: int
    bundle: Files


class Address(NamedTuple):
    """A pointer field: the address of the argument named `slot`, plus `offset_bytes`."""

    name: str
    slot: str
    offset_bytes: int = 0
    alignment: int = 1
    round_up: bool = False  # move a misaligned address up instead of refusing it

    @classmethod
    def of(cls, operand: Operand, alignment: int = 0) -> "Address":
        alignment = alignment or operand.dtype.itemsize
        return cls(operand.name, operand.slot, operand.offset_bytes, alignment)


class Number(NamedTuple):
    """A float field: the argument named `slot`, times `factor`."""

    name: str
    slot: str
    factor: float = 1


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled. Axes run from the innermost."""

    address: Address
    dtype: str  # enumerators are spelled as in the driver, without their prefixes
    dims: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, without the innermost axis
    box: tuple[int, ...]
    swizzle: str
    l2_promotion: str = "L2_128B"
    tensor_bytes: int = 0  # from the first to the last, if `dims` may overstate them


def tensor_map_dtype(dtype: DType) -> str:
    """TMA has no 8-bit floats, and moves them as bytes."""
    return {DType.BF16: "BFLOAT16", DType.FP16: "FLOAT16"}.get(dtype, "UINT8")


FieldValue = int | float | bytes | Address | Number | TensorMap


class LaunchSpec(NamedTuple):
    kernel: Kernel
    grid: Dim3
    params_type: type[ctypes.Structure]
    fields: Mapping[str, FieldValue]  # those left out are zero
    pdl: bool
    cluster: Dim3 = (1, 1, 1)
    cluster_policy: str | None = None  # if given, it is stated, and so is even a cluster of one
    prepares: bool = False  # it only readies memory for the next launch
    block_shape: Dim3 | None = None  # of the kernel's threads, if they are not in one row
    # If given, `params_type` is not one argument but all that this declares.
    declaration: Declaration | None = None

    @property
    def block(self) -> Dim3:
        return self.block_shape or (self.kernel.threads, 1, 1)


class Selection(NamedTuple):
    launches: tuple[LaunchSpec, ...]
    workspace_bytes: int = 0
    private_scratch_bytes: int = 0  # for what a caller's workspace cannot be trusted to hold
    # What other batch sizes and lengths could launch instead, each with the size of its params.
    alternatives: Callable[[], list[tuple[Kernel, int]]] = list
    family: str = ""
    passed_over: Mapping[str, str] = {}  # the refusals of the families that were asked before it
    # The slot of a tensor that is copied if it starts off 16 bytes, as its operation allows it to.
    realigned: str = ""

    @property
    def attention_launches(self) -> list[LaunchSpec]:
        return [spec for spec in self.launches if not spec.prepares]
