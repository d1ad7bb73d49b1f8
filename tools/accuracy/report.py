"""Write a saved run between the markers of docs/accuracy.md. Needs no GPU."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.accuracy.rows import Row, sections
from tools.bench.report import ReportError, fill_page

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"
_MODEL = "accuracy-model"


def publish(results: Path, page: Path, *, with_failures: bool = False) -> None:
    run = json.loads(results.read_text())
    rows = [Row(**row) for row in run["rows"]]
    if not with_failures and (failures := [row for row in rows if row.failed]):
        raise ReportError(f"{failures[0]} is over its limit. Pass --with-failures to publish it.")
    text, tables = page.read_text("utf-8"), sections(rows)
    tables["accuracy-setup"] = f"Generated data was measured on one {run['device']}."
    if real := [row for row in rows if row.layer is not None]:
        tables[_MODEL] = (
            f"This is `{real[0].data}`, with {len({row.layer for row in real})} layers, on "
            f"{real[0].keys} tokens, measured on one {run['device']}.\n\n{tables[_MODEL]}"
        )
    else:  # that section names its own card, so it can stay
        tables[_MODEL] = text.partition(f"<!-- bench:{_MODEL} -->")[2].partition("<!--")[0].strip()
    page.write_text(fill_page(text, tables), encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.accuracy.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a file from `python -m tools.accuracy --json`")
    parser.add_argument("--page", type=Path, default=PAGE)
    parser.add_argument("--with-failures", action="store_true", help="even if over a limit")
    arguments = parser.parse_args(argv)
    try:
        publish(arguments.results, arguments.page, with_failures=arguments.with_failures)
    except (OSError, ReportError) as failure:
        sys.exit(f"Nothing was written: {failure}")


if __name__ == "__main__":
    main()
