"""Measure every kernel's error against float64, on generated data and on a real model's.

Exits with 1 if an error is over its limit. `python -m tools.accuracy.report FILE` publishes a run.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path

import torch

from tools import check_real_model
from tools.accuracy import synthetic
from tools.accuracy.rows import sections


def main(argv: Sequence[str] | None = None, device: str = "cuda") -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.accuracy", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to save the results")
    parser.add_argument(
        "--real-model",
        type=Path,
        metavar="FILE",
        help="from `python -m tools.check_real_model capture`; without it, that table stays",
    )
    arguments = parser.parse_args(argv)
    if arguments.real_model and not arguments.real_model.is_file():
        parser.error(f"{arguments.real_model} is no file")
    if not torch.cuda.is_available():
        sys.exit("Measuring accuracy needs a Hopper GPU, and torch finds none.")

    rows = []
    for call, data in product(synthetic.CALLS.values(), synthetic.KINDS):
        rows += synthetic.rows(call, data, device)
    if arguments.real_model:
        rows += check_real_model.rows(check_real_model.Capture.load(arguments.real_model), device)
    if arguments.json:
        run = {"device": torch.cuda.get_device_name(), "rows": list(map(asdict, rows))}
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(run, indent=1) + "\n")
    print("\n\n".join(sections(rows).values()))
    failures = [row for row in rows if row.failed]
    for row in failures:
        print(f"FAILED {row}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
