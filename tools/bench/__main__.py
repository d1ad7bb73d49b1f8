"""Time paged decode beside the installed peers on one GPU, checking every result against float64.

Exits with 1 if one of this project's calls fails or is wrong. A peer that does is left out.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import cubin_dispatch
from tools.bench import floor, measuring, tables
from tools.bench.results import Measurement, Results
from tools.bench.workloads import DECODE, EXTRA, FIRST_RESULT, HOST_OVERHEAD


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as failure:
        raise argparse.ArgumentTypeError(f"{text!r}: {failure}") from None


def parse_arguments(program: str, description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=program, description=description)
    for flag, subject in (("--only", "workloads"), ("--impl", "implementations")):
        parser.add_argument(
            flag, type=regex, default="", metavar="REGEX", help=f"the {subject} to run"
        )
    parser.add_argument("--extra", action="store_true", help="add the extra-* shapes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to save the results")
    return parser.parse_args()


def measurements(arguments: argparse.Namespace) -> Iterator[Measurement]:
    selected, wanted = arguments.only.search, arguments.impl.search
    for workload in DECODE + EXTRA if arguments.extra else DECODE:
        if selected(workload.name):
            yield from measuring.gpu_times(workload, wanted, with_peers=workload in DECODE)
    if selected(HOST_OVERHEAD.name):
        yield from measuring.host_times(wanted)
        yield from measuring.growing_host_time(wanted)
    if selected(FIRST_RESULT.name):
        yield from measuring.first_result_time(wanted)


def versions() -> dict[str, str]:
    """Of the driver, and of the libraries that have been imported."""
    found = {"cubin_dispatch": cubin_dispatch.__version__, "torch": str(torch.__version__)}
    for module, name in (("flashinfer", "FlashInfer"), ("flash_attn_3", "FlashAttention-3")):
        if version := getattr(sys.modules.get(module), "__version__", None):
            found[name] = str(version)
    found["CUDA"] = str(torch.version.cuda)
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        found["driver"] = subprocess.check_output(query, text=True).split()[0]
    except (OSError, subprocess.CalledProcessError):
        found["driver"] = "unknown"
    return found


def read_floor() -> float | None:
    try:
        return floor.read_gb_per_s()
    except Exception as failure:  # the comparison stands without it, as when NVRTC is absent
        print(f"No read floor: {failure}", flush=True)
        return None


def progress_line(row: Measurement) -> str:
    label = f"{row.workload:24}{row.implementation:26}"
    if row.failure:
        return f"{label}{' '.join(row.failure.split()):.240}"
    return f"{label}{row.microseconds:9.1f} us  error {row.error:.1e}"


def run(
    arguments: argparse.Namespace,
    rows: Iterator[Measurement],
    sections: Callable[[Results], dict[str, str]],
    floor_of: Callable[[], float | None] = read_floor,
) -> int:
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU, and torch finds none.")
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    results = Results(torch.cuda.get_device_name(), {}, floor_of())
    try:
        for row in rows:
            results.measurements.append(row)
            print(progress_line(row), flush=True)
    finally:
        # A fault in one kernel ends all CUDA work in the process; keep what came before it.
        results.versions = versions()
        if arguments.json:
            results.save(arguments.json)
    if not results.measurements:
        sys.exit("Nothing matches --only and --impl. The extra-* shapes also need --extra.")
    for text in (*sections(results).values(), tables.setup(results)):
        print(f"\n{text}")
    for row in results.our_failures:
        print(f"FAILED {progress_line(row)}")
    return 1 if results.our_failures else 0


if __name__ == "__main__":
    arguments = parse_arguments("python -m tools.bench", __doc__)
    sys.exit(run(arguments, measurements(arguments), tables.sections))
