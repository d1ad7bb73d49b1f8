"""Time the portable family on the reference workloads, beside the kernels that its GPUs use today.

Prints a Markdown table. On Hopper, select the test bundle first. FlashInfer is left out unless it
is installed. Exits with 1 if a result is wrong.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec

import torch

import cubin_dispatch
from tools.bench import checking, ours, peers
from tools.bench.flash_attention_2 import flash_attention_2
from tools.bench.gpu_trials import clock
from tools.bench.inputs import Inputs
from tools.bench.measuring import Prepare
from tools.bench.shapes import REFERENCE
from tools.bench.tables import markdown
from tools.bench.workloads import Workload

OURS, TORCH, FLASHINFER = "Ours", "FlashAttention-2", "FlashInfer fa2"


def _implementations(workload: Workload) -> dict[str, Prepare]:
    chosen: dict[str, Prepare] = {OURS: ours.native, TORCH: flash_attention_2}
    if find_spec("flashinfer"):
        mla = partial(peers.flashinfer_mla, backend="fa2")
        chosen[FLASHINFER] = mla if workload.kind == "mla" else peers.flashinfer_fa2
    return chosen


def measure(workload: Workload) -> dict[str, float]:
    """The microseconds of each implementation that takes the workload."""
    inputs = Inputs(workload, workload.num_cache_copies)
    checker, times = checking.Checker(inputs), {}
    for name, prepare in _implementations(workload).items():
        if call := prepare(inputs):
            inputs.poison_output()
            call(inputs.query, inputs.caches[-1])
            if (error := checker.error()) > checking.TOLERANCE_16_BIT:
                sys.exit(f"{name} is off by {error:.1e} on {workload.name}.")
            times[name] = clock(inputs, call)
    return times


def table(results: Mapping[str, Mapping[str, float]]) -> str:
    """The workloads' names start with their kind, and each kind ends in its geometric mean."""
    names, rows = (OURS, TORCH, FLASHINFER), []
    for kind in dict.fromkeys(workload.split("-")[0] for workload in results):
        ratios = []
        for workload, times in results.items():
            if workload.startswith(kind):
                cells = [f"{times[name]:.1f}" if name in times else "" for name in names]
                speedup = ""
                if theirs := [times[peer] for peer in names[1:] if peer in times]:
                    ratios.append(min(theirs) / times[OURS])
                    speedup = f"{ratios[-1]:.2f}x"
                rows.append([f"`{workload}`", *cells, speedup])
        if ratios:
            mean = f"**{statistics.geometric_mean(ratios):.2f}x**"
            rows.append(["**Geometric mean**", *[""] * len(names), mean])
    return markdown(["Workload", *(f"{name} (µs)" for name in names), "Over best peer"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.portable", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the workloads' names")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a GPU.")
    major, minor = torch.cuda.get_device_capability()
    if cubin_dispatch.explain(f"sm_{major}{minor}").calls[0].family != "portable-fmha":
        sys.exit("Another family serves this GPU. docs/portable.md says how to choose this one.")
    chosen = (w for w in REFERENCE if w.q_dtype.itemsize == 2 and re.search(only, w.name))
    results = {workload.name: measure(workload) for workload in chosen}
    print(f"Measured on one {torch.cuda.get_device_name()}, with torch {torch.__version__}.\n")
    print(table(results))


if __name__ == "__main__":
    main()
