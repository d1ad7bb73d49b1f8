"""Markdown tables of one run's results."""

from collections.abc import Sequence

from tools.bench.results import OURS, OURS_NO_PDL, Results, is_ours

PEER_LABELS = {
    "flashinfer-fa2": "FlashInfer fa2",
    "flashinfer-xqa": "FlashInfer XQA",
    "flash-attention-3": "FA3",
    "flash-attention-3-planned": "FA3, planned",
}
HOST_LABELS = {
    OURS: "`trtllm_batch_decode_with_kv_cache`",
    "ours-growing": "The same, while `max_seq_len` grows and 80 layers' caches alternate",
    "ours-native": "`cubin_dispatch.decode`",
    "ours-plan": "`plan.run`, with a held plan",
    **PEER_LABELS,
}


def sections(results: Results) -> dict[str, str]:
    """The tables that this run has figures for, by the name of their marker in the docs."""
    tables = {"decode": decode_table, "extra": extra_table, "host": host_table}
    return {name: text for name, table in tables.items() if (text := table(results))}


def setup(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    text = f"Measured in a single run on one {results.device}, with {versions}."
    if results.read_gb_per_s is not None:
        text += f" A kernel that only reads reached {results.read_gb_per_s:,.0f} GB/s."
    return text


def decode_table(results: Results) -> str:
    workloads = results.workloads("decode-")
    if not workloads:
        return ""
    peers = [peer for peer in PEER_LABELS if any(peer in results.peer_times(w) for w in workloads)]
    ours = (OURS, OURS_NO_PDL)
    header = ["Workload", "Ours (µs)", "No PDL (µs)"]
    header += [f"{PEER_LABELS[peer]} (µs)" for peer in peers]
    header += ["Floor (µs)", "Our GB/s", "Over best peer", "The same, no PDL"]
    rows = [
        [
            f"`{workload}`",
            *(_time(results, workload, name) for name in (*ours, *peers)),
            _number(results.floor_microseconds(workload), "{:.1f}"),
            _bandwidth(results, workload),
            *(_number(results.speedup(workload, name), "{:.3f}x") for name in ours),
        ]
        for workload in workloads
    ]
    geomeans = [_number(results.geomean_speedup(workloads, name), "**{:.3f}x**") for name in ours]
    if any(geomeans):
        rows.append(["**Geometric mean**", *[""] * (len(header) - 3), *geomeans])
    return _markdown(header, rows)


def extra_table(results: Results) -> str:
    header = ["Workload", "Ours (µs)", "No PDL (µs)", "Floor (µs)", "Our GB/s", "Of the floor"]
    rows = [
        [
            f"`{workload}`",
            _time(results, workload, OURS),
            _time(results, workload, OURS_NO_PDL),
            _number(results.floor_microseconds(workload), "{:.1f}"),
            _bandwidth(results, workload),
            _number(results.share_of_floor(workload), "{:.0%}"),
        ]
        for workload in results.workloads("extra-")
    ]
    return _markdown(header, rows)


def host_table(results: Results) -> str:
    rows = []
    for name, label in HOST_LABELS.items():
        row = results.find("host-overhead", name)
        if row is not None and (is_ours(name) or not row.failure):
            rows.append([label, _number(row.microseconds, "{:.1f} µs") or "failed"])
    if first := results.find("first-result", OURS):
        time = "failed" if first.microseconds is None else f"{first.microseconds / 1e6:.3f} s"
        rows.append(["Import to first result, with torch and CUDA already up", time])
    return _markdown(["Eager call with `out=`", "Host time"], rows)


def _time(results: Results, workload: str, implementation: str) -> str:
    """The best peer's time is bold."""
    row = results.find(workload, implementation)
    if row is None:
        return ""
    style = "**{:.1f}**" if implementation == results.best_peer(workload) else "{:.1f}"
    return _number(row.microseconds, style) or "failed"


def _bandwidth(results: Results, workload: str) -> str:
    row = results.find(workload, OURS)
    return "" if row is None else _number(row.gb_per_s, "{:,.0f}")


def _number(value: float | None, style: str) -> str:
    return "" if value is None else style.format(value)


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    alignment = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))
