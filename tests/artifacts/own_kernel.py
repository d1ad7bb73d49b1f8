"""The example of docs/own-kernels.md, taken from the page itself."""

import re

from cuda.bindings import nvrtc

from cubin_dispatch._cli import main
from tests.artifacts.support import ROOT


def code_block(language):
    page = (ROOT / "docs" / "own-kernels.md").read_text()
    return re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]


def pack_kernel(directory, source, arch="sm_90"):
    """Compiles `source` to axpy.cubin, and returns the path of the bundle's manifest."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"axpy.cu", 0, [], [])
    (failed,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={arch}".encode()])
    assert not failed
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    directory.mkdir(exist_ok=True)
    (directory / "axpy.cubin").write_bytes(cubin)
    assert main(["pack", str(directory)]) == 0
    return directory / "manifest.json"
