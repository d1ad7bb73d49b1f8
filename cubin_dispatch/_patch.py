"""Keeps one launch's params in a buffer, and rewrites only the addresses that tend to change.

This suits prefill, whose Q, K and V may be somewhere new in every call, better than remembering
whole launches. The driver copies params at launch, so a thread can reuse its buffer at once.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ._artifacts import Bundle
from ._launch import Address, Bound, FieldValue, LaunchSpec, Number, Selection, TensorMap
from ._pack import picker
from ._plan import Binder, load_launches

if TYPE_CHECKING:
    from ._driver import Gpu

_MAP_ALIGNMENT = 64
_WRITTEN = (None, (0,))  # what pack_into and the driver return when all is well
_pack_pointer_into = struct.Struct("<Q").pack_into

# An address's place among the values, its offset and alignment, and what stores it.
_Writer = tuple[int, int, int, Callable[[int], Any]]


def _address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _pointer_of(value: FieldValue) -> Any:
    return value.address if isinstance(value, TensorMap) else value


class _Params(threading.local):
    def __init__(self, spec: LaunchSpec, places: dict[str, int], gpu: "Gpu") -> None:
        size = ctypes.sizeof(spec.params_type)
        memory = memoryview(bytearray(size + _MAP_ALIGNMENT))
        self.buffer = memory[-_address_of(memory) % _MAP_ALIGNMENT :][:size]
        self.writers = [self._writer(spec, name, place, gpu) for name, place in places.items()]
        self.settled: tuple[Any, ...] | None = None  # the stream, and what the rest was made from
        self.launch: Bound

    def _writer(self, spec: LaunchSpec, name: str, place: int, gpu: "Gpu") -> _Writer:
        value, start = spec.fields[name], getattr(spec.params_type, name).offset
        if isinstance(value, TensorMap):
            write = gpu.map_mover(_address_of(self.buffer) + start)
        else:
            write = partial(_pack_pointer_into, self.buffer, start)
        return place, _pointer_of(value).offset_bytes, _pointer_of(value).alignment, write


def make_patching_binder(
    selection: Selection,
    slots: Sequence[int],
    moving_slots: Collection[int],
    stream_slot: int,
    bundle: Bundle,
    gpu: "Gpu",
) -> Binder:
    """For one launch. What the binder returns is good until the same thread calls it again."""
    (spec,) = selection.launches
    (pack,), (launcher,) = load_launches(selection, slots, bundle, gpu)
    sources = {
        name: _pointer_of(value).slot
        for name, value in spec.fields.items()
        if isinstance(value, (Address, Number, TensorMap))
    }
    settled_slots = {stream_slot, *sources.values()}.difference(moving_slots)
    pick_settled = picker([slots.index(slot) for slot in settled_slots])
    places = {name: slots.index(slot) for name, slot in sources.items() if slot in moving_slots}
    mine = _Params(spec, places, gpu)

    def bind(values: tuple[Any, ...], stream: int) -> Bound:
        if (settled := pick_settled(values)) == mine.settled:
            for place, offset, alignment, write in mine.writers:
                address = values[place] + offset
                if address % alignment or write(address) not in _WRITTEN:
                    break
            else:
                return mine.launch
        mine.settled = None  # until the buffer and the launch agree again
        mine.buffer[:] = pack(values)
        mine.launch = launcher(mine.buffer, stream)
        mine.settled = settled
        return mine.launch

    return bind
