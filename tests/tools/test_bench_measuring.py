"""The benchmark's inputs and checks, on the CPU, with torch's attention as the implementation."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tools.bench import shapes
from tools.bench.checking import sampled_requests, tolerance
from tools.bench.first_result import REPOSITORY
from tools.bench.inputs import Inputs
from tools.bench.measuring import trials_on
from tools.bench.workloads import E4M3
from tools.cases.realistic import with_sink

LAYER = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 32, "head_dim_v": 32}
SMALL = shapes.decode("decode", (40, 17, 90, 33, 5, 64), **LAYER)
VARIANTS = (
    SMALL,
    replace(SMALL, name="drafts in a window", q_lens=(4,) * 6, window_left=20),
    replace(SMALL, name="HND and e4m3", kv_layout="HND", kv_dtype=E4M3),
    replace(SMALL, name="pages of 1", page_size=1),
    replace(SMALL, name="pages of 7", page_size=7),
    shapes.prefill("ragged", (40, 3, 90), **LAYER),
    shapes.prefill("full", (40, 3, 90), causal=False, **LAYER),
    shapes.prefill("window", (40, 3, 90), window_left=20, **LAYER),
    shapes.prefill("paged", (40, 3, 90), 30, page_size=16, **LAYER),
    shapes.prefill("masked", (40, 3, 90), 30, page_size=16, causal=False, masked=True, **LAYER),
    shapes.prefill(
        "blocks", (40, 3), 1100, page_size=16, causal=False, masked=True, block_sparse=True, **LAYER
    ),
    shapes.mla("mla", (128, 70), 2, q_len=2),
    shapes.mla("top-k", (128, 70), 2, top_k=40),
)
each_variant = pytest.mark.parametrize("workload", VARIANTS, ids=lambda workload: workload.name)


def visible(workload, request):
    q_len, kv_len = workload.q_lens[request], workload.top_k or workload.kv_lens[request]
    mask = torch.ones(kv_len, kv_len, dtype=torch.bool)
    if workload.causal:
        mask = mask.tril()
    if workload.window_left is not None:
        mask = mask.triu(-workload.window_left)
    return mask[-q_len:]


def tokens_of(inputs, cache, request):
    """K and V, each [tokens, heads, width]."""
    workload = inputs.workload
    if not workload.page_size:
        return [tokens.split(workload.kv_lens)[request].float() for tokens in cache]
    pages, kv_len = cache.float()[inputs.page_table[request]], workload.kv_lens[request]
    if workload.kind == "mla":
        keys = pages.flatten(0, 1)[:kv_len]
        if workload.top_k:
            keys = cache.float().flatten(0, 1)[inputs.top_k_rows[request]]
        return keys[:, None], keys[:, None, :512]
    pages = pages.transpose(2, 3) if workload.kv_layout == "HND" else pages
    return torch.cat(list(pages), dim=1)[:, :kv_len]


def torch_attention(inputs):
    workload = inputs.workload

    def call(query, cache):
        first_pair = 0
        for request, out in enumerate(inputs.out.split(workload.q_lens)):
            mask = visible(workload, request)
            if workload.masked:
                mask = inputs.mask[first_pair:][: mask.numel()].view_as(mask)
                first_pair += mask.numel()
            qkv = (
                query.split(workload.q_lens)[request].float(),
                *tokens_of(inputs, cache, request),
            )
            out[:] = torch.nn.functional.scaled_dot_product_attention(
                *(tokens.transpose(0, 1) for tokens in qkv), mask, enable_gqa=True
            ).transpose(0, 1)

    return call


def measure(workload, implementations):
    def clock(inputs, call):
        for cache in inputs.caches:
            call(inputs.query, cache)
        return 7.0

    trials = trials_on(
        workload, implementations, clock, also_realistic=True, num_caches=2, device="cpu"
    )
    return [trial.run() for trial in trials]


@pytest.mark.slow
@each_variant
def test_a_right_result_is_timed_and_one_over_another_cache_is_not(workload):
    def reads_the_wrong_cache(inputs):
        return lambda query, cache: torch_attention(inputs)(query, inputs.caches[0])

    right, wrong = measure(workload, {"ours": torch_attention, "wrong": reads_the_wrong_cache})
    assert (right.failure, right.microseconds) == (None, 7.0)
    assert 0 < right.error < 3e-3
    assert wrong.microseconds is None and wrong.failure.startswith("wrong result")


@each_variant
def test_flops_count_the_visible_pairs(workload):
    pairs = sum(int(visible(workload, request).sum()) for request in range(len(workload.q_lens)))
    widths = workload.head_dim + workload.head_dim_v
    pairs //= 4 if workload.block_sparse else 1
    assert workload.flops == pairs * workload.num_q_heads * 2 * widths


def test_mla_reads_each_visible_key_once():
    assert [workload.kv_bytes for workload in VARIANTS[-2:]] == [198 * 576 * 2, 80 * 576 * 2]


def test_drawn_rows_are_distinct_and_the_requests_own():
    inputs = Inputs(VARIANTS[-1], num_caches=1, device="cpu")
    for pages, length, drawn in zip(inputs.page_table, (128, 70), inputs.top_k_rows, strict=True):
        own = (pages[:, None] * 64 + torch.arange(64)).flatten()[:length]
        assert len(set(drawn.tolist()) & set(own.tolist())) == 40


def test_unwritten_and_missing_results_get_no_time():
    def skips_an_unsampled_request(inputs):
        def call(query, cache):
            before = inputs.out[1].clone()
            torch_attention(inputs)(query, cache)
            inputs.out[1] = before

        return call

    def is_not_installed(inputs):
        raise ImportError("no such peer")

    unwritten, passed, missing = measure(
        SMALL,
        {
            "unwritten": skips_an_unsampled_request,
            "has no kernel": lambda inputs: None,
            "missing": is_not_installed,
        },
    )
    assert [unwritten.microseconds, passed, missing.microseconds] == [None] * 3
    assert "relative error inf" in unwritten.failure
    assert missing.failure == "ImportError: no such peer"


def test_a_fault_that_only_realistic_data_shows_fails_us_and_is_reported_for_a_peer():
    def saturates(inputs):
        return lambda query, cache: torch_attention(inputs)(query, cache.clamp(-8, 8))

    ours, peer = measure(SMALL, {"ours": saturates, "peer": saturates})
    assert ours.microseconds is None and "on realistic data" in ours.failure
    assert (peer.microseconds, peer.failure) == (7.0, None) and peer.error > 0.1


@each_variant
def test_realistic_inputs_have_the_timed_layout_and_a_sink_in_each_request(workload):
    timed, real = (Inputs(workload, 1, "cpu", data=data) for data in (None, with_sink(8)))

    def layout(inputs):
        parts = inputs.caches if workload.page_size else inputs.caches[0]
        return [(part.shape, part.stride(), part.dtype) for part in (inputs.query, *parts)]

    assert layout(real) == layout(timed)
    if not (workload.top_k or workload.window_left):
        for request in range(len(workload.kv_lens)):
            norms = tokens_of(real, real.caches[0], request)[1].flatten(1).norm(dim=1)
            assert (norms[0] < 0.1 * norms[1:]).all()


def test_the_sample_has_both_ends_and_both_extremes():
    assert sampled_requests(SMALL.kv_lens) == [0, 2, 3, 4, 5]


def test_an_8_bit_cache_loosens_only_the_peers_tolerance():
    quantized = replace(SMALL, kv_dtype=E4M3)
    assert tolerance(quantized, "ours") == tolerance(SMALL, "ours")
    assert tolerance(quantized, "flashinfer-xqa") > tolerance(SMALL, "flashinfer-xqa")


def test_a_window_holds_and_counts_only_what_it_sees():
    workload = replace(SMALL, q_lens=(1, 1), kv_lens=(1000, 10), window_left=31)
    assert workload.kv_bytes == (32 + 10) * 2 * 2 * 32 * 2
    inputs = Inputs(workload, num_caches=1, device="cpu")
    held = [*inputs.page_table[0, 60:].tolist(), int(inputs.page_table[1, 0])]
    assert sorted(held) == list(range(len(inputs.caches[0])))


@pytest.mark.slow
def test_the_import_is_left_for_the_first_result_clock():
    probe = "import sys, tools.bench.first_result; print('cubin_dispatch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", probe], cwd=REPOSITORY, text=True)
    assert output.strip() == "False"
