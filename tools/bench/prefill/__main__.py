"""Time prefill beside the installed peers on one GPU, checking every result against float64.

Exits with 1 if one of this project's calls fails or is wrong. A peer that does is left out.
"""

import argparse
import sys
from collections.abc import Iterator

from tools.bench.__main__ import parse_arguments, run
from tools.bench.prefill import measuring, tables
from tools.bench.prefill.workloads import EXTRA, HOST_OVERHEAD, PREFILL
from tools.bench.results import Measurement


def measurements(arguments: argparse.Namespace) -> Iterator[Measurement]:
    selected, wanted = arguments.only.search, arguments.impl.search
    for workload in PREFILL + EXTRA if arguments.extra else PREFILL:
        if selected(workload.name):
            yield from measuring.gpu_times(workload, wanted)
    if selected(HOST_OVERHEAD.name):
        yield from measuring.host_times(wanted)


if __name__ == "__main__":
    arguments = parse_arguments("python -m tools.bench.prefill", __doc__)
    sys.exit(run(arguments, measurements(arguments), tables.sections, floor_of=lambda: None))
