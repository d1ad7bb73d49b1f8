"""Ties a Problem to torch: the tensors' GPU, its current stream, and scratch memory."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from ._dry_run import Recorder, stand_in
from ._errors import InvalidArgumentError
from ._families import family_for
from ._launch import Selection
from ._plan import Target, make_runner
from ._problem import Problem

if TYPE_CHECKING:
    from ._driver import Gpu

_REMEMBERED_STREAMS = 64
_SCRATCH_GRANULE = 1 << 20


def _public_raw_stream(ordinal: int) -> int:
    return torch.cuda.current_stream(ordinal).cuda_stream


def _no_stream(ordinal: int) -> int:
    return 0


# The public route builds a Stream object, which takes longer than the launch.
raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", _public_raw_stream
)


def gpu_of(device: torch.device) -> "Gpu":
    if device.type != "cuda":
        raise InvalidArgumentError(
            f"query is on {device}, but the kernels run on a GPU. Move the tensors there, or "
            "make the call inside cubin_dispatch.dry_run()."
        )
    from ._driver import gpu  # a dry run needs no CUDA

    return gpu(torch.cuda.current_device() if device.index is None else device.index)


@dataclass
class Probe:
    """Stands in for the GPU while `support` or `preload` finds out what a call would do."""

    dry_run: Recorder | None
    loads_kernels: bool
    selections: list[Selection] = field(default_factory=list)

    def target(self, device: torch.device) -> Target:
        if self.dry_run is not None:
            return self.dry_run
        return gpu_of(torch.device("cuda") if device.type == "meta" else device)


class _Scratch(threading.local):
    """Launches on one stream run in turn, so they can share a buffer."""

    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int], torch.Tensor] = {}


_scratch = _Scratch()


class Prepared:
    """All that is settled once for one kind of call."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        replacement = stand_in.get()
        probe = replacement if isinstance(replacement, Probe) else None
        self._gpu = gpu_of(device) if replacement is None else None
        target = probe.target(device) if probe else (self._gpu or replacement)
        family = family_for(target.device.arch)
        selection = family.select(problem, target.device)
        if probe:
            probe.selections.append(selection)
        _check_workspace(problem, selection)
        if probe:
            if probe.loads_kernels:
                make_runner(selection, family.bundle, target)
            target = Recorder(target.device)

        self.run = make_runner(selection, family.bundle, target)
        self.device, self.ordinal = device, device.index or 0
        self.current_stream = _no_stream if self._gpu is None else raw_stream
        self._scratch_bytes = selection.workspace_bytes

    def scratch(self, stream: int) -> torch.Tensor:
        """A workspace for a launch on `stream`. Hold it until that launch is queued."""
        # A graph may be replayed on any stream, beside anything, so it gets memory of its own.
        if self._gpu is None or (stream and self._gpu.is_capturing(stream)):
            return torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self.device)
        buffers = _scratch.by_stream
        buffer = buffers.get((self.ordinal, stream))
        if buffer is None or buffer.nbytes < self._scratch_bytes:
            if len(buffers) >= _REMEMBERED_STREAMS:
                buffers.clear()
            size = self._scratch_bytes + -self._scratch_bytes % _SCRATCH_GRANULE
            buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
            buffers[self.ordinal, stream] = buffer
        return buffer


def _check_workspace(problem: Problem, selection: Selection) -> None:
    given, needed = problem.workspace.given_bytes, selection.workspace_bytes
    if given is not None and given < needed:
        raise InvalidArgumentError(
            f"{problem.workspace.name} has {given} bytes, but this call needs {needed}. Pass a "
            "larger one; cubin_dispatch.support(...).workspace_bytes tells the size beforehand."
        )
