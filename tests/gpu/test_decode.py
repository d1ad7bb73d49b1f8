"""The decode kernel against float64, over every option that it has."""

import math
import random

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.gpu.graphs import captured
from tests.gpu.helpers import cache_forms
from tests.support.cases import BF16, E4M3, FP16, Case, packed_bits, same_bits
from tests.support.steps import Step, step_spec
from tools.cases.requests import Requests

# Around page and tile edges, and one that is long enough to be split.
LENGTHS = [1, 15, 16, 17, 63, 64, 65, 0, 300, 2500]
DTYPE_PAIRS = [(BF16, BF16), (FP16, FP16), (BF16, E4M3), (FP16, E4M3), (E4M3, E4M3)]


@pytest.mark.parametrize("heads", [8, 24])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("dtype", "kv_dtype"), DTYPE_PAIRS)
def test_every_cubin(dtype, kv_dtype, head_dim, heads):
    case = Case(LENGTHS, heads=heads, kv_heads=2, head_dim=head_dim, dtype=dtype, kv_dtype=kv_dtype)
    case.check(out_dtype=FP16 if kv_dtype == E4M3 else None)


@pytest.mark.parametrize(("kv_dtype", "page_size"), [(BF16, 16), (E4M3, 16), (BF16, 1)])
@pytest.mark.parametrize("head_dim", range(16, 257, 16))
def test_head_dims(head_dim, kv_dtype, page_size):
    Case([33, 700], kv_heads=2, head_dim=head_dim, kv_dtype=kv_dtype, page_size=page_size).check()


@pytest.mark.parametrize(("head_dim", "head_dim_v"), [(192, 128), (64, 96)])
def test_value_width_may_differ(head_dim, head_dim_v):
    Case([33, 700], kv_heads=2, head_dim=head_dim, head_dim_v=head_dim_v).check()


@pytest.mark.parametrize(("kv_dtype", "head_dim"), [(BF16, 128), (E4M3, 64)])
@pytest.mark.parametrize("page_size", [1 << power for power in range(11)])
def test_page_sizes(page_size, kv_dtype, head_dim):
    lengths = [*LENGTHS, 9000]
    Case(lengths, kv_heads=2, page_size=page_size, kv_dtype=kv_dtype, head_dim=head_dim).check()


@pytest.mark.parametrize(
    ("heads", "kv_heads"),
    [(1, 1), (9, 3), (28, 4), (32, 32), (17, 1), (80, 2), (128, 1), (140, 140)],
)
@pytest.mark.usefixtures("either_kernel")
def test_groups(heads, kv_heads):
    Case([5, 130, 1100], heads=heads, kv_heads=kv_heads).check()


@pytest.mark.parametrize("page_size", [2, 16, 256])
@pytest.mark.parametrize(("batch", "kv_heads"), [(33, 8), (70, 2), (1100, 4)])
def test_large_batches(batch, kv_heads, page_size):
    rng = random.Random(batch)
    lengths = [rng.choice([0, 1, rng.randrange(100), rng.randrange(300)]) for _ in range(batch)]
    lengths[batch // 2] = 6000
    Case(lengths, heads=2 * kv_heads, kv_heads=kv_heads, page_size=page_size, head_dim=64).check()


def test_one_long_request_spreads_over_the_whole_gpu():
    Case([150_000]).check()


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 4), (9, 3), (16, 2)])
@pytest.mark.parametrize("q_len", [2, 3, 4, 5, 8, 16])
@pytest.mark.usefixtures("either_kernel")
def test_several_query_tokens(q_len, heads, kv_heads):
    Case(LENGTHS, q_len=q_len, heads=heads, kv_heads=kv_heads).check()


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3])
@pytest.mark.usefixtures("either_kernel")
def test_ragged_queries(kv_dtype):
    q_lens = [1, 0, 16, 3, 7, 0, 2, 1, 9, 16]
    Case(LENGTHS, q_len=q_lens, heads=14, kv_heads=2, kv_dtype=kv_dtype).check()


@pytest.mark.parametrize("q_len", [1, 5])
@pytest.mark.parametrize("page_size", [1, 16, 128])
@pytest.mark.parametrize("window_left", [0, 1, 63, 127, 1000, 2**40])
@pytest.mark.usefixtures("either_kernel")
def test_window_never_touches_keys_that_left_it(window_left, page_size, q_len):
    case = Case(LENGTHS, q_len=q_len, kv_heads=2, page_size=page_size)
    want = case.run(window_left=window_left)
    case.compare(*want, window_left=window_left)
    for request, length in enumerate(case.lens):
        gone = max(length - q_len - window_left, 0)
        case.page_table[request, : gone // page_size] = -1
        for pool in (case.k, case.v):
            pool.flatten(0, 1)[case.slots[request][:gone]] = math.nan
    assert all(map(same_bits, case.run(window_left=window_left), want))


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3])
def test_sinks_soft_cap_and_window_together(kv_dtype):
    case = Case(LENGTHS, q_len=2, heads=16, kv_heads=2, head_dim=64, kv_dtype=kv_dtype)
    sinks = torch.linspace(-4, 9, 16, device="cuda")
    sinks[3] = -math.inf
    case.check(sinks=sinks)
    case.check(soft_cap=2.0)
    case.check(sinks=sinks, soft_cap=50.0, window_left=128, softmax_scale=2.0)


@pytest.mark.parametrize("scale", [0.0, -0.1, 3.0, 1])
def test_scales_as_floats_and_as_tensors(scale):
    case = Case(LENGTHS)
    want = case.run(softmax_scale=scale, out_scale=-0.5)
    case.compare(*want, softmax_scale=scale, out_scale=-0.5)
    on_device = torch.tensor([scale, -0.5], device="cuda")
    got = case.run(softmax_scale=on_device[0], out_scale=on_device[1:])
    assert all(map(same_bits, got, want))


@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_bf16_query_keeps_its_range_and_precision_over_an_fp8_cache(magnitude):
    case = Case([900], kv_dtype=E4M3)
    case.query *= magnitude
    case.check(out_dtype=FP16, softmax_scale=0.2 / magnitude)


@pytest.mark.parametrize("out_dtype", [BF16, FP16, E4M3])
@pytest.mark.parametrize("dtype", [FP16, E4M3])
def test_out_dtype(dtype, out_dtype):
    case = Case([40, 700], dtype=dtype)
    out = cubin_dispatch.decode(*case.args, out_dtype=out_dtype, out_scale=8.0)
    assert out.dtype == out_dtype
    case.compare(out, out_scale=8.0)


@pytest.mark.parametrize("page_size", [2, 32])
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_cache_forms_give_the_same_bits(kv_heads, page_size):
    case = Case(LENGTHS, kv_heads=kv_heads, page_size=page_size)
    want, _ = case.run()
    for name, cache, layout in cache_forms(case.k, case.v):
        got = cubin_dispatch.decode(case.query, cache, *case.args[2:], kv_layout=layout)
        assert same_bits(got, want), name


def test_one_pool_serves_as_k_and_v():
    case = Case([40, 700])
    case.v = case.k
    case.compare(cubin_dispatch.decode(case.query, case.k[:, None], *case.args[2:]))


def test_broadcast_kv_head():
    case = Case([40, 700])
    case.k, case.v = case.k.expand(-1, -1, 2, -1), case.v.expand(-1, -1, 2, -1)
    case.check()


@pytest.mark.parametrize("page_size", [1, 16])
def test_separate_k_and_v_tables(page_size):
    case = Case(LENGTHS, kv_heads=2, page_size=page_size)
    tables = torch.stack((case.page_table, len(case.v) - 1 - case.page_table), 1)
    got = cubin_dispatch.decode(case.query, (case.k, case.v.flip(0)), tables, case.kv_lens)
    assert same_bits(got, case.run()[0])


@pytest.mark.parametrize("q_len", [4, 16, 40, [3, 1, 7]])
def test_draft_mask(q_len):
    case = Case([40, 66, 2050], q_len=q_len, kv_heads=2)
    longest = max(case.q_lens)
    rows = torch.rand(len(case.query), longest, generator=torch.Generator().manual_seed(1)) < 0.5
    masks = [part[:, : len(part)].cuda() for part in rows.split(case.q_lens)]
    words = packed_bits(rows).cuda()
    out = flashinfer.decode.xqa_batch_decode_with_kv_cache(
        case.query, (case.k, case.v), None, case.page_table, case.kv_lens, 2050, 128**-0.5,
        q_len_per_req=longest,
        mask=words if case.ragged else words.view(3, longest, -1),
        q_cu_seq_lens=case.q_offsets if case.ragged else None,
    )  # fmt: skip
    case.compare(out, draft_masks=masks)


@pytest.mark.parametrize("heads", [8, 40])
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.usefixtures("either_kernel")
def test_corrupt_lengths_and_pages_give_nan_in_their_own_rows(page_size, heads):
    case = Case([3000, 50, 3000, 50, 50], heads=heads, page_size=page_size, filler=0)
    want, _ = case.run()
    case.page_table[0, -2] = len(case.k)
    case.kv_lens[1] = -3
    case.kv_lens[2] = 10**9
    case.page_table[3, 0] = -1
    out, lse = case.run()
    assert out[:4].isnan().all()
    assert lse[:4].isnan().all()
    torch.testing.assert_close(out[4], want[4], atol=1e-2, rtol=1e-2)


@pytest.mark.usefixtures("either_kernel")
def test_padded_query_rows_are_left_alone():
    case = Case([70, 900, 0, 0], q_len=[2, 3, 0, 0])
    padded = torch.cat((case.query, torch.full_like(case.query, math.nan)))
    out = torch.full_like(padded, 7)
    cubin_dispatch.decode(padded, *case.args[1:], q_len=8, q_offsets=case.q_offsets, out=out)
    case.compare(out)
    assert (out[5:] == 7).all()


@pytest.mark.usefixtures("either_kernel")
def test_a_request_that_the_query_cuts_short_gives_nan():
    case = Case([70, 900], q_len=[2, 3])
    out = cubin_dispatch.decode(case.query[:4], *case.args[1:], **case.shape_options)
    assert out[2:].isnan().all() and not out[:2].isnan().any()


@pytest.mark.usefixtures("either_kernel")
def test_a_request_with_more_tokens_than_q_len_is_right_or_nan():
    case = Case([70, 900, 600], q_len=[2, 5, 4])
    want, out = case.run()[0], torch.full_like(case.query, 7)
    cubin_dispatch.decode(*case.args, q_len=4, q_offsets=case.q_offsets, out=out)
    rows = [0, 1, 7, 8, 9, 10] + ([] if out[2:6].isnan().all() else [2, 3, 4, 5])
    torch.testing.assert_close(out[rows], want[rows], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(("start", "padding"), [(2, 0), (2, 8), (0, 2)])
def test_a_query_of_many_rows_need_only_be_aligned_to_pairs(start, padding):
    case = Case([70, 900], q_len=5)
    rows = torch.full((10, 8, 128 + padding), math.nan, dtype=BF16, device="cuda")
    memory = torch.cat((rows.new_empty(start), rows.flatten()))
    case.query = memory[start:].view_as(rows)[..., :128].copy_(case.query)
    case.check()
    out, lse = case.poisoned()
    graph = captured(lambda: cubin_dispatch.decode(*case.args, q_len=5, out=out, lse=lse))
    case.query.neg_()
    graph.replay()
    case.compare(out, lse)


def test_offsets_beyond_the_query_write_nothing_there():
    case = Case([70, 900, 30], q_len=[1, 1, 1])
    out = torch.full_like(case.query, 7)
    options = {"q_len": 1, "q_offsets": case.q_offsets}
    cubin_dispatch.decode(case.query[:2], *case.args[1:], **options, out=out[:2])
    torch.testing.assert_close(out[:2], case.run()[0][:2], atol=1e-2, rtol=1e-2)
    assert (out[2] == 7).all()


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.usefixtures("either_kernel")
def test_random_combinations(seed):
    rng = random.Random(seed)
    batch = rng.choice([1, 2, 7, 40])
    dtype, kv_dtype = rng.choice(DTYPE_PAIRS)
    kv_heads = rng.choice([1, 2, 3, 4, 8])
    case = Case(
        [int(rng.lognormvariate(5, 1.5)) % 9000 for _ in range(batch)],
        q_len=rng.choice([1, rng.randint(2, 16), [rng.randint(1, 16) for _ in range(batch)]]),
        heads=kv_heads * rng.randint(1, 9),
        kv_heads=kv_heads,
        head_dim=rng.choice([48, 64, 96, 128, 256]),
        page_size=1 << rng.randint(0, 8),
        dtype=dtype,
        kv_dtype=kv_dtype,
        seed=seed,
    )
    case.check(
        out_dtype=rng.choice([BF16, FP16]),
        pdl=rng.random() < 0.5,
        window_left=rng.choice([None, rng.randrange(500)]),
        soft_cap=rng.choice([None, 5.0]),
        sinks=rng.choice([None, torch.linspace(-2, 6, case.query.shape[1], device="cuda")]),
    )


@pytest.mark.parametrize(("requests", "q_len"), [(3, 1), (3, 5), (150, 1)])
@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.usefixtures("either_kernel")
def test_scales_for_each_head(kv_dtype, requests, q_len):
    lengths = Requests((q_len, 9 + 4999 * (i + 1) % 6000 // requests) for i in range(requests))
    spec = step_spec(lengths, dtypes=(torch.bfloat16, kv_dtype), widths=(64, 64))
    step, scales = Step(spec), {}
    for name, part in (("k_scale", "keys"), ("v_scale", "values")):
        scales[name] = torch.tensor([-0.75, 1.25], device="cuda")
        setattr(step.batch, part, getattr(step.batch, part).double() * scales[name][:, None])
    operands = step.query, step.cache, step.table, step.kv_lens
    step.compare(*cubin_dispatch.decode(*operands, q_len=q_len, return_lse=True, **scales))


@pytest.mark.archs(90)
@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_small_prefill_keeps_its_scales_on_the_decode_kernel(kv_dtype):
    step = Step(step_spec(Requests([(3, 5000), (1, 70)]), dtypes=(torch.bfloat16, kv_dtype)))
    with cubin_dispatch.dry_run() as launches:
        step.run(q_scale=2.0)
    assert launches[0].kernel.startswith("decode")
    step.check_with_head_scales()
