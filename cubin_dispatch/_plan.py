"""A selection made ready to run: kernels loaded, and params packed as far as they can be."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ._artifacts import Bundle
from ._launch import LaunchSpec, Selection, TensorMap
from ._pack import REMEMBERED_VALUES, make_packer
from ._problem import Device

# Takes a call's addresses and numbers, and a stream handle.
Runner = Callable[[tuple[Any, ...], int], None]


class Target(Protocol):
    """Where launches go: a GPU, or the list of a dry run."""

    @property
    def device(self) -> Device: ...

    def encode_tensor_map(self, spec: TensorMap, address: int) -> bytes: ...

    def launcher(self, bundle: Bundle, spec: LaunchSpec) -> Callable[[bytes, int], None]: ...


def make_runner(
    selection: Selection, slots: Sequence[int], bundle: Bundle, target: Target
) -> Runner:
    """The runner takes the contents of `slots`, in that order."""
    packers = [make_packer(spec, slots, target.encode_tensor_map) for spec in selection.launches]
    launchers = [target.launcher(bundle, spec) for spec in selection.launches]
    for spec in selection.launches:
        bundle.note_use(spec.kernel.file)
    # torch's allocator hands out the same addresses step after step.
    packed: dict[tuple[Any, ...], list[tuple[Callable[[bytes, int], None], bytes]]] = {}

    def run(values: tuple[Any, ...], stream: int) -> None:
        if (steps := packed.get(values)) is None:
            if len(packed) >= REMEMBERED_VALUES:
                packed.clear()
            # Packing can refuse an address, so all of it comes before the first launch.
            steps = [
                (launch, pack(values)) for launch, pack in zip(launchers, packers, strict=True)
            ]
            packed[values] = steps
        for launch, params in steps:
            launch(params, stream)

    return run
