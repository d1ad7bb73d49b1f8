"""Compiles every variant, and writes the bundle where the package looks for it."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cubin_dispatch._abi import hopper

from . import nvrtc
from .nvrtc import BuildError
from .params_header import params_header
from .variants import VARIANTS, Variant
from .wgmma_header import wgmma_header

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "cubin_dispatch" / "kernels"
BUNDLE = ROOT / "cubin_dispatch" / "_embedded" / "hopper-fmha"
MANIFEST = ROOT / "manifests" / "hopper-fmha.json"
CACHE = ROOT / "build" / "cubins"

# No -lineinfo: it would make the digest depend on the build directory.
OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17")

_GENERATED = {
    "params.cuh": params_header(hopper.KernelParams),
    "wgmma_shapes.cuh": wgmma_header(),
}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sources_of(main: str) -> dict[str, str]:
    """A file and all that it includes, so that an edit rebuilds only the kernels it touches."""
    sources, wanted = {}, [main]
    while wanted:
        if (name := wanted.pop()) not in sources:
            sources[name] = _GENERATED.get(name) or (KERNELS / name).read_text(encoding="utf-8")
            wanted += re.findall(r'^#include "(.+?)"', sources[name], re.MULTILINE)
    return sources


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def _compile(variant: Variant, report: Callable[[str], None]) -> bytes:
    sources = sources_of(variant.source)
    options = [*OPTIONS, *(f"-D{name}={value}" for name, value in variant.macros.items())]
    inputs = json.dumps([nvrtc.VERSION, options, sources], sort_keys=True)
    cached = CACHE / f"{_sha256(inputs.encode())}.cubin"
    if cached.is_file():
        return cached.read_bytes()
    try:
        cubin, log = nvrtc.compile_cubin(variant.source, sources, options)
    except BuildError as error:
        raise BuildError(f"{variant.name}: {error}") from None
    report(f"{variant.name}: {re.findall(r'[0-9]+ registers', log)[0]}, {len(cubin)} bytes")
    _write_atomically(cached, cubin)
    return cubin


def _index() -> bytes:
    index = {
        "format": 1,
        "compiler": f"NVRTC {nvrtc.VERSION}",
        "params_layout": hopper.LAYOUT_ID,
        "kernels": [row for variant in VARIANTS for row in variant.index_rows()],
    }
    return json.dumps(index, separators=(",", ":")).encode() + b"\n"


def _checksums(files: Mapping[str, bytes]) -> bytes:
    return "".join(f"{_sha256(files[name])}  {name}\n" for name in sorted(files)).encode()


def build_bundle(report: Callable[[str], None]) -> str:
    """Returns the bundle's digest. NVRTC releases the GIL, so threads compile in parallel."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        cubins = pool.map(lambda variant: _compile(variant, report), VARIANTS)
        files = {f"{v.name}.cubin": cubin for v, cubin in zip(VARIANTS, cubins, strict=True)}
    files["index.json"] = _index()
    files["checksums.txt"] = _checksums(files)
    for name, content in files.items():
        _write_atomically(BUNDLE / name, content)
    for path in BUNDLE.iterdir():
        if path.name not in files:
            path.unlink()
    return _sha256(files["checksums.txt"])


def check_pin(digest: str) -> None:
    if (pinned := json.loads(MANIFEST.read_bytes())["sha256"]) != digest:
        raise BuildError(
            f"The kernels build to {digest}, but {MANIFEST.name} pins {pinned}. "
            "If you changed them, run: python -m tools.bundle --pin"
        )


def write_pin(digest: str) -> None:
    manifest = {**json.loads(MANIFEST.read_bytes()), "sha256": digest}
    MANIFEST.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
