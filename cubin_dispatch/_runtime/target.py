"""Where launches go: a GPU, or the list of a dry run."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from cubin_dispatch._core.launch import Dim3, LaunchSpec, Selection, TensorMap
from cubin_dispatch._core.problem import Device

MAP_BYTES, MAP_ADDRESS_BYTES = 128, 8
# A launch is staged as a CUlaunchConfig, and then the kernel's params.
GRID_OFFSET, STREAM_OFFSET, PARAMS_OFFSET = 0, 32, 64
_pack_config = struct.Struct("3I20sQ24s").pack_into  # the grid, the block, the stream, the rest
_ANY_LAUNCH_BYTES = 64 << 10  # params have less than 32 KiB
NUM_STAGES = 31  # a prime, since stream handles are aligned addresses

# From a map's dims, strides, box and tensor_bytes to all of its bytes after the address.
MapEncoder = Callable[[tuple[int, ...], tuple[int, ...], tuple[int, ...], int], bytes]


class Stage:
    """The memory in which a stream's calls are packed. The driver copies it at each launch.

    All stages of a stream share one lock. A call holds it until its last launch, since its launches
    may pass results on through scratch that the stream's other calls use.
    """

    __slots__ = ("lock", "pointers", "values", "views")

    def __init__(self, lock: "threading.Lock", launches: Sequence[bytes], codes: str) -> None:
        """The memory starts out as `launches`, and has a view for each of `struct`'s `codes`."""
        memory: Any = memoryview(bytearray().join(launches))
        self.lock, self.views = lock, tuple(map(memory.cast, codes))
        self.values: tuple[Any, ...] | None = None  # what the previous call wrote, if known
        starts = accumulate(map(len, launches[:-1]), initial=0)
        configs = [ctypes.c_char.from_buffer(memory, start) for start in starts]
        # For each launch: to its config, and to the array of one pointer to its params.
        self.pointers = [
            (ctypes.byref(x), ctypes.byref(ctypes.c_void_p(ctypes.addressof(x) + PARAMS_OFFSET)))
            for x in configs
        ]


def _stage_for_any_launch(number: int) -> Stage:
    return Stage(threading.Lock(), [bytes(_ANY_LAUNCH_BYTES)], "B")


class Stages(dict[int, Stage]):
    """By a stream's handle modulo NUM_STAGES, so that they stay few."""

    def __init__(self, make: Callable[[int], Stage] = _stage_for_any_launch) -> None:
        self._make = make

    def __missing__(self, number: int) -> Stage:
        return self.setdefault(number, self._make(number))

    def reserved_for(self, launches: Sequence[bytes], codes: str) -> "Stages":
        """Others with the same locks, whose memory no other launches overwrite."""
        return Stages(lambda number: Stage(self[number].lock, launches, codes))


class Launcher(NamedTuple):
    """A loaded kernel. Both functions take cuLaunchKernelEx's arguments."""

    function: Any
    config: bytes  # but for the grid and the stream
    launch: Callable[..., int]  # returns a status
    recover: Callable[..., None]  # takes a failure's status first, and launches again or raises


class Target(Protocol):
    device: Device
    stages: Stages

    def launcher(self, spec: LaunchSpec) -> Launcher: ...

    def map_encoder(self, spec: TensorMap) -> MapEncoder: ...


class StandIn(Target, Protocol):
    def aim_at(self, device: Any, name: str) -> None:
        """Comes first, with the torch device that the call's argument of that name is on."""

    def note(self, selection: Selection) -> None: ...


# What takes the place of the GPU in this thread or task, if anything does.
target_override: ContextVar[StandIn | None] = ContextVar("cubin_dispatch_target", default=None)


class ReadyLaunch:
    """A launch but for its grid, its stream, and parameters that the caller packs."""

    def __init__(self, target: Target, spec: LaunchSpec, offsets: list[int]) -> None:
        self._function, config, self._launch, self._recover = target.launcher(spec)
        self._block, self._attributes = config[12:STREAM_OFFSET], config[STREAM_OFFSET + 8 :]
        self.cluster, self._stages, self._offsets = spec.cluster, target.stages, offsets
        self._arguments: dict[Stage, Any] = {}  # a pointer to each parameter there

    def _point_into(self, stage: Stage) -> Any:
        start = ctypes.addressof(stage.pointers[0][0]._obj) + PARAMS_OFFSET  # type: ignore[attr-defined]
        pointers = (ctypes.c_void_p * len(self._offsets))(*(start + x for x in self._offsets))
        return self._arguments.setdefault(stage, ctypes.byref(pointers))

    def launch(self, grid: Dim3, stream: int, params: bytearray) -> None:
        stage = self._stages[stream % NUM_STAGES]
        arguments = self._arguments.get(stage) or self._point_into(stage)
        memory, config, (x, y, z) = stage.views[0], stage.pointers[0][0], grid
        with stage.lock:
            _pack_config(memory, 0, x, y, z, self._block, stream, self._attributes)
            memory[PARAMS_OFFSET : PARAMS_OFFSET + len(params)] = params
            if status := self._launch(config, self._function, arguments, None):
                self._recover(status, config, self._function, arguments, None)
