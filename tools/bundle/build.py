"""Compiles every variant, and writes the bundle where the package looks for it."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cubin_dispatch._artifacts.checksums import CHECKSUMS, format_checksums, parse_checksums
from cubin_dispatch._artifacts.files import write_atomically
from cubin_dispatch.selectors._hopper import abi as hopper
from cubin_dispatch.selectors._portable import abi as portable
from cubin_dispatch.selectors._trtllm import companions_abi as companions
from tools.bundle import nvrtc
from tools.bundle.nvrtc import BuildError
from tools.bundle.params_header import params_header, types_header
from tools.bundle.variants import VARIANTS, Variant
from tools.bundle.variants.companions import COMPANION_VARIANTS
from tools.bundle.variants.portable import PORTABLE_VARIANTS, PortableVariant
from tools.bundle.wgmma_header import wgmma_header

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "cubin_dispatch" / "kernels"
EMBEDDED = ROOT / "cubin_dispatch" / "_embedded"
MANIFESTS = ROOT / "manifests"
CUBIN_PINS = ROOT / "tools" / "bundle" / "pins"
CACHE = ROOT / "build" / "cubins"

# Bytes that one compilation in five gives are then missed by less than one build in a million.
ATTEMPTS = 64

# No -lineinfo: it would make the digest depend on the build directory. A bool is held as a char,
# which NVRTC otherwise takes as signed on x86-64 and as unsigned on aarch64, giving other bytes.
OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "-Xcudafe=--unsigned_chars")

_PARAMS = {
    **{phase.name.lower(): params_type for phase, params_type in hopper.PARAMS.items()},
    **{name: params_type for name, (params_type, _) in companions.KERNELS.items()},
    "portable": portable.AttentionParams,
}
_GENERATED = {
    **{f"generated/{name}_params.cuh": params_header(name, cls) for name, cls in _PARAMS.items()},
    "generated/types.cuh": types_header(),
    "generated/wgmma.cuh": wgmma_header(),
}

_V = TypeVar("_V", bound=Variant)


class Recipe(NamedTuple):
    name: str
    params_layout: str
    variants: Sequence[Variant]

    @property
    def directory(self) -> Path:
        return EMBEDDED / self.name

    @property
    def manifest(self) -> Path:
        return MANIFESTS / f"{self.name}.json"

    @property
    def cubin_pins(self) -> Path:
        return CUBIN_PINS / f"{self.name}.txt"


RECIPES = [
    Recipe("hopper-fmha", hopper.LAYOUT_ID, VARIANTS),
    Recipe(companions.BUNDLE, companions.LAYOUT_ID, COMPANION_VARIANTS),
    Recipe(portable.BUNDLE, portable.LAYOUT_ID, PORTABLE_VARIANTS),
]


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sources_of(main: str) -> dict[str, str]:
    """A file and all that it includes, so that an edit rebuilds only the kernels it touches."""
    sources, wanted = {}, [main]
    while wanted:
        if (name := wanted.pop()) not in sources:
            sources[name] = _GENERATED.get(name) or (KERNELS / name).read_text(encoding="utf-8")
            wanted += re.findall(r'^#include "(.+?)"', sources[name], re.MULTILINE)
    return sources


def _options(variant: Variant) -> list[str]:
    options = [*OPTIONS, *(f"-D{name}={value}" for name, value in variant.macros.items())]
    if arch := getattr(variant, "arch", None):
        options[0] = f"--gpu-architecture={arch}"
    return options


def _cached(variant: Variant) -> Path:
    """Where its cubin is kept, named after everything that the compiler is given."""
    inputs = [nvrtc.VERSION, _options(variant), sources_of(variant.source)]
    return CACHE / f"{sha256(json.dumps(inputs, sort_keys=True).encode())}.cubin"


def _pin_name(variant: Variant, cached: Path) -> str:
    """It changes with the inputs, so that a pin does not hold an edited kernel to its old bytes."""
    return f"{variant.name}/{cached.stem[:16]}"


def _compile(variant: Variant, report: Callable[[str], None]) -> bytes:
    sources, cached = sources_of(variant.source), _cached(variant)
    try:
        cubin, ptx, log = nvrtc.compile_program(variant.source, sources, _options(variant))
    except BuildError as error:
        raise BuildError(f"{variant.name}: {error}") from None
    report(f"{variant.name}: {re.findall(r'[0-9]+ registers', log)[0]}, {len(cubin)} bytes")
    if isinstance(variant, PortableVariant):  # its tests need this too
        write_atomically(str(cached.with_suffix(".ptx")), [ptx])
    write_atomically(str(cached), [cubin])
    return cubin


def _cubin_of(variant: Variant, pins: Mapping[str, str], report: Callable[[str], None]) -> bytes:
    """NVRTC may group a kernel's loads in several ways, by where its own data lies in memory."""
    cached = _cached(variant)
    pin = pins.get(_pin_name(variant, cached))
    if cached.is_file() and pin in (None, sha256(cubin := cached.read_bytes())):
        return cubin
    for _ in range(ATTEMPTS):
        if pin in (None, sha256(cubin := _compile(variant, report))):
            return cubin
    raise BuildError(
        f"{variant.name} is unchanged, but {ATTEMPTS} compilations did not give its pinned bytes. "
        "Please report this, with the machine's processor and operating system."
    )


def ptx_of(variant: PortableVariant, report: Callable[[str], None]) -> str:
    if not (cached := _cached(variant).with_suffix(".ptx")).is_file():
        _compile(variant, report)
    return cached.read_text(encoding="utf-8")


def compile_all(variants: Sequence[_V], cubin_of: Callable[[_V], bytes]) -> dict[str, bytes]:
    """NVRTC releases the GIL, so threads compile in parallel."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        names = (f"{variant.name}.cubin" for variant in variants)
        return dict(zip(names, pool.map(cubin_of, variants), strict=True))


def write_bundle(
    directory: Path, cubins: Mapping[str, bytes], params_layout: str, rows: list[dict[str, Any]]
) -> str:
    """Returns the bundle's digest."""
    index = {
        "format": 1,
        "compiler": f"NVRTC {nvrtc.VERSION}",
        "params_layout": params_layout,
        "kernels": rows,
    }
    files = {**cubins, "index.json": json.dumps(index, separators=(",", ":")).encode() + b"\n"}
    files[CHECKSUMS] = format_checksums({name: sha256(data) for name, data in files.items()})
    for name, content in files.items():
        write_atomically(str(directory / name), [content])
    for path in directory.iterdir():
        if path.name not in files:
            path.unlink()
    return sha256(files[CHECKSUMS])


def _read_cubin_pins(recipe: Recipe) -> dict[str, str]:
    path = recipe.cubin_pins
    return parse_checksums(path.read_bytes(), path.name) if path.is_file() else {}


def _built_cubin_pins(recipe: Recipe) -> dict[str, str]:
    cubins = ((variant, _cached(variant)) for variant in recipe.variants)
    return {_pin_name(variant, path): sha256(path.read_bytes()) for variant, path in cubins}


def build_bundle(recipe: Recipe, report: Callable[[str], None]) -> str:
    pins = _read_cubin_pins(recipe)
    cubins = compile_all(recipe.variants, lambda variant: _cubin_of(variant, pins, report))
    rows = [row for variant in recipe.variants for row in variant.index_rows()]
    return write_bundle(recipe.directory, cubins, recipe.params_layout, rows)


def check_pin(recipe: Recipe, digest: str) -> None:
    remedy = "If you changed them, run: python -m tools.bundle --pin"
    if (pinned := json.loads(recipe.manifest.read_bytes())["sha256"]) != digest:
        raise BuildError(
            f"The kernels build to {digest}, but {recipe.manifest.name} pins {pinned}. {remedy}"
        )
    # Even after an edit that keeps the bytes: the next build might not find them without a pin.
    if _read_cubin_pins(recipe) != _built_cubin_pins(recipe):
        raise BuildError(f"The kernels' sources are not those in {recipe.cubin_pins}. {remedy}")


def write_pin(recipe: Recipe, digest: str) -> None:
    manifest = {**json.loads(recipe.manifest.read_bytes()), "sha256": digest}
    recipe.manifest.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    write_atomically(str(recipe.cubin_pins), [format_checksums(_built_cubin_pins(recipe))])
