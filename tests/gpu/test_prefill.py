"""The prefill kernel against float64, over every option that it has."""

import contextlib
import math
import random

import pytest
import torch

import cubin_dispatch
from tests.gpu.helpers import cache_forms
from tests.support.cases import BF16, E4M3, FP16, same_bits
from tests.support.prefill_cases import DTYPE_PAIRS, E5M2, PrefillCase, spans

# (query tokens, keys): tile edges, cached prefixes, decode-like rows, nothing to do, and queries
# that outnumber their keys.
MIX = [
    (1, 1), (17, 17), (0, 40), (128, 128), (129, 129), (1, 700), (3, 0), (70, 333), (0, 0),
    (150, 20), (520, 520), (64, 1025),
]  # fmt: skip
SHORT = [(33, 33), (1, 200), (260, 410)]
WIDTHS = [(64, 64), (128, 128), (256, 256), (192, 128)]


def named(value):
    return str(value).removeprefix("torch.")


def each(names, values):
    return pytest.mark.parametrize(names, values, ids=named)


each_loader = each("page_size", [None, 1, 16, 256])
paged_or_not = each("page_size", [None, 16])
each_precision = each(("dtype", "kv_dtype"), [(BF16, BF16), (FP16, E4M3), (E4M3, E4M3)])


def floats(*values):
    return torch.tensor(values, dtype=torch.float32, device="cuda")


def assert_same_bits(got, want, note=""):
    for name, a, b in zip(("out", "lse"), got, want, strict=True):
        differs = (a.float() != b.float()).reshape(len(a), -1).any(1)
        assert same_bits(a, b), f"{name} differs in tokens {spans(differs)} {note}"


@each("causal", [False, True])
@each("size", [1, 64, 128, 256, 1000])
def test_one_head_of_one_request(size, causal):
    PrefillCase([(size, size)], heads=1, kv_heads=1, page_size=None).check(causal=causal)


@paged_or_not
@each(("head_dim", "head_dim_v"), WIDTHS)
@each(("dtype", "kv_dtype"), DTYPE_PAIRS)
def test_every_cubin(dtype, kv_dtype, head_dim, head_dim_v, page_size):
    widths = {"head_dim": head_dim, "head_dim_v": head_dim_v}
    case = PrefillCase(MIX, dtype=dtype, kv_dtype=kv_dtype, page_size=page_size, **widths)
    case.check()
    case.check(causal=False)
    case.check(window_left=150, soft_cap=5.0)


@each(("dtype", "page_size"), [(BF16, None), (BF16, 1), (E4M3, 16)])
@each(
    ("head_dim", "head_dim_v"),
    [*((x, x) for x in (16, 32, 80, 96, 144, 160, 192, 224)), (64, 96), (128, 64), (48, 256)],
)
def test_other_head_dims(head_dim, head_dim_v, dtype, page_size):
    widths = {"head_dim": head_dim, "head_dim_v": head_dim_v}
    PrefillCase(SHORT, dtype=dtype, page_size=page_size, **widths).check()


@each_precision
@each("page_size", [1 << power for power in range(11)])
def test_page_sizes(page_size, dtype, kv_dtype):
    PrefillCase(MIX, page_size=page_size, dtype=dtype, kv_dtype=kv_dtype).check()


@paged_or_not
@each(("group", "kv_heads"), [(1, 5), (3, 3), (4, 8), (7, 2), (12, 2), (64, 1), (130, 2), (1, 140)])
def test_groups(group, kv_heads, page_size):
    requests = [(1, 90), (5, 5), (43, 300), (140, 140)]
    case = PrefillCase(requests, heads=group * kv_heads, kv_heads=kv_heads, page_size=page_size)
    case.check()
    case.check(alibi=True, sinks=torch.linspace(-2, 3, group * kv_heads, device="cuda"))


@paged_or_not
@each("batch", [32, 33, 70, 1100])
def test_large_batches(batch, page_size):
    rng = random.Random(batch)
    q_lens = [rng.choice([0, 1, rng.randrange(40)]) for _ in range(batch)]
    requests = [(q_len, rng.choice([q_len, rng.randrange(150)])) for q_len in q_lens]
    requests[batch // 2], requests[-1] = (700, 900), (130, 130)
    PrefillCase(requests, head_dim=64, page_size=page_size).check()


@each_precision
@paged_or_not
def test_many_tiles_for_each_sm(page_size, dtype, kv_dtype):
    options = {"heads": 32, "kv_heads": 8, "dtype": dtype, "kv_dtype": kv_dtype}
    case = PrefillCase([(1500, 1500), (300, 2100), (900, 900)], page_size=page_size, **options)
    first = case.run()
    case.compare(*first)
    for _ in range(5):
        assert_same_bits(case.run(), first)


@paged_or_not
def test_a_short_chunk_after_a_long_prefix(page_size):
    PrefillCase([(40, 70_000)], heads=4, kv_heads=1, page_size=page_size).check()


@paged_or_not
def test_max_q_len_may_overstate(page_size):
    case = PrefillCase(MIX, page_size=page_size)
    case.max_q_len = 131072
    case.check()


@paged_or_not
@each("requests", [[(0, 0)], [(0, 9), (0, 0)], [(5, 0), (200, 0)]])
def test_nothing_to_attend_to(requests, page_size):
    PrefillCase(requests, page_size=page_size).check()


def check_without_early_keys(case, first_visible, **options):
    """Keys that no query sees are freed: their pages are gone, and their slots hold NaN."""
    want = case.run(**options)
    case.compare(*want, **options)
    gone = [max(first_visible(n - q), 0) for q, n in zip(case.q_lens, case.lens, strict=True)]
    slots = torch.cat([slots[:count] for slots, count in zip(case.slots, gone, strict=True)])
    case.fill("k", slots, math.nan)
    case.fill("v", slots, math.nan)
    for request, count in enumerate(gone if case.paged else ()):
        case.page_table[request, : count // case.k.shape[1]] = -1
    assert_same_bits(case.run(**options), want, "once unseen keys are freed")


@each_loader
@each("window_left", [0, 1, 63, 128, 300, 2**40])
def test_window_never_touches_keys_that_left_it(window_left, page_size):
    case = PrefillCase(MIX, page_size=page_size)
    check_without_early_keys(case, lambda p: p - window_left, window_left=window_left)


@paged_or_not
@each(("dtype", "kv_dtype"), [(BF16, E4M3), (E4M3, E4M3)])
def test_window_over_an_fp8_cache(dtype, kv_dtype, page_size):
    case = PrefillCase(MIX, page_size=page_size, dtype=dtype, kv_dtype=kv_dtype)
    check_without_early_keys(case, lambda p: p - 99, window_left=99)


@paged_or_not
@each("chunk_size", [1, 16, 128, 512, 2**40])
def test_chunks_never_touch_earlier_chunks(chunk_size, page_size):
    case = PrefillCase(MIX, page_size=page_size)
    check_without_early_keys(case, lambda p: p - p % chunk_size, chunk_size=chunk_size)


def test_window_inside_chunks():
    PrefillCase(MIX).check(chunk_size=256, window_left=100)


@each_precision
@each(
    "options",
    [
        {"sinks": True},
        {"sinks": True, "causal": False},
        {"soft_cap": 2.0},
        {"soft_cap": 50.0, "causal": False},
        {"alibi": True},
        {"alibi": True, "soft_cap": 3.0, "sinks": True, "window_left": 200},
        {"alibi": True, "softmax_scale": 0.0},
        {"alibi": True, "softmax_scale": -0.1},
        {"soft_cap": 4.0, "softmax_scale": -0.1},
        {"sinks": True, "softmax_scale": 0.0, "chunk_size": 64},
    ],
)
def test_logit_options(options, dtype, kv_dtype):
    if "sinks" in options:
        sinks = floats(-4, -2, 0, -math.inf, 1, 2, 3, 4, 5, 6, 7, 8)
        options = {**options, "sinks": sinks}
    PrefillCase(MIX, heads=12, head_dim=64, dtype=dtype, kv_dtype=kv_dtype).check(**options)


@each("dtype", [BF16, E4M3])
@each("scale", [0.0, -0.1, 0.2])
def test_scales_as_floats_and_as_tensors(scale, dtype):
    case = PrefillCase(MIX, dtype=dtype)
    on_device = floats(scale, -0.5)
    case.check(softmax_scale=scale, out_scale=-0.5)
    case.check(softmax_scale=on_device[0], out_scale=on_device[1:])


@each_precision
@paged_or_not
@each("form", ["floats", "tensors", "heads", "mixed"])
def test_scales_of_q_k_and_v(form, page_size, dtype, kv_dtype):
    case = PrefillCase(SHORT, heads=6, page_size=page_size, dtype=dtype, kv_dtype=kv_dtype)
    scales = {
        "floats": (-0.5, 3, 0.25),
        "tensors": (floats(0.5), floats(-3)[0], floats(4)),
        "heads": (floats(1, -0.5, 0, 0.25, 2, -1), floats(0.75, -1), floats(-2, 0.5)),
        "mixed": (None, floats(0, 1.5), 0.0),
    }[form]
    options = dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
    case.check(**options)
    case.check(**options, softmax_scale=floats(0.05), out_scale=3.0, soft_cap=4.0)


@each("magnitude", [1e-12, 1e12])
def test_bf16_query_keeps_its_range_over_an_fp8_cache(magnitude):
    case = PrefillCase(SHORT, kv_dtype=E4M3)
    case.query *= magnitude
    case.check(softmax_scale=0.1 / magnitude)


@each("shape", ["rising", "falling", "last"])
@each(("dtype", "span"), [(BF16, 30), (BF16, 600), (FP16, 30), (FP16, 600), (E4M3, 16), (E5M2, 16)])
def test_logits_that_keep_changing_along_the_keys(dtype, span, shape):
    case = PrefillCase([(300, 2000)], page_size=None, dtype=dtype)
    ramp = torch.linspace(0, 1, 2000, device="cuda")
    trend = {"rising": ramp, "falling": -ramp, "last": (ramp > 0.99).float()}[shape]
    case.query[..., 0] = 4
    case.k[:2000, :, 0] = (trend * span / 4 * 128**0.5)[:, None]
    case.check()
    case.check(causal=False)


@each("out_dtype", [BF16, FP16, E4M3])
@each(("dtype", "kv_dtype"), DTYPE_PAIRS)
def test_out_dtype(dtype, kv_dtype, out_dtype):
    case = PrefillCase(SHORT, dtype=dtype, kv_dtype=kv_dtype)
    out, lse = case.call(out_dtype=out_dtype, out_scale=8.0, return_lse=True)
    assert out.dtype == out_dtype
    case.compare(out, lse, out_scale=8.0)


@each("page_size", [2, 32])
@each("kv_heads", [1, 4])
def test_cache_forms_give_the_same_bits(kv_heads, page_size):
    case = PrefillCase(SHORT, kv_heads=kv_heads, page_size=page_size)
    want, rest = case.run(), (*case.args[2:], case.q_offsets, case.max_q_len)
    for name, cache, layout in cache_forms(case.k, case.v):
        got = cubin_dispatch.prefill(case.query, cache, *rest, kv_layout=layout, return_lse=True)
        assert_same_bits(got, want, name)


@each("page_size", [1, 16])
def test_separate_k_and_v_tables(page_size):
    case = PrefillCase(MIX, page_size=page_size)
    want = case.run()
    case.page_table = torch.stack((case.page_table, len(case.v) - 1 - case.page_table), 1)
    case.v = case.v.flip(0)
    assert_same_bits(case.run(), want)


def within_nans(tensor, axis, margin):
    """A copy whose neighbours along `axis` are NaN."""
    shape = list(tensor.shape)
    shape[axis] += 2 * margin
    wide = torch.full(shape, math.nan, device="cuda").to(tensor.dtype)
    return wide.narrow(axis, margin, tensor.shape[axis]).copy_(tensor)


@each(("dtype", "head_dim"), [(BF16, 128), (BF16, 80), (E4M3, 96)])
@paged_or_not
def test_views_equal_packed_copies(page_size, dtype, head_dim):
    case = PrefillCase(MIX, page_size=page_size, dtype=dtype, head_dim=head_dim)
    want, tokens = case.run(), len(case.query)
    case.query = within_nans(case.query.transpose(0, 1), 2, 16).transpose(0, 1)
    case.k, case.v = within_nans(case.k, -2, 1), within_nans(case.v, -1, 32)
    for name in ("kv_lens", "q_offsets", "kv_offsets"):
        setattr(case, name, torch.nn.functional.pad(getattr(case, name), (1, 0), value=9)[1:])
    case.page_table = torch.nn.functional.pad(case.page_table, (1, 2), value=-1)[:, 1:-2]
    padded_out = torch.full((8, tokens + 2, head_dim + 16), 7, dtype=BF16, device="cuda")
    padded_lse = torch.full((8, tokens + 2), 7.0, device="cuda")
    out, lse = padded_out.transpose(0, 1)[1:-1, :, 8:-8], padded_lse.T[1:-1]
    case.call(out=out, lse=lse)
    assert_same_bits((out, lse), want)
    out.fill_(7)
    lse.fill_(7)
    assert (padded_out == 7).all()
    assert (padded_lse == 7).all()


@paged_or_not
@each("oddity", ["out", "query", "broadcast"])
def test_an_odd_layout_is_right_or_refused(oddity, page_size):
    case = PrefillCase(SHORT, page_size=page_size)
    out, lse = case.poisoned()
    if oddity == "out":
        out = within_nans(out, -1, 2)
    elif oddity == "query":
        case.query = within_nans(case.query, -1, 2)
    else:
        case.k, case.v = (pool[..., :1, :].expand(pool.shape) for pool in (case.k, case.v))
    with contextlib.suppress(cubin_dispatch.UnsupportedProblemError):
        case.call(out=out, lse=lse)
        case.compare(out, lse)
        return
    assert out.isnan().all()


@each_precision
@each_loader
@each("causal", [False, True])
def test_a_request_full_of_nan_leaves_its_neighbours_alone(causal, page_size, dtype, kv_dtype):
    requests = [(30, 50), (9, 9), (140, 141), (70, 300), (1, 3), (200, 200)]
    case = PrefillCase(requests, page_size=page_size, dtype=dtype, kv_dtype=kv_dtype)
    want = case.run(causal=causal)
    for request in (1, 3, 5):
        case.query[case.rows(request)] = math.nan
        case.fill("k", case.slots[request], math.nan)
        case.fill("v", case.slots[request], math.nan)
    got = case.run(causal=causal)
    for rows in map(case.rows, (0, 2, 4)):
        assert_same_bits([x[rows] for x in got], [x[rows] for x in want], f"of {rows}")


def run_over_sevens(case):
    """NaN can then come only from the kernel."""
    out, lse = (x.fill_(7) for x in case.poisoned())
    case.call(out=out, lse=lse)
    return out, lse


def assert_nan_in(case, requests, got, want):
    for request in range(len(case.lens)):
        mine, theirs = ([x[case.rows(request)] for x in results] for results in (got, want))
        if request in requests:
            assert all(x.isnan().all() for x in mine), f"request {request} is not all NaN"
        else:
            assert_same_bits(mine, theirs, f"of request {request}")


def assert_right_or_nan(got, want):
    wrong = ~(got.isnan() | torch.isclose(got, want, atol=2e-2, rtol=2e-2))
    assert not wrong.any(), f"tokens {spans(wrong.flatten(1).any(1))} are wrong, and not NaN"


@each("page_size", [1, 16, 256])
def test_corrupt_lengths_and_pages_give_nan_in_their_own_rows(page_size):
    case = PrefillCase([(150, 600), (20, 50)] * 3, page_size=page_size, filler=0)
    sound, _ = case.run()
    case.kv_lens[[1, 3]] = 0  # as a corrupt length counts, so that the others' keys are cut alike
    want = case.run()
    case.page_table[0, 0] = len(case.k)
    case.kv_lens[1] = -3
    case.kv_lens[3] = 10**9
    case.page_table[4, 0] = -1
    got = run_over_sevens(case)
    assert_nan_in(case, {0, 1, 3, 4}, got, want)
    assert_right_or_nan(got[0], sound)


@each("page_size", [1, 16, 256])
def test_a_corrupt_last_page_spoils_at_least_the_rows_that_see_it(page_size):
    case = PrefillCase([(600, 600)], page_size=page_size, filler=0)
    want, _ = case.run()
    case.page_table[0, -1] = 2**31 - 1
    out, _ = run_over_sevens(case)
    assert out[-1].isnan().all()
    assert_right_or_nan(out, want)


@pytest.mark.archs(90)
@each(("index", "offset", "spoilt"), [(0, -5, {0}), (3, 10**9, {2}), (3, 600, {2})])
def test_corrupt_kv_offsets_give_nan_in_their_own_rows(index, offset, spoilt):
    case = PrefillCase([(150, 600), (20, 50), (140, 140)], page_size=None, filler=0)
    want = case.run()
    case.kv_offsets[index] = offset
    assert_nan_in(case, spoilt, run_over_sevens(case), want)


@paged_or_not
def test_an_understated_max_q_len_leaves_no_stale_row(page_size):
    case = PrefillCase([(400, 400), (20, 50)], page_size=page_size)
    want, _ = case.run()
    case.max_q_len = 20
    out, _ = run_over_sevens(case)
    assert_right_or_nan(out, want)
    assert out[400:].isfinite().all()


@paged_or_not
def test_padded_query_rows_are_left_alone(page_size):
    case = PrefillCase([(70, 70), (133, 300), (0, 0), (0, 0)], page_size=page_size)
    case.query = torch.cat((case.query, torch.full_like(case.query, math.nan)))
    out, lse = run_over_sevens(case)
    case.compare(out, lse)
    assert (out[203:] == 7).all()
    assert (lse[203:] == 7).all()


@paged_or_not
def test_offsets_beyond_the_query_write_nothing_there(page_size):
    case = PrefillCase([(70, 70), (200, 300), (30, 30)], page_size=page_size)
    want, _ = case.run()
    out, lse = (x.fill_(7) for x in case.poisoned())
    case.query = case.query[:100]
    case.call(out=out[:100], lse=lse[:100])
    torch.testing.assert_close(out[:70], want[:70], atol=2e-2, rtol=2e-2)
    assert out[70:100].isnan().all()  # they would see keys that come after them
    assert (out[100:] == 7).all()
    assert (lse[100:] == 7).all()


@each("seed", range(48))
def test_random_combinations(seed):
    rng = random.Random(seed)
    dtype, kv_dtype = rng.choice(DTYPE_PAIRS)
    head_dim, head_dim_v = rng.choice([*WIDTHS, (48, 48), (112, 112)])
    kv_heads = rng.choice([2, 3, 4])
    heads = kv_heads * rng.randint(2, 7)
    q_lens = [int(rng.lognormvariate(3.5, 1.5)) % 600 for _ in range(rng.choice([1, 2, 7, 40]))]
    case = PrefillCase(
        [(q_len, max(q_len + rng.choice([0, rng.randint(-20, 500)]), 0)) for q_len in q_lens],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        page_size=rng.choice([None, 1 << rng.randint(0, 8)]),
        dtype=dtype,
        kv_dtype=kv_dtype,
        seed=seed,
    )
    masks = [
        {},
        {"causal": False},
        {"window_left": rng.randrange(400)},
        {"chunk_size": 1 << rng.randint(3, 9)},
        {"alibi": True},
    ]
    case.check(
        out_dtype=rng.choice([BF16, FP16]),
        pdl=rng.random() < 0.5,
        soft_cap=rng.choice([None, 5.0]),
        sinks=rng.choice([None, torch.linspace(-2, 4, heads, device="cuda")]),
        k_scale=rng.choice([None, torch.linspace(0.5, 1.5, kv_heads, device="cuda")]),
        **rng.choice(masks),
    )
