"""The portable family: our portable-fmha bundle, and its selectors."""

import ctypes
from collections.abc import Iterable

from cubin_dispatch._artifacts import Bundle, open_bundle
from cubin_dispatch._core.launch import Kernel, Selection
from cubin_dispatch._core.problem import Device, MergeProblem, Problem, WriteProblem
from cubin_dispatch.selectors._own import merge, write_cache
from cubin_dispatch.selectors._own.abi import WRITE_CACHE_KEY
from cubin_dispatch.selectors._portable import abi, attention
from cubin_dispatch.selectors._portable.index import PortableIndex


class Portable:
    def __init__(self, bundle: Bundle, arch: int) -> None:
        self._index = PortableIndex(bundle, arch)

    def select(self, problem: Problem, device: Device) -> Selection:
        if isinstance(problem, WriteProblem):
            return write_cache.select(problem, self._index.kernels[WRITE_CACHE_KEY], pdl=False)
        if isinstance(problem, MergeProblem):
            return merge.select(problem, self._index.kernels, pdl=False)
        if most_sms := self._index.most_sms:
            device = device._replace(sm_count=min(device.sm_count, most_sms))
        selection = attention.select(problem, device, self._index)

        def alternatives() -> list[tuple[Kernel, int]]:
            tiles = (tile.kernel for tile in self._index.tiles_for(problem))
            return _with_sizes([*tiles, self._index.kernels[abi.COMBINE_KEY]])

        return selection._replace(alternatives=alternatives)

    def preloadable(self) -> Iterable[tuple[Kernel, int]]:
        return _with_sizes(self._index.kernels.values())


def _with_sizes(kernels: Iterable[Kernel]) -> list[tuple[Kernel, int]]:
    return [(kernel, ctypes.sizeof(abi.params_type_of(kernel.key))) for kernel in kernels]


def open_family(arch: int) -> Portable:
    return Portable(open_bundle(abi.BUNDLE), arch)
