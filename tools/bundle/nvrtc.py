"""Compiles CUDA to a cubin with the pinned NVRTC package, never with one found elsewhere."""

import ctypes
import functools
import importlib.metadata
import re
from collections.abc import Mapping, Sequence

PACKAGE, VERSION = "nvidia-cuda-nvrtc-cu12", "12.9.86"


class BuildError(Exception):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        package = importlib.metadata.distribution(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        package = None
    if package is None or package.version != VERSION:
        raise BuildError(
            f"The kernels need their pinned compiler: pip install {PACKAGE}=={VERSION}"
        )
    paths = {file.name: str(package.locate_file(file)) for file in package.files or ()}
    # NVRTC looks for its builtins by name, and is content if they are already loaded.
    ctypes.CDLL(paths["libnvrtc-builtins.so.12.9"])
    library = ctypes.CDLL(paths["libnvrtc.so.12"])
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise BuildError(f"{name}: {_library().nvrtcGetErrorString(status).decode()}")


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _result(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


def check_report(log: str) -> None:
    """Local memory in a hot loop is a silent slowdown, so any use of it stops the build."""
    usage = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    if not usage:
        raise BuildError(f"The compiler did not report on register use:\n{log}")
    if any(map(int, usage)):
        raise BuildError(f"The kernel spills registers or uses a stack:\n{log}")
    if re.search("warning|Performance Loss", log):
        raise BuildError(f"The compiler warned:\n{log}")


def compile_program(
    main: str, sources: Mapping[str, str], options: Sequence[str]
) -> tuple[bytes, bytes, str]:
    """The cubin, the PTX that it is made from, and the report. Only `sources` can be included."""
    program = ctypes.c_void_p()
    headers = {name: text for name, text in sources.items() if name != main}
    _call(
        "nvrtcCreateProgram",
        ctypes.byref(program),
        sources[main].encode(),
        main.encode(),
        len(headers),
        _strings(list(headers.values())),
        _strings(list(headers)),
    )
    try:
        # NVRTC's own cache would answer without the report.
        options = [*options, "--no-source-include", "--no-cache", "--ptxas-options=-v"]
        failed = _library().nvrtcCompileProgram(program, len(options), _strings(options))
        log = _result(program, "ProgramLog").rstrip(b"\0").decode()
        if failed:
            raise BuildError(log)
        check_report(log)
        return _result(program, "CUBIN"), _result(program, "PTX").rstrip(b"\0"), log
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
