"""The prefill benchmark's arithmetic and checks, on the CPU."""

from dataclasses import replace

import pytest
import torch

from tools.bench.prefill import report, tables
from tools.bench.prefill.inputs import PrefillChecker, PrefillInputs
from tools.bench.prefill.recorded import with_recorded_peers
from tools.bench.prefill.workloads import PrefillWorkload
from tools.bench.results import Measurement, Results

SMALL = PrefillWorkload("small", (40, 3, 90), 0, 4, 2, head_dim=32, head_dim_v=32)
VARIANTS = [{}, {"causal": False}, {"cached": 30, "page_size": 16}, {"window_left": 20}]


def visible(workload, q_len):
    mask = torch.ones(q_len, workload.cached + q_len, dtype=torch.bool)
    if workload.causal:
        mask = mask.tril(workload.cached)
    return mask if workload.window_left is None else mask.triu(-workload.window_left)


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_flops_count_the_visible_pairs(changes):
    workload = replace(SMALL, **changes)
    pairs = sum(int(visible(workload, q_len).sum()) for q_len in workload.q_lens)
    assert workload.flops == pairs * 4 * 2 * (32 + 32)


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_the_checker_passes_torchs_attention_and_notices_a_wrong_row(changes):
    workload = replace(SMALL, **changes)
    inputs = PrefillInputs(workload, num_caches=2, device="cpu")
    outs, queries = inputs.out.split(workload.q_lens), inputs.query.split(workload.q_lens)
    for request, kv_len in enumerate(workload.kv_lens):
        keys, values = (
            pool[inputs.page_table[request]].flatten(0, 1)[:kv_len]
            if workload.page_size
            else pool.split(workload.kv_lens)[request]
            for pool in inputs.caches[-1]
        )
        qkv = (x.float().transpose(0, 1) for x in (queries[request], keys, values))
        outs[request][:] = torch.nn.functional.scaled_dot_product_attention(
            *qkv, visible(workload, workload.q_lens[request]), enable_gqa=True
        ).transpose(0, 1)
    checker = PrefillChecker(inputs)
    assert checker.error() < 3e-3
    inputs.out[-1] = 0
    assert checker.error() > 0.1


def results_of(*rows):
    return Results("Test GPU", {}, None, [Measurement(*row[:2], 0, row[2], 2e-3) for row in rows])


def test_an_absent_peer_counts_by_its_recorded_time_scaled_to_this_card():
    results = results_of(
        ("prefill-4x4k", "ours", 853.1),
        ("prefill-4x4k", "cudnn", 1002.5 * 1.1),
        ("prefill-4x4k", "flash-attention-3", 990.0),
    )
    assert with_recorded_peers(results).speedup("prefill-4x4k") == pytest.approx(1.1)
    page = report.fill_page("<!-- prefill:table --><!-- /prefill:table -->", results)
    assert "| 990.0 | **853.1†** | 1530.9† | 1102.8 | 1.100x |" in page
    assert "1.100 times its recorded time" in page


def test_recorded_times_are_not_used_on_a_card_that_cudnn_did_not_calibrate():
    table = tables.main_table(results_of(("prefill-4x4k", "ours", 853.1)))
    assert "†" not in table
    assert "Geometric mean" not in table
