"""Writes saved runs of `logprobs` and `speed` into the docs, and draws the chart. Needs no GPU.

The text between <!-- vllm:NAME --> and <!-- /vllm:NAME --> is replaced.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tools.bench.report import ReportError, replace_sections
from tools.bench.tables import markdown
from tools.vllm.loads import LOADS, Load

PAGES = {"speed": "docs/performance.md", "logprobs": "docs/vllm.md"}
_PEER_NAMES = {"FLASH_ATTN": "FlashAttention"}


def _setup(engine: dict[str, str]) -> str:
    return f"one {engine['device']}, with vLLM {engine['vllm']} and torch {engine['torch']}"


def _range(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def _describe(load: Load) -> list[str]:
    cached = f"{load.shared:,} shared, and " * bool(load.shared)
    cached += f"{load.history:,} cached, and " * bool(load.history)
    tokens_in = cached + _range(*load.tokens_in)
    return [f"{load.clients} x {load.requests}", tokens_in, _range(*load.tokens_out)]


def speed_section(run: dict[str, Any]) -> str:
    rates, waits = [], []
    for row in run["loads"]:
        name, ours, default = f"`{row['load']}`", row["ours"], row["default"]
        repeats = [b / a for a, b in zip(ours["seconds"], default["seconds"], strict=True)]
        rates.append(
            [
                name,
                *_describe(LOADS[row["load"]]),
                *(f"{x['tokens_per_second']:,.0f}" for x in (ours, default)),
                f"**{row['speedup']:.2f}x**",
                ", ".join(f"{x:.2f}" for x in repeats),
            ]
        )
        waits.append(
            [name]
            + [
                f"{ours[wait][cut]:,.1f} / {default[wait][cut]:,.1f}"
                for wait in ("ms_to_first_token", "ms_between_tokens")
                for cut in ("median", "p99")
            ]
        )
    default = run["engines"]["default"]
    load_header = ["Load", "Clients x requests", "Tokens in", "Tokens out"]
    wait_header = [
        f"{x}, {y}" for x in ("First token", "Between tokens") for y in ("median", "p99")
    ]
    return "\n\n".join(
        [
            f"These are output tokens a second, in one run on {_setup(default)}. vLLM's default "
            f"back end was `{default['backend']}`.",
            markdown([*load_header, "Ours", "Default", "Speedup", "In each repeat"], rates),
            "These are the waits in the same run, in ms. Ours comes first, and then the default's.",
            markdown(["Load", *wait_header], waits),
        ]
    )


def logprobs_section(rows: list[dict[str, Any]]) -> str:
    def error(figures: dict[str, Any] | None, name: str = "error") -> str:
        return "" if figures is None else f"{figures[name]:.4f}" if name in figures else "no result"

    cells = [
        [
            f"`{row['case']}`",
            *(error(row.get(backend)) for backend in ("ours", "default", "triton")),
            error(row["ours"], "wrong scale"),
            f"`{row['default']['engine']['backend']}`" if "engine" in row["default"] else "",
        ]
        for row in sorted(rows, key=lambda row: row["case"])
    ]
    engines = (row[x].get("engine") for row in rows for x in ("ours", "default"))
    engine = next(filter(None, engines))
    header = ["Case", "Ours", "Default", "Triton", "A wrong scale", "The default was"]
    return f"Every case passed on {_setup(engine)}.\n\n{markdown(header, cells)}"


def draw(run: dict[str, Any], path: Path) -> None:
    import matplotlib  # only the chart needs it
    from matplotlib.figure import Figure

    from tools.bench import charts

    rows, default = run["loads"], run["engines"]["default"]
    peer = _PEER_NAMES.get(default["backend"], default["backend"])
    with matplotlib.rc_context(charts.STYLE):
        figure = Figure(figsize=(8, 1.2 + 0.48 * len(rows)), layout="constrained")
        axes = figure.add_subplot()
        series = [
            (label, color, [row[backend]["tokens_per_second"] for row in rows])
            for backend, label, color in (
                ("ours", "cubin_dispatch", charts.BLUE),
                ("default", f"vLLM's default ({peer})", charts.GREY),
            )
        ]
        charts.draw_groups(axes, series)
        margin = {"transform": axes.get_yaxis_transform(), "va": "center"}
        for slot, row in enumerate(rows):
            axes.text(1.02, slot, f"{row['speedup']:.2f}x", margin, weight="bold")
        charts.label_rows(axes, [row["load"] for row in rows])
        axes.set_xlabel("Output tokens a second (higher is faster)")
        title = f"vLLM {default['vllm']} with a Llama-3-8B shape, on one {default['device']}"
        figure.suptitle(title, weight="bold")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        charts.save(figure, path)


def publish(root: Path, speed: dict[str, Any] | None, rows: list[dict[str, Any]] | None) -> None:
    sections = {}
    if speed is not None:
        if missing := LOADS.keys() - {row["load"] for row in speed["loads"]}:
            raise ReportError(f"the run has no figures for {', '.join(sorted(missing))}.")
        sections["speed"] = speed_section(speed)
    if rows is not None:
        if failed := [row["case"] for row in rows if not row["passes"]]:
            raise ReportError(f"{', '.join(failed)} did not pass.")
        sections["logprobs"] = logprobs_section(rows)
    pages = {name: (root / PAGES[name]).read_text("utf-8") for name in sections}
    for name, page in pages.items():
        if f"<!-- vllm:{name} -->" not in page or f"<!-- /vllm:{name} -->" not in page:
            raise ReportError(f"{PAGES[name]} needs <!-- vllm:{name} --> and its closing marker.")
    if speed is not None:
        draw(speed, root / "docs/vllm.svg")
    for name, page in pages.items():
        (root / PAGES[name]).write_text(replace_sections(page, sections, "vllm"), "utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.vllm.report", description=__doc__)
    for tool in PAGES:
        described = f"from `python -m tools.vllm.{tool} --json FILE`"
        parser.add_argument(f"--{tool}", type=Path, metavar="FILE", help=described)
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="the checkout")
    args = parser.parse_args(argv)
    if not (args.speed or args.logprobs):
        parser.error("give --speed, --logprobs or both")
    try:
        publish(args.root, *(x and json.loads(x.read_text()) for x in (args.speed, args.logprobs)))
    except (OSError, ReportError, json.JSONDecodeError) as failure:
        sys.exit(f"Nothing was written: {failure}")


if __name__ == "__main__":
    main()
