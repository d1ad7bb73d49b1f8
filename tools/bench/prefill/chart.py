"""A chart of the prefill workloads: our arithmetic rate beside the best peer's."""

from matplotlib.figure import Figure

from tools.bench.chart import annotate
from tools.bench.prefill.recorded import SUFFIX, with_recorded_peers
from tools.bench.prefill.tables import PEER_LABELS, tflops
from tools.bench.results import OURS, Results

BAR_HEIGHT = 0.36
_LABELS = PEER_LABELS | {peer + SUFFIX: f"{label}, recorded" for peer, label in PEER_LABELS.items()}


def figure_of(measured: Results) -> Figure:
    results, workloads = with_recorded_peers(measured), measured.workloads("prefill-")
    figure = Figure(figsize=(8, 1.4 + 0.48 * len(workloads)), layout="constrained")
    axes = figure.add_subplot()
    for shift, label, color, names in (
        (-0.5, "cubin_dispatch", "#0b5cad", [OURS] * len(workloads)),
        (0.5, "best peer", "#a8adb3", [results.best_peer(name) or "" for name in workloads]),
    ):
        widths = [tflops(results, *pair) or 0 for pair in zip(workloads, names, strict=True)]
        positions = [slot + shift * BAR_HEIGHT for slot in range(len(workloads))]
        axes.barh(positions, widths, BAR_HEIGHT, color=color, label=label)
    annotate(figure, results, workloads, _LABELS, "Prefill", "TFLOP/s")
    return figure
