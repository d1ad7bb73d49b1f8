"""cubin-fetch selftest"""

import argparse
import time
from typing import Any

from cubin_dispatch._cli import output
from cubin_dispatch._core.errors import DriverError
from cubin_dispatch._core.version import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a result is wrong, or if nothing could run."
    parser.add_argument("--gpu", type=int, default=0, metavar="N", help="its ordinal (default: 0)")
    output.add_json_flag(parser)


def _describe_machine(ordinal: int) -> dict[str, Any]:
    import torch

    from cubin_dispatch._artifacts import catalog
    from cubin_dispatch._runtime import driver
    from cubin_dispatch.selectors._registry import families_for

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not 0 <= ordinal < count:
        raise DriverError(f"the self-test needs GPU {ordinal}, and torch sees {count or 'none'}.")
    gpu, cuda = driver.gpu(ordinal), driver.driver_cuda_version()
    names = (family.name for family in families_for(gpu.device.arch))
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "driver": f"CUDA {driver.dotted(cuda)}",
        "gpu": f"{gpu.name}, sm_{gpu.device.arch}, {gpu.device.sm_count} SMs",
        "families": ", ".join(f"{x} {catalog.find_manifest(x).sha256[:12]}" for x in names),
    }


def run(args: argparse.Namespace) -> int:
    machine = _describe_machine(args.gpu)
    from cubin_dispatch._cli.selftest_cases import run_cases

    start = time.monotonic()
    outcomes = list(run_cases(f"cuda:{args.gpu}"))
    counts = {x: sum(each.verdict == x for each in outcomes) for x in ("ok", "refused", "FAILED")}
    has_passed = counts["ok"] > 0 and not counts["FAILED"]
    if args.json:
        output.print_json(
            {**machine, "cases": [each._asdict() for each in outcomes], "passed": has_passed}
        )
    else:
        output.print_table(list(machine.items()))
        print()
        output.print_table([(each.name, each.verdict, each.detail) for each in outcomes])
        print(
            f"\n{counts['ok']} right, {counts['FAILED']} wrong and {counts['refused']} refused, "
            f"in {time.monotonic() - start:.0f} s. Errors are relative to float64."
        )
    return 0 if has_passed else 1
