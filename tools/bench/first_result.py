"""Time from `import cubin_dispatch` to a finished result, with torch and CUDA already up.

Only a fresh interpreter can measure this. It prints the microseconds and the result's error.
"""

import compileall
import subprocess
import sys
import time
from pathlib import Path

import torch

from tools.bench import ours
from tools.bench.inputs import Inputs
from tools.bench.shapes import FIRST_RESULT

REPOSITORY = Path(__file__).parents[2]


def measure_in_subprocess() -> tuple[float, float]:
    compileall.compile_dir(REPOSITORY / "cubin_dispatch", quiet=1)  # as pip does
    command = [sys.executable, "-m", __name__]
    output = subprocess.check_output(command, cwd=REPOSITORY, text=True, timeout=120)
    microseconds, error = output.split()[-2:]
    return float(microseconds), float(error)


def main() -> None:
    inputs = Inputs(FIRST_RESULT, num_caches=1)
    inputs.workspace.zero_()
    inputs.poison_output()
    torch.cuda.synchronize()
    if "cubin_dispatch" in sys.modules:
        raise RuntimeError("cubin_dispatch was imported before the clock started")

    start = time.perf_counter()
    ours.trtllm_decode(inputs)(inputs.query, inputs.caches[0])
    torch.cuda.synchronize()
    microseconds = (time.perf_counter() - start) * 1e6

    from tools.bench.checking import Checker  # imports cubin_dispatch

    print(microseconds, Checker(inputs).error())


if __name__ == "__main__":
    main()
