"""Repeat seeded random calls of every Hopper kernel back to back, to find races.

Each case is checked once against float64. Its repeats, eager, from a graph and among other cases,
must then have the same bits. The run carries on after a failure, and exits with 1.
"""

import argparse
import re
import sys
import time
from collections.abc import Sequence

import torch

from tools.soak.bursts import GpuLostError, Soak
from tools.soak.plan import bursts_for, long_run, named, small_run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.soak", description=__doc__)
    add = parser.add_argument
    add("--calls", type=int, default=100_000, help="at least so many, over all shards")
    add("--seed", type=int, default=0)
    add("--only", default="", metavar="REGEX", help="the kinds of case whose names match")
    add("--case", nargs="+", metavar="NAME", help="just these, as a failure names them")
    add("--shard", nargs=2, type=int, default=(0, 1), metavar=("I", "N"), help="I counts from 0")
    add("--small", action="store_true", help="one small call a cubin, for compute-sanitizer")
    add("--list", action="store_true", help="print the cases and run nothing")
    add("--verbose", action="store_true", help="name the cases as they start")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    shard, shards = arguments.shard
    if not 0 <= shard < shards or arguments.calls < 1:
        parser.error("--shard I N needs 0 <= I < N, and --calls must be positive")
    try:
        if arguments.case:
            groups = [list(map(named, arguments.case))]
        elif arguments.small:
            groups = small_run(arguments.only)
        else:
            groups = long_run(arguments.calls, arguments.seed, arguments.only)
    except KeyError as unknown:
        parser.error(f"no case is called {unknown}; --list names them")
    except re.error as failure:
        parser.error(f"--only is no regular expression: {failure}")
    if not groups:
        parser.error(f"no case matches --only {arguments.only}; --list names them")
    bursts = 0 if arguments.small else bursts_for(arguments.calls, sum(map(len, groups)))
    groups = groups[shard::shards]
    if arguments.list:
        print("\n".join(f"{case.name}  {case.spec}" for group in groups for case in group))
        return 0
    if not torch.cuda.is_available():
        sys.exit("The soak needs a Hopper GPU.")

    soak, start = Soak(home="cpu" if arguments.small else "cuda"), time.monotonic()
    try:
        for group in groups:
            if arguments.verbose or arguments.small:
                names = " ".join(case.name for case in group)
                print(f"{time.monotonic() - start:6.1f} s  {names}", flush=True)
            soak.run(group, bursts)
    except GpuLostError:
        print("The GPU has faulted, so the remaining cases cannot run in this process.")
    print(
        f"{soak.calls} calls of {sum(map(len, groups))} cases in {time.monotonic() - start:.0f} s: "
        f"{len(soak.failures)} failures" + f", {soak.refused} cases refused" * bool(soak.refused)
    )
    return 1 if soak.failures else 0


if __name__ == "__main__":
    sys.exit(main())
