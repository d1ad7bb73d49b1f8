"""A selection made ready to run: kernels loaded, and params packed as far as they can be."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ._artifacts import Bundle
from ._launch import Bound, Kernel, Launcher, LaunchSpec, Selection, TensorMap
from ._pack import make_packer
from ._problem import Device

# Takes a call's addresses and numbers, and a stream handle.
Binder = Callable[[tuple[Any, ...], int], Bound]

_REMEMBERED_BOUNDS = 16  # all layers of a step have the same, or one of a few

# Launches of one call pass results on through scratch that threads on one stream may share.
_sequence = threading.Lock()


class Target(Protocol):
    """Where launches go: a GPU, or the list of a dry run."""

    @property
    def device(self) -> Device: ...

    def map_encoder(self, spec: TensorMap) -> Callable[[int], bytes]: ...

    def load(self, bundle: Bundle, kernel: Kernel, params_bytes: int) -> Any: ...

    def launcher(self, bundle: Bundle, spec: LaunchSpec) -> Launcher: ...


def make_binder(
    selection: Selection, slots: Sequence[int], bundle: Bundle, target: Target
) -> Binder:
    """The binder takes the contents of `slots`, in that order."""
    packers = [make_packer(spec, slots, target.map_encoder) for spec in selection.launches]
    launchers = [target.launcher(bundle, spec) for spec in selection.launches]
    for spec in selection.launches:
        (spec.kernel.bundle or bundle).note_use(spec.kernel.file)

    if len(launchers) == 1:
        (pack,), (launcher,) = packers, launchers
        return lambda values, stream: launcher(pack(values), stream)

    def bind(values: tuple[Any, ...], stream: int) -> Bound:
        # Packing can refuse an address, so all of it comes before the first launch.
        steps = [step(pack(values), stream) for step, pack in zip(launchers, packers, strict=True)]

        def launch_all() -> None:
            with _sequence:
                for launch in steps:
                    launch()

        return launch_all

    return bind


def make_binder_by_bound(
    select: Callable[[int], Selection], position: int, make: Callable[[Selection], Binder]
) -> Binder:
    """For a selection that changes now and then as the value at `position` grows."""
    by_selection: dict[int, Binder] = {}

    @functools.lru_cache(maxsize=_REMEMBERED_BOUNDS)
    def binder_for(bound: int) -> Binder:
        selection = select(int(bound))
        if id(selection) not in by_selection:
            by_selection[id(selection)] = make(selection)
        return by_selection[id(selection)]

    return lambda values, stream: binder_for(values[position])(values, stream)
