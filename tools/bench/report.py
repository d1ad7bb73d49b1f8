"""Write a saved run into the performance page. Needs no GPU.

The text between <!-- bench:NAME --> and <!-- /bench:NAME --> is replaced, for each NAME of
setup, chart, decode, extra and host that the page has. The chart is written beside the page.
"""

import argparse
import re
import sys
from pathlib import Path

from tools.bench import tables
from tools.bench.results import Results

DEFAULT_PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
CHART_NAME = "decode.svg"
MARKED_SECTION = re.compile(r"<!-- bench:(\w+) -->.*?<!-- /bench:\1 -->", re.DOTALL)


class ReportError(Exception):
    """The results and the page do not fit together."""


def fill_page(page: str, results: Results) -> str:
    """Every marked section comes from the one run, so that the page never mixes cards."""
    if results.our_failures:
        row = results.our_failures[0]
        raise ReportError(f"{row.implementation} failed on {row.workload}: {row.failure}")
    sections = {"setup": tables.setup(results), **tables.sections(results)}
    if "decode" in sections:
        sections["chart"] = f"![Bandwidth of paged decode beside the best peer]({CHART_NAME})"

    names = MARKED_SECTION.findall(page)
    if not names or len(names) != page.count("<!-- bench:"):
        raise ReportError("the page needs pairs of <!-- bench:NAME --> and <!-- /bench:NAME -->")
    if missing := [name for name in names if name not in sections]:
        raise ReportError(
            f"the run has no figures for {', '.join(missing)}; it fills {', '.join(sections)}. "
            "A whole run is `python -m tools.bench --extra --json FILE`."
        )

    def filled(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- bench:{name} -->\n\n{sections[name]}\n\n<!-- /bench:{name} -->"

    return MARKED_SECTION.sub(filled, page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a file from `python -m tools.bench --json`")
    parser.add_argument("--page", type=Path, default=DEFAULT_PAGE)
    arguments = parser.parse_args()
    try:
        results = Results.load(arguments.results)
        page = fill_page(arguments.page.read_text(encoding="utf-8"), results)
    except (OSError, ReportError) as failure:
        sys.exit(f"Nothing was written: {failure}")
    if "chart" in MARKED_SECTION.findall(page):
        from tools.bench import chart  # only the chart needs matplotlib

        chart.draw(results, arguments.page.with_name(CHART_NAME))
    arguments.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
