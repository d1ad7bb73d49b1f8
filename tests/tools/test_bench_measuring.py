"""The benchmark's inputs and checks, on the CPU, with torch's attention as the implementation."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tools.bench.checking import sampled_requests, tolerance
from tools.bench.first_result import REPOSITORY
from tools.bench.inputs import Call, Inputs
from tools.bench.measuring import Prepare, measure_each
from tools.bench.results import Measurement
from tools.bench.workloads import E4M3, Workload

SMALL = Workload("small", (40, 17, 90, 33, 5, 64), num_q_heads=4, num_kv_heads=2, head_dim=32)


def torch_attention(inputs: Inputs) -> Call:
    workload = inputs.workload

    def call(cache: torch.Tensor) -> None:
        pool = cache.float() if workload.kv_layout == "HND" else cache.float().transpose(2, 3)
        for request, kv_len in enumerate(workload.kv_lens):
            rows = slice(request * workload.q_len, (request + 1) * workload.q_len)
            keys, values = torch.cat(list(pool[inputs.page_table[request]]), dim=2)[:, :, :kv_len]
            mask = torch.ones(kv_len, kv_len, dtype=torch.bool).tril()
            if workload.window_left is not None:
                mask = mask.triu(-workload.window_left)
            query = inputs.query[rows].float().transpose(0, 1)
            inputs.out[rows] = torch.nn.functional.scaled_dot_product_attention(
                query, keys, values, mask[-workload.q_len :], enable_gqa=True
            ).transpose(0, 1)

    return call


def measure(workload: Workload, implementations: dict[str, Prepare]) -> list[Measurement]:
    inputs = Inputs(workload, num_caches=2, device="cpu")

    def clock(call: Call) -> float:
        for cache in inputs.caches:
            call(cache)
        return 7.0

    return list(measure_each(inputs, implementations, lambda name: True, clock))


@pytest.mark.parametrize(
    "changes",
    [{}, {"q_len": 4, "window_left": 20}, {"kv_layout": "HND", "kv_dtype": E4M3}, {"page_size": 1}],
    ids=str,
)
def test_a_right_result_is_timed(changes: dict) -> None:
    (row,) = measure(replace(SMALL, **changes), {"ours": torch_attention})
    assert (row.failure, row.microseconds) == (None, 7.0)
    assert 0 < row.error < 3e-3


def test_wrong_unwritten_and_missing_results_get_no_time() -> None:
    def reads_the_wrong_cache(inputs: Inputs) -> Call:
        return lambda cache: torch_attention(inputs)(inputs.caches[0])

    def skips_an_unsampled_request(inputs: Inputs) -> Call:
        def call(cache: torch.Tensor) -> None:
            before = inputs.out[1].clone()
            torch_attention(inputs)(cache)
            inputs.out[1] = before

        return call

    def is_not_installed(inputs: Inputs) -> Call:
        raise ImportError("no such peer")

    right, wrong, unwritten, missing = measure(
        SMALL,
        {
            "right": torch_attention,
            "wrong": reads_the_wrong_cache,
            "unwritten": skips_an_unsampled_request,
            "has no kernel": lambda inputs: None,
            "missing": is_not_installed,
        },
    )
    assert [row.microseconds for row in (right, wrong, unwritten, missing)] == [7.0, *[None] * 3]
    assert wrong.failure.startswith("wrong result")
    assert "relative error inf" in unwritten.failure
    assert missing.failure == "ImportError: no such peer"


def test_the_sample_has_both_ends_and_both_extremes() -> None:
    assert sampled_requests(SMALL.kv_lens) == [0, 2, 3, 4, 5]


def test_an_8_bit_cache_loosens_only_the_peers_tolerance() -> None:
    quantized = replace(SMALL, kv_dtype=E4M3)
    assert tolerance(quantized, "ours") == tolerance(SMALL, "ours")
    assert tolerance(quantized, "flashinfer-xqa") > tolerance(SMALL, "flashinfer-xqa")


def test_a_window_holds_and_counts_only_what_it_sees() -> None:
    workload = replace(SMALL, kv_lens=(1000, 10), window_left=31)
    assert workload.kv_bytes == (32 + 10) * 2 * 2 * 32 * 2
    inputs = Inputs(workload, num_caches=1, device="cpu")
    held = [*inputs.page_table[0, 60:].tolist(), int(inputs.page_table[1, 0])]
    assert sorted(held) == list(range(len(inputs.caches[0])))


def test_the_import_is_left_for_the_first_result_clock() -> None:
    probe = "import sys, tools.bench.first_result; print('cubin_dispatch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", probe], cwd=REPOSITORY, text=True)
    assert output.strip() == "False"
