"""Write a saved run into the performance page. Needs no GPU.

The text between <!-- bench:NAME --> and <!-- /bench:NAME --> is replaced, for each NAME of
setup, chart, decode, extra and host that the page has. The chart is written beside the page.
"""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

from tools.bench import tables
from tools.bench.results import Results

DEFAULT_PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
CHART_NAME = "decode.svg"


class ReportError(Exception):
    """The results and the page do not fit together."""


def fill_sections(
    page: str, results: Results, sections: dict[str, str], marker: str, module: str
) -> str:
    """All sections with one marker come from the one run, so that they never mix cards."""
    if results.our_failures:
        row = results.our_failures[0]
        raise ReportError(f"{row.implementation} failed on {row.workload}: {row.failure}")
    marked_section = re.compile(rf"<!-- {marker}:(\w+) -->.*?<!-- /{marker}:\1 -->", re.DOTALL)
    names = marked_section.findall(page)
    if not names or len(names) != page.count(f"<!-- {marker}:"):
        raise ReportError(
            f"the page needs pairs of <!-- {marker}:NAME --> and <!-- /{marker}:NAME -->"
        )
    if missing := [name for name in names if name not in sections]:
        raise ReportError(
            f"the run has no figures for {', '.join(missing)}; it fills {', '.join(sections)}. "
            f"A whole run is `python -m {module} --extra --json FILE`."
        )

    def filled(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- {marker}:{name} -->\n\n{sections[name]}\n\n<!-- /{marker}:{name} -->"

    return marked_section.sub(filled, page)


def fill_page(page: str, results: Results) -> str:
    sections = {"setup": tables.setup(results), **tables.sections(results)}
    if "decode" in sections:
        sections["chart"] = f"![Bandwidth of paged decode beside the best peer]({CHART_NAME})"
    return fill_sections(page, results, sections, "bench", "tools.bench")


def draw(results: Results, path: Path) -> None:
    from tools.bench import chart  # only the chart needs matplotlib

    chart.draw(results, path)


def publish(
    module: str,
    description: str,
    fill: Callable[[str, Results], str],
    chart_name: str,
    draw_chart: Callable[[Results, Path], None],
) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {module}.report", description=description)
    parser.add_argument("results", type=Path, help=f"a file from `python -m {module} --json`")
    parser.add_argument("--page", type=Path, default=DEFAULT_PAGE)
    arguments = parser.parse_args()
    try:
        results = Results.load(arguments.results)
        page = fill(arguments.page.read_text(encoding="utf-8"), results)
    except (OSError, ReportError) as failure:
        sys.exit(f"Nothing was written: {failure}")
    if f"]({chart_name})" in page:
        draw_chart(results, arguments.page.with_name(chart_name))
    arguments.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    publish("tools.bench", __doc__, fill_page, CHART_NAME, draw)
