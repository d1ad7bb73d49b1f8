"""MLA decode against float64."""

import math
import random

import pytest
import torch

import cubin_dispatch
from tests.support.cases import BF16, E4M3, int32, same_bits
from tests.support.mla_cases import SCALE, MlaCase, SparseMlaCase

every_dtype = pytest.mark.parametrize("dtype", [BF16, E4M3], ids=["bf16", "e4m3"])
every_width = pytest.mark.parametrize("latent_dim", [512, 256])
MIXED = [1, 17, 64, 0, 65, 700, 3000]


def sinks_for(case):
    return torch.linspace(-2, 9, case.query.shape[1], device="cuda")


@every_dtype
@every_width
@pytest.mark.parametrize("heads", [1, 16, 24, 64, 96, 128])
def test_dense(heads, latent_dim, dtype):
    MlaCase(MIXED, heads=heads, latent_dim=latent_dim, dtype=dtype).check()


@pytest.mark.parametrize("sparse", [False, True])
def test_every_head_count(sparse):
    case = SparseMlaCase([400], 300, heads=128, q_len=2) if sparse else None
    case = case or MlaCase([70, 600], heads=128, q_len=2)
    for heads in range(128, 0, -1):
        case.query = case.query[:, :heads].contiguous()
        case.check()


@every_dtype
@pytest.mark.parametrize("page_size", [16, 32, 128, 1024])
@pytest.mark.parametrize("heads", [16, 128])
def test_page_sizes(heads, page_size, dtype):
    MlaCase([15, 33, 1500, 129], heads=heads, page_size=page_size, dtype=dtype).check()


@every_dtype
@pytest.mark.parametrize("q_len", [2, 3, 8, [1, 8, 0, 3, 2, 5]], ids=str)
@pytest.mark.parametrize("heads", [16, 96, 128])
def test_several_query_tokens_are_causal(heads, q_len, dtype):
    MlaCase([8, 66, 64, 2, 129, 2050], heads=heads, q_len=q_len, dtype=dtype).check()


@every_dtype
@pytest.mark.parametrize(
    ("lens", "heads"),
    [
        ([40_000], 16),
        ([20_000], 128),
        ([2000] * 30, 128),
        ([1500] * 40, 16),
        ([300] * 64, 128),
        ([130] * 400, 16),
        ([9000, *range(0, 1200, 9), 7000], 64),
        ([0, 1, 70] * 700 + [30_000], 2),
        ([0, 1, 70] * 300, 128),
    ],
    ids=["one", "one-wide", "halved", "thirds", "whole", "several", "packed", "thousands", "tiny"],
)
def test_every_way_of_dividing_the_batch(lens, heads, dtype):
    case = MlaCase(lens, heads=heads, dtype=dtype)
    case.check(sinks=sinks_for(case), out_scale=0.5)


@pytest.mark.parametrize("seed", range(24))
def test_random_batches(seed):
    draw = random.Random(seed)
    batch, longest = draw.choice([(2, 9000), (9, 3000), (40, 900), (150, 200)])
    lens = [int(longest * draw.random() ** 3) for _ in range(batch)]
    options = {
        "q_len": draw.choice([1, 2, [draw.randint(0, 3) for _ in lens[1:]] + [1]]),
        "heads": draw.randint(1, 128),
        "latent_dim": draw.choice([256, 512]),
        "page_size": draw.choice([16, 32, 64, 256]),
        "dtype": draw.choice([BF16, E4M3]),
    }
    is_sparse = seed % 3 == 0
    (SparseMlaCase(lens, 500, **options) if is_sparse else MlaCase(lens, **options)).check()


@every_dtype
@pytest.mark.parametrize("scale", [0.0, -0.05, 1e-6])
def test_any_softmax_scale(scale, dtype):
    MlaCase([5, 900], dtype=dtype).check(softmax_scale=scale)


@pytest.mark.parametrize("batch", [1, 140])
@pytest.mark.parametrize("growth", [0.05, 3.0, -3.0])
def test_logits_that_keep_growing_or_falling(growth, batch):
    """The running maximum moves in steps, within a piece and between the pieces of a request."""
    case = MlaCase([700] * batch, heads=8)
    case.query[..., -1] = torch.linspace(0.5, 1, 8, device="cuda") * growth / SCALE
    for slots in case.slots:
        case.cache.flatten(0, 1)[slots, -1] = torch.arange(-350, 350, device="cuda").to(BF16)
    case.check()


def test_an_e4m3_cache_that_fills_its_range():
    case = MlaCase([300, 9000], heads=128)
    case.query = (case.query * 64).to(E4M3)
    case.use_cache((case.cache * 64).to(E4M3))
    case.check(softmax_scale=SCALE / 64**2, out_scale=1 / 64)


def test_e4m3_weights_follow_a_growing_maximum():
    case = MlaCase([700] * 140, heads=24, dtype=E4M3)
    query, cache = case.query.float(), case.cache.float()
    query[..., -1] = torch.linspace(0, 1, 24, device="cuda")
    for slots in case.slots:
        cache.flatten(0, 1)[slots, -1] = torch.linspace(-400, 400, 700, device="cuda")
    case.query = query.to(E4M3)
    case.use_cache(cache.to(E4M3))
    case.check()


@every_dtype
def test_scales_as_tensors(dtype):
    case = MlaCase([40, 5000], dtype=dtype)
    scales = {"softmax_scale": 0.04, "out_scale": 1.5}
    case.check(**{name: torch.tensor([x], device="cuda") for name, x in scales.items()})


@every_dtype
@every_width
@pytest.mark.parametrize("heads", [5, 64, 128])
def test_sparse(heads, latent_dim, dtype):
    case = SparseMlaCase(MIXED, 2048, heads=heads, latent_dim=latent_dim, dtype=dtype)
    case.check(sinks=sinks_for(case))


@pytest.mark.parametrize("q_len", [3, [1, 8, 0, 0, 2]], ids=str)
def test_sparse_draft_tokens_count_no_entry_past_their_position(q_len):
    case = SparseMlaCase([2, 66, 9, 130, 900], 132, q_len=q_len)
    case.page_table[case.page_table < 0] = case.slots[-1][0].item()
    case.check()


@pytest.mark.parametrize("holes", [0.3, 0.999])
def test_sparse_skips_padding_wherever_it_stands(holes):
    SparseMlaCase([5000, 300, 64], 1000, holes=holes, q_len=2).check()


def test_sparse_counts_of_each_token_replace_the_lengths():
    case = SparseMlaCase([900, 900, 900], 260, q_len=2)
    counts = int32([0, 1, 64, 200, 260, 999], "cuda")
    case.page_table[3, 200:] = 1 << 30
    case.check(top_k_lens=counts)
    out, lse = case.through_trtllm(sparse_mla_top_k_lens=counts, return_lse=True)
    case.compare(out, lse, top_k_lens=counts)


@pytest.mark.parametrize("page_size", [1, 48])
def test_sparse_rows_are_flat_whatever_the_page_size(page_size):
    SparseMlaCase([500, 70], 128, page_size=page_size).check()


def test_sparse_batch_beyond_65535_rows():
    case, copies = SparseMlaCase([3, 100, 40, 0, 70], 80, heads=2), 14_000
    want_out, want_lse = case.run()
    case.compare(want_out, want_lse)
    out, lse = (torch.full_like(x, math.nan).repeat_interleave(copies, 0) for x in case.run())
    cubin_dispatch.mla_decode(
        case.query.repeat(copies, 1, 1), case.cache, case.page_table.repeat(copies, 1),
        case.kv_lens.repeat(copies), softmax_scale=SCALE, top_k=80, out=out, lse=lse,
    )  # fmt: skip
    torch.testing.assert_close(out, want_out.repeat(copies, 1, 1), atol=2e-2, rtol=2e-2)
    torch.testing.assert_close(lse, want_lse.repeat(copies, 1))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("q_len", [1, 4, [2, 1]], ids=str)
def test_flashinfer_shapes_and_buffers(q_len, sparse):
    lens = [90, 4000]
    case = SparseMlaCase(lens, 512, q_len=q_len) if sparse else MlaCase(lens, q_len=q_len)
    made, made_lse = case.through_trtllm(return_lse=True)
    leading = (3,) if case.ragged else (2, q_len)
    assert (made.shape, made.dtype) == ((*leading, 16, 512), BF16)
    case.compare(made, made_lse)
    out, lse = torch.full_like(made, math.nan), torch.full(made.shape[:-1], math.nan, device="cuda")
    assert case.through_trtllm(out=out, lse=lse) is out
    assert same_bits(out, made)
    assert same_bits(lse.flatten(), made_lse.flatten())


@pytest.mark.parametrize("sparse", [False, True])
def test_tokens_past_the_last_request_are_left_alone(sparse):
    options = {"q_len": [2, 1], "heads": 128}
    case = SparseMlaCase([90, 900], 64, **options) if sparse else MlaCase([90, 900], **options)
    case.query = torch.cat([case.query, case.query])
    case.page_table = torch.cat([case.page_table, case.page_table])
    out, lse = case.run()
    case.compare(out[:3], lse[:3])
    assert out[3:].isnan().all()


@pytest.mark.parametrize("fault", ["page", "length", "row"])
@pytest.mark.parametrize("length", [100, 9000])
def test_bad_device_data_gives_nan_to_its_own_request_alone(length, fault):
    lens = [length, length]
    case = SparseMlaCase(lens, 2048, heads=128) if fault == "row" else MlaCase(lens, heads=128)
    want, _ = case.run()
    if fault == "length":
        case.kv_lens[0] = 1 << 20
    else:
        case.page_table[0, 1] = 1 << 24
    out, lse = case.run()
    assert out[0].isnan().all()
    assert lse[0].isnan().all()
    torch.testing.assert_close(out[1], want[1], atol=1e-2, rtol=1e-2)
