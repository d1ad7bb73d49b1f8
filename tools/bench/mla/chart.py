"""A chart of the MLA workloads: how near each comes to its floor, beside FlashMLA."""

from matplotlib.figure import Figure

from tools.bench.chart import MUTED, annotate
from tools.bench.mla import tables
from tools.bench.results import OURS, Results

BAR_HEIGHT = 0.36
_SERIES = ((OURS, "cubin_dispatch", "#0b5cad"), (tables.FLASH_MLA, "FlashMLA, recorded", "#a8adb3"))


def figure_of(measured: Results) -> Figure:
    results, workloads = tables.with_flash_mla(measured), tables.timed(measured)
    figure = Figure(figsize=(8, 1.4 + 0.4 * len(workloads)), layout="constrained")
    axes = figure.add_subplot()
    for index, (name, label, color) in enumerate(_SERIES):
        shares = {}
        for slot, workload in enumerate(workloads):
            if time := tables.time_of(results, workload.name, name):
                shift = (index - 0.5) * BAR_HEIGHT if workload.recorded_flash_mla else 0
                shares[slot + shift] = 100 * tables.floor_of(results, workload) / time
        axes.barh(list(shares), list(shares.values()), BAR_HEIGHT, color=color, label=label)
    axes.axvline(100, color=MUTED, ls="--", lw=1, label="floor")
    names, peers = [workload.name for workload in workloads], {tables.FLASH_MLA: "FlashMLA"}
    annotate(figure, results, names, peers, "MLA decode", "Speed, % of the floor's")
    return figure
