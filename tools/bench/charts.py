"""Charts: one for each kind of reference workload, and a headline with a server's steps too."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tools.bench.results import (
    KINDS,
    OURS,
    OURS_NO_PDL,
    PEER_LABELS,
    STEP_KINDS,
    Measurement,
    Results,
)

BLUE, LIGHT_BLUE, GREY, MUTED, RED = "#0b5cad", "#8dbbe8", "#a8adb3", "#57606a", "#c2410c"
GROUP_HEIGHT = 0.78
# A fixed salt keeps the SVG's ids, and so its bytes, the same for the same results.
STYLE = {
    "font.size": 9,
    "svg.hashsalt": "cubin_dispatch",
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "ytick.major.size": 0,
}


def draw_all(results: Results, folder: Path) -> None:
    """Write KIND.svg for each kind that ran, and headline.svg."""
    with matplotlib.rc_context(STYLE):
        figures = {kind: kind_figure(results, kind) for kind in KINDS if results.workloads(kind)}
        figures["headline"] = headline_figure(results)
        for name, figure in figures.items():
            save(figure, folder / f"{name}.svg")


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_groups(axes: Axes, series: list[tuple[str, str, list[float]]]) -> None:
    """Each series has a label, a colour, and the width of its bar in each group."""
    height = GROUP_HEIGHT / max(len(series), 1)
    for index, (label, color, widths) in enumerate(series):
        shift = (index + 0.5) * height - GROUP_HEIGHT / 2
        slots = [slot + shift for slot in range(len(widths))]
        axes.barh(slots, widths, height, color=color, label=label)


def _measure(
    results: Results, kind: str
) -> tuple[str, Callable[[Measurement], float | None], float | None, str]:
    """The axis's unit, a measurement in that unit, and the card's limit with its label."""
    if kind == "decode":
        limit = results.read_gb_per_s
        return "K and V read, GB/s", lambda row: row.gb_per_s, limit, "read-only kernel"
    if kind == "prefill":
        return "TFLOP/s", lambda row: row.tflops, None, ""

    def percent(row: Measurement) -> float:
        return 100 * (results.share_of_floor(row.workload, row.implementation) or 0)

    return "% of roofline", percent, 100, "roofline"


def kind_figure(results: Results, kind: str) -> Figure:
    workloads = results.workloads(kind)
    unit, value_of, limit, limit_label = _measure(results, kind)
    figure = Figure(figsize=(8, 1.4 + 0.48 * len(workloads)), layout="constrained")
    axes = figure.add_subplot()
    candidates = (
        ("cubin_dispatch", BLUE, [results.find(name, OURS) for name in workloads]),
        ("without PDL", LIGHT_BLUE, [results.find(name, OURS_NO_PDL) for name in workloads]),
        ("best peer", GREY, [results.best_peer(name) for name in workloads]),
    )
    series = [
        (label, color, widths)
        for label, color, rows in candidates
        if any(widths := [(row and value_of(row)) or 0 for row in rows])
    ]
    draw_groups(axes, series)
    if limit:
        axes.axvline(limit, color=MUTED, ls="--", lw=1, label=limit_label)

    # x in axes fractions and y in bar slots, for a column of text right of the plot.
    margin = {"transform": axes.get_yaxis_transform(), "va": "center"}
    for slot, workload in enumerate(workloads):
        if speedup := results.speedup(workload):
            axes.text(1.02, slot, f"{speedup:.2f}x", margin, weight="bold")
            axes.text(1.13, slot, f"over {_peer_label(results, workload)}", margin, color=MUTED)

    title = f"{KINDS[kind]} on one {results.device}"
    if geomean := results.geomean_speedup(workloads):
        title += f": {geomean:.2f}x the best peer (geometric mean)"
    figure.suptitle(title, weight="bold")
    _label_rows(axes, workloads)
    axes.set_xlabel(f"{unit} (higher is faster)")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def headline_figure(results: Results) -> Figure:
    """A server's steps on the left, and the reference workloads on the right."""
    columns = [
        counts
        for kinds in (STEP_KINDS, KINDS)
        if (counts := {kind: n for kind in kinds if (n := len(results.workloads(kind)))})
    ]
    rows = max((sum(counts.values()) + 2 * len(counts) for counts in columns), default=0)
    figure = Figure(figsize=(10, 0.7 + 0.23 * rows), layout="constrained")
    halves = figure.subfigures(1, max(len(columns), 1), squeeze=False)[0]
    for half, counts in zip(halves, columns, strict=False):
        panels = half.subplots(len(counts), squeeze=False, height_ratios=list(counts.values()))
        for kind, axes in zip(counts, panels[:, 0], strict=True):
            _draw_speedups(axes, results, kind)
    title = f"Speedup over the fastest peer on each workload, on one {results.device}"
    figure.suptitle(title, weight="bold")
    return figure


def _draw_speedups(axes: Axes, results: Results, kind: str) -> None:
    """Scales start at zero. Shared prefixes have their own, or they would dwarf the other bars."""
    workloads = results.workloads(kind)
    on_this_scale = workloads if kind == "shared" else results.workloads("serving", *KINDS)
    longest = max([1, *(results.speedup(name) or 0 for name in on_this_scale)])
    gap = 0.015 * longest
    speedups = [results.speedup(workload) or 0 for workload in workloads]
    colors = [BLUE if round(speedup, 2) >= 1 else RED for speedup in speedups]
    axes.barh(range(len(workloads)), speedups, GROUP_HEIGHT, color=colors)
    for slot, (workload, speedup) in enumerate(zip(workloads, speedups, strict=True)):
        if not speedup:
            axes.text(gap, slot, "not compared", va="center", color=MUTED, size=8)
            continue
        peer = f"over {_peer_label(results, workload)}"
        axes.text(gap, slot, peer, va="center", color="white", size=8)
        axes.text(max(speedup, 1) + gap, slot, f"{speedup:.2f}x", va="center", weight="bold")
    axes.axvline(1, color=GREY, ls="--", lw=1, zorder=0.9)
    geomean = results.geomean_speedup(workloads)
    mean = f": {geomean:.2f}x (geometric mean)" if geomean else ""
    axes.set_title((STEP_KINDS | KINDS)[kind] + mean, loc="left", size=9, weight="bold")
    axes.set_xlim(0, longest * 1.2)
    axes.set_xticks([1], ["best peer"])
    _label_rows(axes, workloads)


def _label_rows(axes: Axes, workloads: list[str]) -> None:
    label_rows(axes, [name.partition("-")[2] for name in workloads])


def label_rows(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(axis="x")


def _peer_label(results: Results, workload: str) -> str:
    return PEER_LABELS[results.best_peer(workload).implementation]
