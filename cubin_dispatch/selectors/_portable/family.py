"""The portable family: our portable-fmha bundle, and its selectors."""

import ctypes
from collections.abc import Iterable

from cubin_dispatch._artifacts import Bundle, open_bundle
from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import Kernel, Selection
from cubin_dispatch._core.problem import Device, DType, MergeProblem, Problem, WriteProblem
from cubin_dispatch.selectors import _write_cache
from cubin_dispatch.selectors._hopper import merge
from cubin_dispatch.selectors._hopper.index import HopperIndex
from cubin_dispatch.selectors._portable import abi, attention
from cubin_dispatch.selectors._portable.index import PortableIndex


class Portable:
    def __init__(self, bundle: Bundle, arch: int) -> None:
        self._index = PortableIndex(bundle, arch)

    def select(self, problem: Problem, device: Device) -> Selection:
        if isinstance(problem, WriteProblem):
            kernel = self._index.kernels[abi.WRITE_CACHE_KEY]
            launches = _write_cache.select(problem, device, kernel).launches
            # The sm_80 cubin does not wait for the previous grid, even where Hopper stands in.
            return Selection(tuple(launch._replace(pdl=False) for launch in launches))
        if isinstance(problem, MergeProblem):
            return self._merge(problem)
        if most_sms := self._index.most_sms:
            device = device._replace(sm_count=min(device.sm_count, most_sms))
        selection = attention.select(problem, device, self._index)

        def alternatives() -> list[tuple[Kernel, int]]:
            tiles = (tile.kernel for tile in self._index.tiles_for(problem))
            return _with_sizes([*tiles, self._index.kernels[abi.COMBINE_KEY]])

        return selection._replace(alternatives=alternatives)

    def _merge(self, problem: MergeProblem) -> Selection:
        """The kernel is Hopper's, but for the overlap with the previous launch."""
        if (first := problem.first).dtype not in (DType.BF16, DType.FP16):
            raise UnsupportedProblemError(
                f"No kernel merges {first.name} in {first.dtype}. It can be bf16 or fp16."
            )
        index = HopperIndex([self._index.kernels[merge.key_for(first.dtype)]])
        return Selection(
            tuple(x._replace(pdl=False) for x in merge.select(problem, index).launches)
        )

    def preloadable(self) -> Iterable[tuple[Kernel, int]]:
        return _with_sizes(self._index.kernels.values())


def _with_sizes(kernels: Iterable[Kernel]) -> list[tuple[Kernel, int]]:
    return [(kernel, ctypes.sizeof(abi.params_type_of(kernel.key))) for kernel in kernels]


def open_family(arch: int) -> Portable:
    return Portable(open_bundle(abi.BUNDLE), arch)
