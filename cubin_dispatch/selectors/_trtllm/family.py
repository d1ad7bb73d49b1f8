"""The Blackwell family: NVIDIA's trtllm-gen bundle, our kernels around it, and their selector."""

import ctypes
import os
import sys
import warnings
from collections.abc import Iterable

from cubin_dispatch._artifacts import catalog, open_bundle
from cubin_dispatch._core.errors import IntegrityError, UnsupportedProblemError
from cubin_dispatch._core.launch import Kernel, LaunchSpec, Selection
from cubin_dispatch._core.problem import Device, MergeProblem, Problem, WriteProblem
from cubin_dispatch._core.version import __version__
from cubin_dispatch.selectors._own import write_cache
from cubin_dispatch.selectors._own.index import read_own_index
from cubin_dispatch.selectors._trtllm import abi as trtllm_gen
from cubin_dispatch.selectors._trtllm import companions_abi as companions
from cubin_dispatch.selectors._trtllm.choice import possible_kernels
from cubin_dispatch.selectors._trtllm.index import TrtllmIndex
from cubin_dispatch.selectors._trtllm.select import leaves_lse_unfilled, select, shape_of

_KV_TILE_64 = "TRTLLM_GEN_ENABLE_TILE_SIZE_KV64"  # FlashInfer's experimental switch


def _require_known_release() -> None:
    """Before anything of the bundle is fetched."""
    if (pin := catalog.find_manifest(trtllm_gen.BUNDLE).sha256) != trtllm_gen.BUNDLE_SHA256:
        raise IntegrityError(
            f"Bundle {trtllm_gen.BUNDLE} is pinned to {pin}, but cubin_dispatch {__version__} "
            f"knows the KernelParams layout only of {trtllm_gen.BUNDLE_SHA256} "
            f"({trtllm_gen.RELEASE}). Releases move fields without changing the size, so no other "
            "is launched. Take that manifest out of CUBIN_DISPATCH_MANIFESTS, or upgrade."
        )


def _depth_in_package() -> int:
    """The `stacklevel` at which a warning names the caller's own line."""
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].startswith("cubin_dispatch."):
        depth, frame = depth + 1, frame.f_back
    return depth


def companion_kernels(arch: int) -> dict[str, Kernel]:
    bundle = open_bundle(companions.BUNDLE)
    read_own_index(bundle, companions.LAYOUT_ID)
    return {
        name: Kernel(name, companions.file_name(name, arch), 0, threads, 0, bundle)
        for name, (_, threads) in companions.KERNELS.items()
    }


class Blackwell:
    def __init__(self, arch: int) -> None:
        _require_known_release()
        self.bundle = open_bundle(trtllm_gen.BUNDLE)
        self._index = TrtllmIndex(self.bundle, arch)
        self._companions = companion_kernels(arch)

    def select(self, problem: Problem, device: Device) -> Selection:
        if isinstance(problem, WriteProblem):
            return write_cache.select(problem, self._companions["write_cache"], pdl=problem.pdl)
        if isinstance(problem, MergeProblem):
            raise UnsupportedProblemError(
                f"Merging {problem.first.name} has kernels only for sm_90, and this GPU is "
                f"sm_{device.arch}. Weight each part by exp2 of its LSE in torch instead."
            )
        if 0 in (problem.batch_size, problem.group_size):
            return Selection(launches=())
        if count_clusters := device.count_clusters:

            def count_and_note(spec: LaunchSpec) -> int:
                self.bundle._note_use(spec.kernel.file)  # it is loaded even if it then loses
                return count_clusters(spec)

            device = device._replace(count_clusters=count_and_note)
        shape = shape_of(problem, device.sm_count, os.environ.get(_KV_TILE_64) == "1")
        selection = select(problem, shape, device, self._index, self._companions)
        if leaves_lse_unfilled(problem):
            warnings.warn(
                "On Blackwell, as in FlashInfer, MLA fills lse only with return_lse=True.",
                stacklevel=_depth_in_package(),
            )

        def alternatives() -> list[tuple[Kernel, int]]:
            size = ctypes.sizeof(trtllm_gen.KernelParams)
            return [*((x, size) for x in possible_kernels(shape, self._index)), *self.preloadable()]

        return selection._replace(alternatives=alternatives)

    def preloadable(self) -> Iterable[tuple[Kernel, int]]:
        return [
            (self._companions[name], ctypes.sizeof(params_type))
            for name, (params_type, _) in companions.KERNELS.items()
        ]


open_family = Blackwell
