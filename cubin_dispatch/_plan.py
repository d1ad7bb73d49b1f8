"""A selection made ready to run: kernels loaded, and params packed as far as they can be."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ._artifacts import Bundle
from ._launch import Bound, Launcher, LaunchSpec, Selection, TensorMap
from ._pack import make_packer
from ._problem import Device

# Takes a call's addresses and numbers, and a stream handle.
Binder = Callable[[tuple[Any, ...], int], Bound]


class Target(Protocol):
    """Where launches go: a GPU, or the list of a dry run."""

    @property
    def device(self) -> Device: ...

    def encode_tensor_map(self, spec: TensorMap, address: int) -> bytes: ...

    def launcher(self, bundle: Bundle, spec: LaunchSpec) -> Launcher: ...


def make_binder(
    selection: Selection, slots: Sequence[int], bundle: Bundle, target: Target
) -> Binder:
    """The binder takes the contents of `slots`, in that order."""
    packers = [make_packer(spec, slots, target.encode_tensor_map) for spec in selection.launches]
    launchers = [target.launcher(bundle, spec) for spec in selection.launches]
    for spec in selection.launches:
        bundle.note_use(spec.kernel.file)

    if len(launchers) == 1:
        (pack,), (launcher,) = packers, launchers
        return lambda values, stream: launcher(pack(values), stream)

    def bind(values: tuple[Any, ...], stream: int) -> Bound:
        # Packing can refuse an address, so all of it comes before the first launch.
        steps = [step(pack(values), stream) for step, pack in zip(launchers, packers, strict=True)]

        def launch_all() -> None:
            for launch in steps:
                launch()

        return launch_all

    return bind
