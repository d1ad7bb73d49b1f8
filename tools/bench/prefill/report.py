"""Write a saved prefill run into the performance page. Needs no GPU.

The text between <!-- prefill:NAME --> and <!-- /prefill:NAME --> is replaced, for each NAME of
setup, chart, table, extra and host that the page has. The chart is written beside the page.
"""

from pathlib import Path

from tools.bench.prefill import tables
from tools.bench.report import fill_sections, publish
from tools.bench.results import Results
from tools.bench.tables import setup

CHART_NAME = "prefill.svg"


def fill_page(page: str, results: Results) -> str:
    sections = {"setup": setup(results), **tables.sections(results)}
    if "table" in sections:
        sections["chart"] = f"![Speed of prefill beside the best peer]({CHART_NAME})"
    return fill_sections(page, results, sections, "prefill", "tools.bench.prefill")


def draw(results: Results, path: Path) -> None:
    from tools.bench import chart  # only the chart needs matplotlib
    from tools.bench.prefill.chart import figure_of

    chart.draw(results, path, figure_of)


if __name__ == "__main__":
    publish("tools.bench.prefill", __doc__, fill_page, CHART_NAME, draw)
