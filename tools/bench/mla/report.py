"""Write a saved MLA run into the performance page. Needs no GPU.

The text between <!-- mla:NAME --> and <!-- /mla:NAME --> is replaced, for each NAME of setup,
chart, table and host that the page has. The chart is written beside the page.
"""

from pathlib import Path

from tools.bench.mla import tables
from tools.bench.report import fill_sections, publish
from tools.bench.results import Results
from tools.bench.tables import setup

CHART_NAME = "mla.svg"


def fill_page(page: str, results: Results) -> str:
    chart = f"![MLA decode against its floor, beside FlashMLA]({CHART_NAME})"
    sections = {"setup": setup(results), "chart": chart, **tables.sections(results)}
    return fill_sections(page, results, sections, "mla", "tools.bench.mla")


def draw(results: Results, path: Path) -> None:
    from tools.bench import chart  # only the chart needs matplotlib
    from tools.bench.mla.chart import figure_of

    chart.draw(results, path, figure_of)


if __name__ == "__main__":
    publish("tools.bench.mla", __doc__, fill_page, CHART_NAME, draw)
