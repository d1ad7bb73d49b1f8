"""Turns a launch and one call's addresses into the bytes of its KernelParams."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from operator import getitem, itemgetter
from typing import Any

from ._errors import InvalidArgumentError, UnsupportedProblemError
from ._launch import Address, LaunchSpec, Number, TensorMap

TensorMapEncoder = Callable[[TensorMap, int], bytes]

# Enough for every layer's cache of the deepest models, several times over.
REMEMBERED_VALUES = 1024


def resolve_address(pointer: Address, base: int) -> int:
    address = base + pointer.offset_bytes
    if pointer.round_up:
        return address + -address % pointer.alignment
    if address % pointer.alignment:
        raise UnsupportedProblemError(
            f"{pointer.name} starts at address {address:#x}, but the kernel needs a multiple of "
            f"{pointer.alignment} bytes. Pass a view that starts on such a boundary."
        )
    return address


def _field_format(ctype: Any) -> struct.Struct:
    """Unlike ctypes, struct raises where a value would wrap."""
    code = getattr(ctype, "_type_", None)
    if isinstance(code, str) and code not in "lLP":
        return struct.Struct("<" + code)
    return struct.Struct("<q" if code == "l" else "<Q")


def _encode_number(layout: struct.Struct, name: str, value: Any, factor: float = 1) -> bytes:
    try:
        number = float(value) if layout.format in ("<f", "<d") else int(value)
        if math.isfinite(number * factor) and (isinstance(number, float) or number == value):
            return layout.pack(number * factor)
    except (struct.error, OverflowError, ValueError):
        pass
    raise InvalidArgumentError(
        f"{name}={value} does not fit the kernel's {8 * layout.size}-bit parameter. "
        "Pass a finite value of smaller magnitude."
    )


class _Piece(dict[Any, bytes]):
    """One changing field with the constant bytes after it, remembered by the call's value.

    Checking and encoding happen on a miss alone, which keeps them off the warm path.
    """

    def __init__(self, encode: Callable[[Any], bytes], before: bytes, after: bytes) -> None:
        self._encode, self._before, self._after = encode, before, after

    def __missing__(self, value: Any) -> bytes:
        if len(self) >= REMEMBERED_VALUES:
            self.clear()
        piece = self[value] = self._before + self._encode(value) + self._after
        return piece


def _changing_field(
    value: Address | Number | TensorMap, ctype: Any, encode_map: TensorMapEncoder
) -> tuple[int, Callable[[Any], bytes]]:
    """The slot that the field depends on, and how that slot's content is encoded."""
    if isinstance(value, TensorMap):
        pointer = value.address
        return pointer.slot, lambda base: encode_map(value, resolve_address(pointer, base))
    layout = _field_format(ctype)
    if isinstance(value, Address):
        return value.slot, lambda base: layout.pack(resolve_address(value, base))
    return value.slot, lambda x: _encode_number(layout, value.name, x, value.factor)


def picker(positions: Sequence[int]) -> Callable[[Any], Any]:
    """Like itemgetter, but gives a tuple's items as a tuple however few they are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def make_packer(
    spec: LaunchSpec, slots: Sequence[int], encode_map: TensorMapEncoder
) -> Callable[[tuple[Any, ...]], bytes]:
    """A function from the contents of `slots`, in that order, to params. Threads may share it."""
    ctypes_of = {entry[0]: entry[1] for entry in spec.params_type._fields_}
    constants = bytearray(ctypes.sizeof(spec.params_type))
    changing = []
    for name, value in spec.fields.items():
        start = getattr(spec.params_type, name).offset
        end = start + ctypes.sizeof(ctypes_of[name])
        if isinstance(value, Address | Number | TensorMap):
            changing.append((start, end, *_changing_field(value, ctypes_of[name], encode_map)))
        elif isinstance(value, bytes):
            memoryview(constants)[start:end] = value
        else:
            constants[start:end] = _encode_number(_field_format(ctypes_of[name]), name, value)
    changing.sort(key=itemgetter(0))

    template = bytes(constants)
    next_starts = [start for start, *_ in changing[1:]] + [len(template)]
    pieces = [
        _Piece(encode, template[:start] if index == 0 else b"", template[end : next_starts[index]])
        for index, (start, end, _, encode) in enumerate(changing)
    ]
    if not pieces:
        return lambda values: template
    pick = picker([slots.index(slot) for _, _, slot, _ in changing])
    join = b"".join
    return lambda values: join(map(getitem, pieces, pick(values)))
