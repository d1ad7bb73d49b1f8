"""The Markdown table of one MLA run, and the arithmetic behind it."""

from dataclasses import replace

from tools.bench.mla.workloads import HOST_OVERHEAD, MATMULS, WORKLOADS, MlaWorkload
from tools.bench.results import OURS, OURS_NO_PDL, Measurement, Results
from tools.bench.tables import _markdown, _number, _time

CUBLAS, FLASH_MLA = "cublas", "flash-mla-recorded"
HEADER = (
    "Workload", "Ours (µs)", "No PDL (µs)", "GB/s", "TFLOP/s", "Floor (µs)", "Of the floor",
    "FlashMLA, recorded (µs)", "Over FlashMLA",
)  # fmt: skip


def time_of(results: Results, workload: str, implementation: str = OURS) -> float | None:
    row = results.find(workload, implementation)
    return row.microseconds if row else None


def timed(results: Results) -> list[MlaWorkload]:
    return [workload for workload in WORKLOADS if time_of(results, workload.name)]


def with_flash_mla(results: Results) -> Results:
    recorded = [
        Measurement(workload.name, FLASH_MLA, workload.kv_bytes, workload.recorded_flash_mla)
        for workload in timed(results)
        if workload.recorded_flash_mla
    ]
    return replace(results, measurements=results.measurements + recorded)


def matmul_tflops(results: Results) -> dict[str, float]:
    """By the name of the dtype."""
    times = {matmul: time_of(results, matmul.name, CUBLAS) for matmul in MATMULS}
    return {str(each.dtype): each.flops / time / 1e6 for each, time in times.items() if time}


def floor_of(results: Results, workload: MlaWorkload) -> float:
    """Microseconds to read the keys or to multiply them, whichever takes longer."""
    multiplying = workload.flops / matmul_tflops(results)[str(workload.dtype)] / 1e6
    return max(results.floor_microseconds(workload.name) or 0, multiplying)


def geomean_over_flash_mla(results: Results) -> float | None:
    names = [workload.name for workload in WORKLOADS if workload.recorded_flash_mla]
    return with_flash_mla(results).geomean_speedup(names)


def _row(results: Results, workload: MlaWorkload) -> list[str]:
    ours, floor = time_of(results, workload.name) or float("nan"), floor_of(results, workload)
    return [
        f"`{workload.name}`",
        *(_time(results, workload.name, name) for name in (OURS, OURS_NO_PDL)),
        f"{workload.kv_bytes / ours / 1e3:,.0f}",
        f"{workload.flops / ours / 1e6:.0f}",
        f"{floor:.1f}",
        f"{floor / ours:.0%}",
        _number(workload.recorded_flash_mla, "{:.1f}"),
        _number(with_flash_mla(results).speedup(workload.name), "{:.3f}x"),
    ]


def sections(results: Results) -> dict[str, str]:
    """The text that this run has figures for, by the name of its marker in the docs."""
    parts = {}
    if rows := [_row(results, workload) for workload in timed(results)]:
        if geomean := geomean_over_flash_mla(results):
            rows.append(["**Geometric mean**", *[""] * (len(HEADER) - 2), f"**{geomean:.3f}x**"])
        rates = (
            f"{rate:,.0f} TFLOP/s in `{name}`" for name, rate in matmul_tflops(results).items()
        )
        parts["table"] = f"{_markdown(HEADER, rows)}\n\ncuBLAS reached {' and '.join(rates)}."
    if host := time_of(results, HOST_OVERHEAD.name):
        parts["host"] = f"An eager call with `out=` takes {host:.1f} µs of host time."
    return parts
