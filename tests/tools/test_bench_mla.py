"""The MLA benchmark's arithmetic, its check, and its part of the performance page."""

import pytest
import torch

from cubin_dispatch._reference import attend
from tools.bench.mla import report, tables
from tools.bench.mla.inputs import SOFTMAX_SCALE, MlaChecker, MlaInputs
from tools.bench.mla.workloads import MATMULS, WORKLOADS, MlaWorkload
from tools.bench.results import OURS, Measurement, Results

PAGE = "before\n<!-- mla:table -->\nstale\n<!-- /mla:table -->\nafter\n"


def results_of(workloads):
    rows = [Measurement(each.name, tables.CUBLAS, 0, each.flops / 796e6) for each in MATMULS]
    rows += [
        Measurement(each.name, OURS, each.kv_bytes, (each.recorded_flash_mla or 300) / 2, 2e-3)
        for each in workloads
    ]
    return Results("GPU", {}, 3120, rows)


def test_the_floor_is_the_slower_of_reading_and_multiplying():
    floors = [tables.floor_of(results_of(WORKLOADS), workload) for workload in WORKLOADS[:3]]
    assert floors == pytest.approx([193.6, 96.8, 183.4], abs=0.1)


def test_the_page_gives_a_mean_only_over_all_of_flash_mlas_workloads():
    page = report.fill_page(PAGE, results_of(WORKLOADS))
    assert page.startswith("before\n") and page.endswith("\nafter\n") and "stale" not in page
    assert "**2.000x**" in page
    assert "mean" not in report.fill_page(PAGE, results_of(WORKLOADS[1:]))


def test_the_chart_names_every_workload(tmp_path):
    report.draw(results_of(WORKLOADS), tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    assert all(workload.name.removeprefix("mla-") in text for workload in WORKLOADS)


@pytest.mark.parametrize("top_k", [0, 40])
def test_the_check_passes_attention_over_the_table_and_nothing_else(top_k):
    inputs = MlaInputs(MlaWorkload("small", (128, 128), 2, top_k=top_k), 1, device="cpu")
    cache = inputs.caches[0]
    for request, entries in enumerate(inputs.table.long()):
        keys = (cache.flatten(0, 1) if top_k else cache)[entries].flatten(0, 1)[:, None]
        out, _ = attend(inputs.query[request], keys, keys[..., :512], scale=SOFTMAX_SCALE)
        inputs.out[request] = out
    assert MlaChecker(inputs).error() < 3e-3
    inputs.out.copy_(torch.flip(inputs.out, [0]))
    assert MlaChecker(inputs).error() > 1
