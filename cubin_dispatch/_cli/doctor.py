"""cubin-fetch doctor"""

import argparse
import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

from cubin_dispatch._artifacts import locations, open_bundle
from cubin_dispatch._artifacts.inventory import Holding, take_inventory
from cubin_dispatch._artifacts.store import Store
from cubin_dispatch._cli import output
from cubin_dispatch._cli.list import describe_holding
from cubin_dispatch._core import settings
from cubin_dispatch._core.errors import CubinDispatchError, FetchError
from cubin_dispatch._core.version import __version__
from cubin_dispatch.selectors._registry import families_for
from cubin_dispatch.selectors._trtllm import abi as trtllm_gen

_BLACKWELL_STATUS = "this family matches FlashInfer's launches, and has not run on hardware"
_PORTABLE_STATUS = "it has not run on such a GPU; `cubin-fetch selftest` checks it on this one"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Downloads nothing. Exits with 0 whatever it finds; scripts read `can_run`."
    output.add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    store = Store()
    holdings = take_inventory(store)
    report: dict[str, Any] = {
        "version": __version__,
        "cache": _describe_cache(store),
        "offline": settings.is_offline(),
        "mirrors": list(map(locations.redact, settings.comma_separated(settings.MIRRORS))),
    }
    with _offline():
        report["bundles"] = [{**h._asdict(), "problem": _check_embedded(h)} for h in holdings]
        report["driver"], report["gpus"] = _describe_gpus()
    report["blackwell"] = _BLACKWELL_STATUS
    report["portable"] = _PORTABLE_STATUS
    report["can_run"] = any(gpu["problem"] is None for gpu in report["gpus"])
    if args.json:
        output.print_json(report)
    else:
        _print_report(report, holdings)
    return 0


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    before = os.environ.get(settings.OFFLINE, "")
    os.environ[settings.OFFLINE] = "1"
    try:
        yield
    finally:
        os.environ[settings.OFFLINE] = before


def _describe_cache(store: Store) -> dict[str, Any]:
    existing = store.bundles
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    return {
        "directory": store.directory,
        "writable": os.path.isdir(existing) and os.access(existing, os.W_OK),
        "free_bytes": shutil.disk_usage(existing).free,
    }


def _check_embedded(holding: Holding) -> str | None:
    """`verify` covers the cache, but not the files that came with the package."""
    try:
        if holding.embedded:
            bundle = open_bundle(holding.name)
            for name in bundle.files:
                bundle.read(name)
    except CubinDispatchError as error:
        return str(error)
    return None


def _describe_gpus() -> tuple[dict[str, Any], list[dict[str, Any]]]:
    try:
        from cubin_dispatch._runtime import driver as _driver

        version = _driver.driver_cuda_version()
        gpus = [_driver.gpu(ordinal) for ordinal in range(_driver.gpu_count())]
        described = [
            {
                "name": gpu.name,
                "arch": f"sm_{gpu.device.arch}",
                "sm_count": gpu.device.sm_count,
                "families": _family_names(gpu.device.arch),
                "problem": _try_loading(gpu),
            }
            for gpu in gpus
        ]
    except (ImportError, CubinDispatchError) as error:
        return {"cuda": None, "problem": str(error)}, []
    return {"cuda": _driver.dotted(version), "problem": None}, described


def _family_names(arch: int) -> list[str]:
    """In the order in which they are asked."""
    try:
        return [family.name for family in families_for(arch)]
    except CubinDispatchError:  # which `_try_loading` reports
        return []


def _try_loading(gpu: Any) -> str | None:
    """Takes the path of a first call, up to the launch."""
    try:
        for family in families_for(gpu.device.arch):
            for kernel, params_bytes in list(family.open(gpu.device.arch).preloadable())[:1]:
                gpu.load(kernel, params_bytes)
    except FetchError as error:
        if gpu.device.arch in trtllm_gen.ARCHS and trtllm_gen.BUNDLE in str(error):
            return f"{trtllm_gen.BUNDLE} is not here yet; a first call or `cubin-fetch get` gets it"
        return str(error)
    except CubinDispatchError as error:
        return str(error)
    return None


def _print_report(report: dict[str, Any], holdings: list[Holding]) -> None:
    cache, driver = report["cache"], report["driver"]
    access = "writable" if cache["writable"] else f"read-only (see {settings.CACHE})"
    rows = [
        ("version", report["version"]),
        ("driver", driver["problem"] or f"supports CUDA {driver['cuda']}"),
        *(
            (
                f"GPU {ordinal}",
                f"{gpu['name']}, {gpu['arch']}, {gpu['sm_count']} SMs: "
                + (gpu["problem"] or f"kernels load, from {' and then '.join(gpu['families'])}"),
            )
            for ordinal, gpu in enumerate(report["gpus"])
        ),
        (
            "cache",
            f"{cache['directory']}, {access}, {output.format_bytes(cache['free_bytes'])} free",
        ),
        ("Blackwell", report["blackwell"]),
        ("portable", report["portable"]),
        ("downloads", f"off ({settings.OFFLINE})" if report["offline"] else "on"),
        ("mirrors", ", ".join(report["mirrors"]) or "none"),
        *(
            (holding.name, entry["problem"] or describe_holding(holding))
            for holding, entry in zip(holdings, report["bundles"], strict=True)
        ),
    ]
    output.print_table(rows)
    if report["can_run"]:
        print("\nAttention can run here.")
    else:
        reason = "no GPU here can load the kernels" if report["gpus"] else "there is no usable GPU"
        print(f"\nAttention cannot run here: {reason}. Fetching and dry runs still work.")
