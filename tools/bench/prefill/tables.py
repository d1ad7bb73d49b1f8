"""Markdown tables of one prefill run."""

from tools.bench.prefill.recorded import SUFFIX, calibration, recorded_times, with_recorded_peers
from tools.bench.prefill.workloads import EXTRA, HOST_OVERHEAD, PREFILL
from tools.bench.results import OURS, Results
from tools.bench.tables import _markdown, _number

PEER_LABELS = {
    "flash-attention-3": "FA3",
    "flashinfer-fa3": "FlashInfer fa3",
    "flashinfer-fa2": "FlashInfer fa2",
    "cudnn": "cuDNN",
}
HOST_LABELS = {
    OURS: "`trtllm_ragged_attention_deepseek`",
    "ours-paged": "`trtllm_batch_context_with_kv_cache`",
    "ours-fmha-v2": "`trtllm_fmha_v2_prefill`",
    "ours-native": "`cubin_dispatch.prefill_ragged`",
    "ours-single": "`single_prefill_with_kv_cache`, which also allocates its output",
}
_WORKLOADS = {workload.name: workload for workload in (*PREFILL, *EXTRA)}


def sections(results: Results) -> dict[str, str]:
    """The text that this run has figures for, by the name of its marker in the docs."""
    parts = {
        "table": main_table(results),
        "extra": extra_table(results),
        "host": host_table(results),
    }
    return {name: text for name, text in parts.items() if text}


def tflops(results: Results, workload: str, implementation: str) -> float | None:
    row = results.find(workload, implementation)
    return row.microseconds and _WORKLOADS[workload].flops / row.microseconds / 1e6 if row else None


def _our_cells(results: Results, workload: str) -> list[str]:
    row = results.find(workload, OURS)
    if row is None or row.failure:
        return ["failed" if row else "", "", ""]
    speed = _number(tflops(results, workload, OURS), "{:.0f}")
    return [f"{row.microseconds:.1f}", speed, f"{row.error:.1e}"]


def _peer_cell(results: Results, workload: str, peer: str) -> str:
    times = results.peer_times(workload)
    if peer + SUFFIX in times:
        text = f"{recorded_times(workload)[peer]:.1f}†"
    else:
        text = _number(times.get(peer), "{:.1f}")
    return f"**{text}**" if results.best_peer(workload) in (peer, peer + SUFFIX) else text


def main_table(measured: Results) -> str:
    results, workloads = with_recorded_peers(measured), measured.workloads("prefill-")
    header = ["Workload", "Ours (µs)", "TFLOP/s", "Error"]
    header += [*(f"{label} (µs)" for label in PEER_LABELS.values()), "Over best peer"]
    rows = [
        [
            f"`{workload}`",
            *_our_cells(results, workload),
            *(_peer_cell(results, workload, peer) for peer in PEER_LABELS),
            _number(results.speedup(workload), "{:.3f}x"),
        ]
        for workload in workloads
    ]
    if geomean := results.geomean_speedup(workloads):
        rows.append(["**Geometric mean**", *[""] * (len(header) - 2), f"**{geomean:.3f}x**"])
    text = _markdown(header, rows)
    if "†" in text:
        text += (
            "\n\n† Recorded earlier on another H100, and not run here. cuDNN took "
            f"{calibration(measured):.3f} times its recorded time in this run, so the last column "
            "multiplies recorded times by that."
        )
    return text


def extra_table(results: Results) -> str:
    rows = [
        [f"`{name}`", *_our_cells(results, name), _number(tflops(results, name, "cudnn"), "{:.0f}")]
        for name in results.workloads("extra-")
    ]
    return _markdown(["Workload", "Ours (µs)", "TFLOP/s", "Error", "cuDNN's TFLOP/s"], rows)


def host_table(results: Results) -> str:
    rows = [
        [label, _number(row.microseconds, "{:.1f} µs") or "failed"]
        for name, label in HOST_LABELS.items()
        if (row := results.find(HOST_OVERHEAD.name, name))
    ]
    return _markdown(["Eager call, with Q, K and V at new addresses", "Host time"], rows)
