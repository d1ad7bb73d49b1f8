"""The Hopper family: our hopper-fmha bundle, and its selectors."""

import ctypes
from collections.abc import Iterable

from cubin_dispatch._artifacts import Bundle, open_bundle
from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import Kernel, Selection
from cubin_dispatch._core.problem import Device, MergeProblem, Phase, Problem, WriteProblem
from cubin_dispatch.selectors._hopper import abi, route
from cubin_dispatch.selectors._hopper.index import HopperIndex
from cubin_dispatch.selectors._own.abi import WRITE_CACHE_KEY
from cubin_dispatch.selectors._own.index import read_own_index


class Hopper:
    def __init__(self, bundle: Bundle) -> None:
        index = read_own_index(bundle, abi.LAYOUT_ID)
        rows = zip(
            *map(index.column, ("name", "file", "key", "threads", "shared_bytes")), strict=True
        )
        self._index = HopperIndex(
            Kernel._make((*row, bundle))
            for row, arch in zip(rows, index.column("arch"), strict=True)
            if arch == "sm_90a" and None not in row
        )
        if not self._index.kernels:
            archs = ", ".join(sorted(map(str, set(index.column("arch"))))) or "no GPU"
            raise UnsupportedProblemError(
                f"This GPU is sm_90, and {bundle.name} has kernels only for {archs}. Use the "
                "bundle that came with this release."
            )

    def select(self, problem: Problem, device: Device) -> Selection:
        # Most models never need these, which would delay their first result by 2 ms.
        if isinstance(problem, WriteProblem):
            from cubin_dispatch.selectors._own import write_cache

            if (kernel := self._index.kernels.get(WRITE_CACHE_KEY)) is None:
                raise UnsupportedProblemError(
                    "This hopper-fmha bundle has no kernel that writes a cache. Use the bundle "
                    "that came with this release."
                )
            return write_cache.select(problem, kernel, pdl=problem.pdl)
        if isinstance(problem, MergeProblem):
            from cubin_dispatch.selectors._own import merge

            return merge.select(problem, self._index.kernels, pdl=True)
        if problem.phase == Phase.MLA:
            from cubin_dispatch.selectors._hopper import mla

            return mla.select(problem, device, self._index)
        return route.select(problem, device, self._index)

    def preloadable(self) -> Iterable[tuple[Kernel, int]]:
        kernels = self._index.kernels.values()
        return [(kernel, ctypes.sizeof(abi.params_type_of(kernel.key))) for kernel in kernels]


def open_family(arch: int) -> Hopper:
    return Hopper(open_bundle("hopper-fmha"))
