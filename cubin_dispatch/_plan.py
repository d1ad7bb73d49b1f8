"""A selection made ready to run: kernels loaded, and params packed as far as they can be."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ._artifacts import Bundle
from ._launch import LaunchSpec, Selection, TensorMap
from ._pack import make_packer
from ._problem import Device

# Takes the call's addresses and numbers, by slot, and a stream handle.
Runner = Callable[[Sequence[Any], int], None]


class Target(Protocol):
    """Where launches go: a GPU, or the list of a dry run."""

    @property
    def device(self) -> Device: ...

    def encode_tensor_map(self, spec: TensorMap, address: int) -> bytes: ...

    def launcher(self, bundle: Bundle, spec: LaunchSpec) -> Callable[[bytes, int], None]: ...


def make_runner(selection: Selection, bundle: Bundle, target: Target) -> Runner:
    packers = [make_packer(spec, target.encode_tensor_map) for spec in selection.launches]
    launchers = [target.launcher(bundle, spec) for spec in selection.launches]
    for spec in selection.launches:
        bundle.note_use(spec.kernel.file)

    if len(launchers) == 1:
        (pack,), (launch,) = packers, launchers
        return lambda values, stream: launch(pack(values), stream)

    def run_all(values: Sequence[Any], stream: int) -> None:
        # Packing can refuse an address, so all of it comes before the first launch.
        for launch, params in zip(launchers, [pack(values) for pack in packers], strict=True):
            launch(params, stream)

    return run_all
