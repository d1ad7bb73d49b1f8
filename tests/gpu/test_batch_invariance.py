"""With `batch_invariant`, a request gets the same bits in any batch, and they are right."""

import copy
import random
from itertools import accumulate

import pytest
import torch

from cubin_dispatch import flashinfer
from tests.gpu.graphs import captured
from tests.support.cases import BF16, E4M3, FP16, Case, int32, same_bits
from tests.support.mla_cases import MlaCase, SparseMlaCase
from tests.support.prefill_cases import DTYPE_PAIRS, PrefillCase

LENS = [5000, 0, 1, 700, 40000, 513, 64, 9000, 1500, 3100]
Q_LENS = [1, 1, 1, 4, 2, 0, 7, 1, 3, 1]
REQUESTS = [(1, 900), (300, 300), (0, 5), (40, 2500), (1400, 1900), (7, 7), (129, 1000)]


def rows_of(case, requests):
    rows = [row for i in requests for row in range(case.starts[i], case.starts[i + 1])]
    return torch.tensor(rows, dtype=torch.long, device="cuda")


def batch_of(case, requests):
    """The same cache and tokens, with a table no wider than these requests need."""
    part, rows = copy.copy(case), rows_of(case, requests)
    part.lens, part.q_lens = ([x[i] for i in requests] for x in (case.lens, case.q_lens))
    part.starts, part.max_q_len = [0, *accumulate(part.q_lens)], max(part.q_lens)
    part.ragged = isinstance(case, PrefillCase) or len(set(part.q_lens)) > 1 or not part.max_q_len
    part.query = case.query.view(torch.uint8)[rows].view(case.query.dtype)
    part.kv_lens, part.q_offsets = int32(part.lens, "cuda"), int32(part.starts, "cuda")
    if isinstance(case, SparseMlaCase):
        part.page_table = case.page_table[rows]
    else:
        part.page_table = case.page_table[requests, : max(part.lens) // case.k.shape[1] + 1]
    return part


def check_invariance(case, **options):
    out, lse = case.run(batch_invariant=True, **options)
    case.compare(out, lse, **options)
    requests, draw = range(len(case.lens)), random.Random(0)
    mixes = [draw.choices(requests, k=size) for size in (2, 3, 17, 40, 150)]
    for chosen in (*([i] for i in requests), *mixes):
        got_out, got_lse = batch_of(case, chosen).run(batch_invariant=True, **options)
        rows = rows_of(case, chosen)
        assert same_bits(got_out, out[rows]), f"out of requests {chosen[:20]}"
        assert same_bits(got_lse, lse[rows]), f"lse of requests {chosen[:20]}"


@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
@pytest.mark.parametrize(("dtype", "kv_dtype"), [(BF16, BF16), (FP16, FP16), (BF16, E4M3)])
def test_every_decode_kernel(dtype, kv_dtype, head_dim):
    options = {"dtype": dtype, "kv_dtype": kv_dtype, "head_dim": head_dim}
    check_invariance(Case(LENS, q_len=Q_LENS, heads=8, kv_heads=2, **options))


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(7, 1), (32, 8), (24, 1), (96, 2), (72, 72), (140, 140)]
)
def test_decode_with_any_heads(heads, kv_heads):
    lens = [length // (1 + kv_heads // 8) for length in LENS]
    check_invariance(Case(lens, q_len=Q_LENS, heads=heads, kv_heads=kv_heads, head_dim=64))


@pytest.mark.parametrize("page_size", [1, 48])
def test_decode_with_a_window_sinks_and_a_cap(page_size):
    options = {"window_left": 2000, "soft_cap": 30.0, "sinks": torch.linspace(-2, 6, 8).cuda()}
    check_invariance(Case(LENS, q_len=Q_LENS, kv_heads=2, page_size=page_size), **options)


@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)])
@pytest.mark.parametrize(("dtype", "kv_dtype"), DTYPE_PAIRS)
def test_every_prefill_kernel(dtype, kv_dtype, widths):
    options = {"dtype": dtype, "kv_dtype": kv_dtype, "head_dim": widths[0], "head_dim_v": widths[1]}
    check_invariance(PrefillCase(REQUESTS, **options), window_left=777)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"chunk_size": 256}, {"alibi": True}])
def test_prefill_under_any_mask(options, page_size):
    check_invariance(PrefillCase(REQUESTS, heads=48, kv_heads=1, page_size=page_size), **options)


def test_prefill_with_scales_of_both_signs():
    q_scale = torch.linspace(-1, 1, 48).cuda()
    check_invariance(PrefillCase(REQUESTS, heads=48, kv_heads=1), q_scale=q_scale)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize("window_left", [None, 500])
def test_a_prompt_gets_the_same_bits_in_any_chunks(dtype, window_left):
    case = PrefillCase([(2000, 2000)], dtype=dtype)
    whole, _ = case.run(batch_invariant=True, window_left=window_left)
    for start, end in ((0, 333), (333, 334), (334, 1999)):
        part = copy.copy(case)
        part.query, part.max_q_len = case.query[start:end], end - start
        part.q_offsets, part.kv_lens = int32([0, end - start], "cuda"), int32([end], "cuda")
        out, _ = part.run(batch_invariant=True, window_left=window_left)
        assert same_bits(out, whole[start:end])


@pytest.mark.parametrize("latent_dim", [256, 512])
@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize("heads", [16, 24, 128])
def test_dense_mla(heads, dtype, latent_dim):
    case = MlaCase(LENS, q_len=Q_LENS, heads=heads, dtype=dtype, latent_dim=latent_dim)
    check_invariance(case, sinks=torch.linspace(-2, 6, heads).cuda())


@pytest.mark.parametrize("latent_dim", [256, 512])
@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize(("heads", "top_k"), [(16, 2048), (128, 2048), (96, 8192)])
def test_sparse_mla(heads, top_k, dtype, latent_dim):
    options = {"heads": heads, "dtype": dtype, "latent_dim": latent_dim}
    check_invariance(SparseMlaCase(LENS, top_k, q_len=Q_LENS, holes=0.1, **options))


def test_mla_with_the_most_chunks():
    check_invariance(MlaCase([70000, 3000]))


def test_mla_under_any_bound_and_workspace():
    case = MlaCase([9000, 3000, 1], heads=128, table_width=2048)
    want, _ = case.run(batch_invariant=True)
    for bound, workspace_bytes in ((9000, 64 << 20), (131072, 16)):
        workspace = torch.randint(256, (workspace_bytes,), dtype=torch.uint8, device="cuda")
        out = case.through_trtllm(workspace, bound, batch_invariant=True)
        assert same_bits(out.view_as(want), want)


def test_bad_pages_reach_the_result_from_any_chunk():
    for case in (Case([9000, 9000]), MlaCase([9000, 9000])):
        for place in (0, 70, 8999 // case.k.shape[1]):
            broken = copy.copy(case)
            broken.page_table = case.page_table.clone()
            broken.page_table[1, place] = -1
            out, _ = broken.run(batch_invariant=True)
            assert out[1].isnan().all() and not out[0].isnan().any()


@pytest.mark.parametrize("kind", [Case, MlaCase])
def test_a_graph_gives_the_eager_bits_as_lengths_change(kind):
    case, outs = kind([20000, 300, 7000]), []
    case.run(batch_invariant=True)
    graph = captured(lambda: outs.extend(case.run(batch_invariant=True)))
    for lens in ([20000, 300, 7000], [11, 0, 6000], [19999, 300, 1]):
        case.kv_lens.copy_(int32(lens, "cuda"))
        graph.replay()
        assert same_bits(outs[0], case.run(batch_invariant=True)[0])


def test_the_variable_reaches_calls_without_such_an_argument(monkeypatch):
    monkeypatch.setenv("CUBIN_DISPATCH_BATCH_INVARIANT", "1")
    case = Case([30011, 977, 4003], heads=6, kv_heads=2)  # a kind that no other test has called
    query, cache, table, lens = case.args
    out = flashinfer.decode.trtllm_batch_decode_with_kv_cache(
        query, cache, None, table, lens, 131072, 128**-0.5, kv_layout="NHD"
    )
    assert same_bits(out, case.run(batch_invariant=True)[0])
