"""The test bundle, in which a Hopper GPU stands in for another.

It holds the very PTX that the other GPU's cubins are made from, assembled for sm_90.
"""

import importlib.metadata
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cubin_dispatch._artifacts.files import write_atomically
from cubin_dispatch.selectors._portable import abi
from tools.bundle import build, nvrtc
from tools.bundle.variants.portable import PORTABLE_VARIANTS, TARGETS, PortableVariant

_ASSEMBLER = "nvidia-cuda-nvcc-cu12"
_HOPPER_SHARED_BYTES = 228 << 10
GPUS = {f"sm_{gpu}": gpu for gpus in TARGETS.values() for gpu in gpus}


def _ptxas() -> str:
    try:
        package = importlib.metadata.distribution(_ASSEMBLER)
    except importlib.metadata.PackageNotFoundError:
        raise nvrtc.BuildError(
            f"The test bundle needs ptxas: pip install {_ASSEMBLER}=={nvrtc.VERSION}"
        ) from None
    return str(package.locate_file("nvidia/cuda_nvcc/bin/ptxas"))


def _assemble(ptx: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        source, cubin = Path(directory, "kernel.ptx"), Path(directory, "kernel.cubin")
        source.write_text(re.sub(r"(?m)^\.target \w+", ".target sm_90", ptx), encoding="utf-8")
        command = [_ptxas(), "--gpu-name=sm_90", f"--output-file={cubin}", str(source)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise nvrtc.BuildError(result.stderr)
        return cubin.read_bytes()


def _rows(variant: PortableVariant, gpu: int, most_sms: int | None) -> Iterator[dict[str, Any]]:
    for row in variant.index_rows():
        if (fields := row["fields"])["gpu"] == gpu:
            if ctas := fields.get("ctas_per_sm"):  # so that Hopper's SM has no room for one more
                row["shared_bytes"] = max(row["shared_bytes"], _HOPPER_SHARED_BYTES // (ctas + 1))
            fields |= {"gpu": 90, **({"most_sms": most_sms} if most_sms else {})}
            yield {**row, "arch": "sm_90"}


def build_stand_in(
    gpu: int,
    most_sms: int | None,
    directory: Path,
    report: Callable[[str], None],
    variants: Sequence[PortableVariant] = PORTABLE_VARIANTS,
) -> Path:
    """Returns its manifest, which gives it the family's name."""
    variants = [variant for variant in variants if gpu in TARGETS[variant.arch]]

    def cubin_of(variant: PortableVariant) -> bytes:
        ptx = build.ptx_of(variant, report)
        cached = build.CACHE / f"{build.sha256(ptx.encode())}.sm_90.cubin"
        if not cached.is_file():
            write_atomically(str(cached), [_assemble(ptx)])
        return cached.read_bytes()

    rows = [row for variant in variants for row in _rows(variant, gpu, most_sms)]
    files = build.compile_all(variants, cubin_of)
    digest = build.write_bundle(directory / abi.BUNDLE, files, abi.LAYOUT_ID, rows)
    manifest = {"format": 1, "name": abi.BUNDLE, "sha256": digest, "index": "index.json"}
    path = directory / "manifest.json"
    path.write_text(json.dumps({**manifest, "sources": [abi.BUNDLE]}, indent=2) + "\n")
    return path
