"""Write a saved run into the docs, and draw its charts. Needs no GPU.

The text between <!-- bench:NAME --> and <!-- /bench:NAME --> is replaced. `tables.sections` has
the names. Those that begin with second- come from a run on another card, and stay as they are if
none is given.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.bench import tables
from tools.bench.results import Results

PAGES = ("docs/performance.md", "README.md")


def _marked_section(tool: str) -> re.Pattern[str]:
    return re.compile(rf"<!-- {tool}:([\w-]+) -->.*?<!-- /{tool}:\1 -->", re.DOTALL)


MARKED_SECTION = _marked_section("bench")


class ReportError(Exception):
    """The results and the page do not fit together."""


def fill_page(page: str, sections: dict[str, str]) -> str:
    """A run fills all of its sections, so that no table stands under another run's setup."""
    names = MARKED_SECTION.findall(page)
    if len(names) != page.count("<!-- bench:"):
        raise ReportError("a page needs pairs of <!-- bench:NAME --> and <!-- /bench:NAME -->")
    if not any(name.startswith(tables.SECOND) for name in sections):
        names = [name for name in names if not name.startswith(tables.SECOND)]
    if missing := [name for name in names if name not in sections]:
        raise ReportError(
            f"the run has no figures for {', '.join(missing)}; it fills {', '.join(sections)}. "
            "A whole run is `python -m tools.bench --json FILE`."
        )
    return replace_sections(page, {name: sections[name] for name in names}, "bench")


def replace_sections(page: str, sections: dict[str, str], tool: str) -> str:
    def filled(match: re.Match[str]) -> str:
        if (name := match[1]) not in sections:
            return match[0]
        return f"<!-- {tool}:{name} -->\n\n{sections[name]}\n\n<!-- /{tool}:{name} -->"

    return _marked_section(tool).sub(filled, page)


def with_repeat(results: Results, repeat: Results) -> Results:
    if (repeat.device, repeat.versions) != (results.device, results.versions):
        raise ReportError(
            f"--repeat ran on the {repeat.device} with {repeat.versions}, and the first run on the "
            f"{results.device} with {results.versions}. Repeat it in the same setup."
        )
    return results.updated_by(repeat)


def publish(
    results: Results, root: Path, second: Results | None = None, *, with_failures: bool = False
) -> None:
    for run in filter(None, (results, second)):
        if run.our_failures and not with_failures:
            row = run.our_failures[0]
            raise ReportError(
                f"{row.implementation} failed on {row.workload} on the {run.device}: "
                f"{row.failure}. Pass --with-failures to publish it as failed."
            )
    sections = tables.sections(results) | (tables.second_sections(second) if second else {})
    pages = {name: fill_page((root / name).read_text("utf-8"), sections) for name in PAGES}

    from tools.bench import charts  # only the charts need matplotlib

    charts.draw_all(results, root / "docs")
    for name, text in pages.items():
        (root / name).write_text(text, encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a file from `python -m tools.bench --json`")
    parser.add_argument(
        "--second",
        type=Path,
        metavar="FILE",
        help="a run on another card, of at least the serving, shared and decode workloads",
    )
    parser.add_argument(
        "--repeat",
        type=Path,
        metavar="FILE",
        help="a later run, with the same model of card and versions, whose workloads count instead",
    )
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="the checkout")
    parser.add_argument(
        "--with-failures", action="store_true", help="even if a call of ours failed"
    )
    arguments = parser.parse_args(argv)
    try:
        results = Results.load(arguments.results)
        if arguments.repeat:
            results = with_repeat(results, Results.load(arguments.repeat))
        second = arguments.second and Results.load(arguments.second)
        publish(results, arguments.root, second, with_failures=arguments.with_failures)
    except (OSError, ReportError) as failure:
        sys.exit(f"Nothing was written: {failure}")


if __name__ == "__main__":
    main()
