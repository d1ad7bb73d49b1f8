"""Keeps one launch's params in a buffer, and rewrites only the addresses that have changed.

This suits prefill, whose Q, K and V may be somewhere new in every call, better than remembering
whole launches. The driver copies params at launch, so a thread can reuse its buffer at once.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import ne
from typing import TYPE_CHECKING, Any

from ._artifacts import Bundle
from ._launch import Address, Bound, LaunchSpec, Number, Selection, TensorMap
from ._pack import picker
from ._plan import Binder, load_launches

if TYPE_CHECKING:
    from ._driver import Gpu

_MAP_ALIGNMENT = 64
_WRITTEN = (None, (0,))  # what pack_into and the driver return when all is well
_pack_pointer_into = struct.Struct("<Q").pack_into

# An address's offset and alignment, and what stores it. None: a change means packing everything.
_Writer = tuple[int, int, Callable[[int], Any]] | None


def _address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class _Params(threading.local):
    def __init__(self, spec: LaunchSpec, names: Sequence[str], gpu: "Gpu") -> None:
        size = ctypes.sizeof(spec.params_type)
        memory = memoryview(bytearray(size + _MAP_ALIGNMENT))
        self.buffer = memory[-_address_of(memory) % _MAP_ALIGNMENT :][:size]
        self.writers = [None, *(self._writer(spec, name, gpu) for name in names)]
        self.contents: tuple[Any, ...] | None = None  # a stream, and what each field was made from
        self.launch: Bound

    def _writer(self, spec: LaunchSpec, name: str, gpu: "Gpu") -> _Writer:
        value, start = spec.fields[name], getattr(spec.params_type, name).offset
        if isinstance(value, TensorMap):
            move = gpu.map_mover(_address_of(self.buffer) + start)
            return value.address.offset_bytes, value.address.alignment, move
        if isinstance(value, Address):
            store = partial(_pack_pointer_into, self.buffer, start)
            return value.offset_bytes, value.alignment, store
        return None


def make_patching_binder(
    selection: Selection, slots: Sequence[int], stream_slot: int, bundle: Bundle, gpu: "Gpu"
) -> Binder:
    """For one launch. What the binder returns is good until the same thread calls it again."""
    (spec,) = selection.launches
    (pack,), (launcher,) = load_launches(selection, slots, bundle, gpu)
    sources = {
        name: value.address.slot if isinstance(value, TensorMap) else value.slot
        for name, value in spec.fields.items()
        if isinstance(value, (Address, Number, TensorMap))
    }
    pick = picker([slots.index(slot) for slot in (stream_slot, *sources.values())])
    mine = _Params(spec, list(sources), gpu)

    def bind(values: tuple[Any, ...], stream: int) -> Bound:
        contents, previous = pick(values), mine.contents
        mine.contents = None  # in case a refusal leaves the buffer half rewritten
        if previous is not None:
            for base, writer in compress(zip(contents, mine.writers), map(ne, contents, previous)):  # noqa: B905
                if writer is None:
                    break
                offset, alignment, write = writer
                if (base + offset) % alignment or write(base + offset) not in _WRITTEN:
                    break
            else:
                mine.contents = contents
                return mine.launch
        mine.buffer[:] = pack(values)
        mine.launch = launcher(mine.buffer, stream)
        mine.contents = contents
        return mine.launch

    return bind
