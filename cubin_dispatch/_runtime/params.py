"""Writes the code that packs a call's launches and makes them.

Fields that never change are packed here, once, and each stream gets its own copy of them. A call
writes its sizes, addresses and scales into that copy, unless they are already there.
"""

import ctypes
import math
import struct
from collections import defaultdict
from collections.abc import Container
from functools import cache, lru_cache, partial
from typing import Any

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.launch import Address, LaunchSpec, Number, TensorMap
from cubin_dispatch._core.sizes import Size
from cubin_dispatch._runtime.limits import check_launch
from cubin_dispatch._runtime.source import Source
from cubin_dispatch._runtime.target import (
    GRID_OFFSET,
    MAP_ADDRESS_BYTES,
    MAP_BYTES,
    NUM_STAGES,
    PARAMS_OFFSET,
    STREAM_OFFSET,
    Target,
)

_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # rounds to infinity
_LAUNCH_ALIGNMENT = 64
# A query's map follows from the token count alone, which recurs far more often than all sizes do.
_MAX_ENCODINGS = 4096  # of 300 bytes each


def _too_large(name: str, value: Any, code: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name}={value} does not fit the kernel's {8 * struct.calcsize(code)}-bit parameter. "
        "Pass a finite value of smaller magnitude."
    )


def _check_fits(name: str, value: Any, code: str) -> None:
    """ctypes would wrap or round it."""
    if code in "fd":
        fits = -_FLOAT32_LIMIT < value < _FLOAT32_LIMIT
    else:
        bits = 8 * struct.calcsize(code)
        least = -(1 << bits - 1) if code.islower() else 0
        fits = isinstance(value, (int, Size)) and least <= value < least + (1 << bits)
    if not fits:
        raise _too_large(name, value, code)


def _as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf


def bad_address(name: str, alignment: int, address: int) -> Exception:
    if not address:
        return InvalidArgumentError(
            f"{name} has no memory of its own, like a DTensor or a tensor whose storage was "
            "freed. Pass a plain tensor."
        )
    return UnsupportedProblemError(
        f"{name} starts at address {address:#x}, but the kernel needs a multiple of "
        f"{alignment} bytes. Pass a view that starts on such a boundary."
    )


@cache
def _layout_of(params_type: type[ctypes.Structure]) -> dict[str, tuple[int, str]]:
    """Each field's offset in a staged launch, and its code for `struct`."""
    layout = {}
    for name, ctype, *_ in params_type._fields_:
        code = getattr(ctype, "_type_", None)
        code = {"l": "q", "L": "Q", "P": "Q"}.get(code, code) if isinstance(code, str) else None
        layout[name] = (
            PARAMS_OFFSET + getattr(params_type, name).offset,
            code or f"{ctypes.sizeof(ctype)}s",
        )
    return layout


def address_of(slot: str) -> str:
    return f"_{slot}_at"


class LaunchWriter:
    """Adds to a `resize` function, and gives the `lines` that launch from a function inside it.

    Those read `_stream`, each scale by its argument's name, and the `address_of` each
    of `slots`. `never_null` names the tensors that need memory: a kernel takes null for absent.
    """

    def __init__(self, resize: Source, target: Target, never_null: Container[str]) -> None:
        self._resize, self._target, self._never_null = resize, target, never_null
        self.slots: dict[str, None] = {}
        # For each variable, the lines that check and write it, without repeats.
        self.variables: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._sized: dict[str, str] = {}  # what new sizes assign to, and the expression for each
        self._codes: dict[str, None] = {}  # of the views that the lines write through
        self._fixed: list[bytes] = []
        self._launches: list[str] = []

    def add(self, spec: LaunchSpec) -> None:
        check_launch(spec, self._target.device.arch)
        constant, launcher = self._resize.constant, self._target.launcher(spec)
        size = PARAMS_OFFSET + ctypes.sizeof(spec.params_type)
        start, layout = sum(map(len, self._fixed)), _layout_of(spec.params_type)
        fixed = bytearray(launcher.config).ljust(size + -size % _LAUNCH_ALIGNMENT, b"\0")
        fields = [(name, *layout[name], value) for name, value in spec.fields.items()]
        fields += [("grid", GRID_OFFSET + 4 * i, "I", x) for i, x in enumerate(spec.grid)]
        for name, offset, code, value in fields:
            if isinstance(value, TensorMap):
                self._write_address(value.address, start + offset)
                offset, code = offset + MAP_ADDRESS_BYTES, f"{MAP_BYTES - MAP_ADDRESS_BYTES}s"
                if isinstance(rest := self._encoded(value), str):
                    self._sized[self._place(start + offset, code)] = rest
                else:
                    struct.pack_into(code, fixed, offset, rest)
            elif isinstance(value, Address):
                self._write_address(value, start + offset)
            elif isinstance(value, Number):
                self._write_scale(value, start + offset)
            else:
                if not isinstance(value, bytes):
                    _check_fits(name, value, code)
                if isinstance(value, Size):
                    self._sized[self._place(start + offset, code)] = self._resize.number(value)
                else:
                    struct.pack_into("<" + code, fixed, offset, value)
        self.variables["_stream"][f"{self._place(start + STREAM_OFFSET, 'Q')} = _stream"] = None
        function, _, launch, recover = map(constant, launcher)
        arguments = f"_config, {function}, _arguments, None"
        self._launches += (
            f"_config, _arguments = _stage.pointers[{len(self._fixed)}]",
            f"if _status := {launch}({arguments}): {recover}(_status, {arguments})",
        )
        self._fixed.append(bytes(fixed))

    def lines(self) -> list[str]:
        """All refusals come before the first launch."""
        if not self._launches:
            return []
        names = [*self.variables]
        writes: list[str] = []
        if self._sized:  # each resize makes a new list, so its identity stands for the sizes
            names.append(sized := self._resize.assign(f"[{', '.join(self._sized.values())}]"))
            writes += (f"if {sized} is not _old{sized}:", f" {', '.join(self._sized)}, = {sized}")
        for name, lines in self.variables.items():
            writes += (f"if {name} != _old{name}:", *(" " + line for line in lines))
        locked = (
            f"{', '.join(f'_as_{code}' for code in self._codes)}, = _stage.views",
            f"{', '.join(f'_old{x}' for x in names)}, = _stage.values or {(None,) * len(names)}",
            "_stage.values = None",  # in case a refusal leaves it half written
            *writes,
            f"_stage.values = ({', '.join(names)},)",
            *self._launches,
        )
        stages = self._target.stages.reserved_for(self._fixed, "".join(self._codes))
        head = f"_stage = {self._resize.constant(stages)}[_stream % {NUM_STAGES}]"
        return [head, "with _stage.lock:", *(" " + line for line in locked)]

    def _place(self, offset: int, code: str) -> str:
        """Where to assign a field of the stage. It must be aligned, as C aligns it."""
        size = struct.calcsize(code)
        view, index = code, str(offset // size)
        if code.endswith("s"):
            view, index = "B", f"{offset}:{offset + size}"
        self._codes[view] = None
        return f"_as_{view}[{index}]"

    def _encoded(self, spec: TensorMap) -> bytes | str:
        """The map's bytes after its address, or an expression for them."""
        encode = self._target.map_encoder(spec)
        shape = (spec.dims, spec.strides, spec.box, spec.tensor_bytes)
        numbers: tuple[Any, ...] = (*spec.dims, *spec.strides, *spec.box, spec.tensor_bytes)
        sizes = {x.name: x for x in numbers if isinstance(x, Size)}
        if not sizes:
            return encode(*shape)
        if len(sizes) > 1:  # a cache's keys would be tuples, which set off the garbage collector
            return self._resize.constant(encode) + self._resize.number(shape)
        source = Source(given=sizes)
        source.lines.append(f"return {source.constant(encode)}{source.number(shape)}")
        cached = lru_cache(_MAX_ENCODINGS)(source.define("encode", *sizes))
        return self._resize.constant(cached) + self._resize.number((*sizes.values(),))

    def _write_address(self, pointer: Address, offset: int) -> None:
        self.slots[pointer.slot] = None
        address = base = address_of(pointer.slot)
        lines, constant, mask = self.variables[base], self._resize.constant, pointer.alignment - 1
        if isinstance(offset_bytes := pointer.offset_bytes, Size) or offset_bytes:
            address = f"{base} + {self._resize.number(offset_bytes)}"
        if isinstance(offset_bytes, Size):  # new sizes move the address, even if its base stays
            self._sized[f"_old{base}"] = "None"
        faults = [f"not {base}"] * (pointer.slot in self._never_null)
        if pointer.round_up:
            address = f"{address} + {mask} & {~mask}"
        else:  # an offset that keeps the alignment needs no check of its own
            is_aligned = not isinstance(offset_bytes, Size) and not offset_bytes & mask
            faults.append(f"{base if is_aligned else address} & {mask}")
        check = f"if {' or '.join(faults)}: raise "
        if faults and not any(line.startswith(check) for line in lines):
            refusal = constant(partial(bad_address, pointer.name, pointer.alignment))
            lines[f"{check}{refusal}({base} and {address})"] = None
        lines[f"{self._place(offset, 'Q')} = {address}"] = None

    def _write_scale(self, number: Number, offset: int) -> None:
        constant, given = self._resize.constant, number.slot
        refusal = f"{constant(_too_large)}({constant(number.name)}, {given}, 'f')"
        value = f"_n{offset}"
        lines = (
            f"{value} = {constant(_as_float)}({given}) * {float(number.factor)!r}",
            f"if not {-_FLOAT32_LIMIT} < {value} < {_FLOAT32_LIMIT}: raise {refusal}",
            f"{self._place(offset, 'f')} = {value}",
        )
        self.variables[given] |= dict.fromkeys(lines)
