"""A chart of the decode workloads: our bandwidth beside the best peer's."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tools.bench.results import OURS, OURS_NO_PDL, Results
from tools.bench.tables import PEER_LABELS

BAR_HEIGHT = 0.26
MUTED = "#57606a"
# A fixed salt keeps the SVG's ids, and so its bytes, the same for the same results.
STYLE = {"font.size": 9, "svg.hashsalt": "cubin_dispatch", "svg.fonttype": "none"}


def _figure(results: Results) -> Figure:
    workloads = results.workloads("decode-")
    best_peers = [results.best_peer(workload) or "" for workload in workloads]
    figure = Figure(figsize=(8, 1.4 + 0.48 * len(workloads)), layout="constrained")
    axes = figure.add_subplot()

    series = (
        ("cubin_dispatch", "#0b5cad", [OURS] * len(workloads)),
        ("without PDL", "#8dbbe8", [OURS_NO_PDL] * len(workloads)),
        ("best peer", "#a8adb3", best_peers),
    )
    for index, (label, color, names) in enumerate(series):
        rows = map(results.find, workloads, names)
        widths = [(row and row.gb_per_s) or 0 for row in rows]
        positions = [slot + (index - 1) * BAR_HEIGHT for slot in range(len(workloads))]
        axes.barh(positions, widths, BAR_HEIGHT, color=color, label=label)
    if results.read_gb_per_s is not None:
        axes.axvline(results.read_gb_per_s, color=MUTED, ls="--", lw=1, label="read-only kernel")

    annotate(figure, results, workloads, PEER_LABELS, "Paged decode", "K and V read, GB/s")
    return figure


def annotate(
    figure: Figure,
    results: Results,
    workloads: list[str],
    peer_labels: dict[str, str],
    subject: str,
    unit: str,
) -> None:
    """Everything but the bars, of which each workload has a group."""
    (axes,) = figure.axes
    # x in axes fractions and y in bar slots, for a column of text right of the plot.
    margin = {"transform": axes.get_yaxis_transform(), "va": "center"}
    for slot, workload in enumerate(workloads):
        if (speedup := results.speedup(workload)) and (peer := results.best_peer(workload)):
            axes.text(1.02, slot, f"{speedup:.2f}x", margin, weight="bold")
            axes.text(1.13, slot, f"over {peer_labels[peer]}", margin, color=MUTED)

    title = f"{subject} on one {results.device}"
    if (geomean := results.geomean_speedup(workloads)) is not None:
        title += f": {geomean:.2f}x the best peer (geometric mean)"
    figure.suptitle(title, weight="bold")
    axes.set_yticks(range(len(workloads)), [name.partition("-")[2] for name in workloads])
    axes.set_ylim(len(workloads) - 0.4, -0.6)
    axes.set_xlabel(f"{unit} (higher is faster)")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="#e6e8eb")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)


def draw(results: Results, path: Path, figure_of: Callable[[Results], Figure] = _figure) -> None:
    """Write an SVG or a PNG, as the suffix of `path` says."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure_of(results).savefig(path, dpi=150, metadata={"Date": None, "Creator": None})
