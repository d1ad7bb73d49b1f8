"""What single models need: two-sided windows, ALiBi slopes, key ranges and uncommon types."""

import math
from dataclasses import replace

import pytest
import torch

import cubin_dispatch
from tests.support.cases import int32
from tests.support.steps import Step, step_spec
from tools.cases.requests import Requests
from tools.cases.spec import BF16, E4M3, E5M2, FP16, Spec
from tools.soak.recipes import mla_spec

DRAFTS = Requests([(4, 3000), (1, 1), (3, 2), (0, 70), (4, 129), (2, 0), (4, 4)])
PROMPTS = Requests([(700, 1001), (1, 1), (37, 37), (3, 0), (130, 531), (0, 9), (9, 4)])
TURNS = Requests([(40, 9001), (1, 5000), (70, 2100)])
CALLS = {
    "decode": replace(step_spec(DRAFTS), kind="decode"),
    "prefill": step_spec(PROMPTS),
    "ragged": step_spec(PROMPTS, page_size=None),
    "gathered": step_spec(PROMPTS, page_size=3),
    "split": step_spec(TURNS),
}
each_call = pytest.mark.parametrize("call", CALLS)
each_kernel = pytest.mark.parametrize("kind", ["decode", "prefill"])


def check(call, **fields):
    Step(replace(CALLS[call], **fields)).check()


def counting_values(kind, q_len, kv_len, heads=1, **options):
    """The first output column, where Q is 0 and each value is its own position."""
    values = torch.arange(kv_len).to(FP16)[:, None, None].expand(-1, 1, 64)
    tokens = (torch.zeros(q_len, heads, 64), torch.ones(kv_len, 1, 64), values.contiguous())
    page_size = 16 if kind == "decode" else None
    spec = Spec(kind, [q_len], [kv_len], (FP16, FP16), heads, 1, (64, 64), page_size)
    out, _ = Step(spec, tuple(x.cuda() for x in tokens)).run(**options)
    return out[..., 0].flatten().tolist()


@each_kernel
def test_a_window_of_one_token_to_each_side(kind):
    means = counting_values(kind, 6, 6, causal=False, window_left=1, window_right=1)
    assert means == [0.5, 1, 2, 3, 4, 4.5]


def test_drafts_without_causality_all_see_every_key():
    assert counting_values("decode", 4, 8, causal=False) == [3.5] * 4


@each_kernel
def test_a_ranks_slice_of_the_alibi_slopes(kind):
    slopes = 2.0 ** -torch.arange(5, 9, device="cuda")
    means = counting_values(kind, 1, 64, heads=4, alibi_slopes=slopes)
    assert means == pytest.approx([41.5, 36.7, 34.2, 32.8], abs=0.07)


def test_key_ranges_may_be_empty_or_reach_outside_the_request():
    ranges = [(0, 2), (3, 3), (5, 1), (-(1 << 31), (1 << 31) - 1), (6, 99), (99, 200)]
    means = counting_values("prefill", 6, 8, causal=False, key_ranges=int32(ranges, "cuda"))
    assert means == [0.5, 0, 0, 3.5, 6.5, 0]


@each_call
@pytest.mark.parametrize(
    ("left", "right"), [(None, None), (None, 0), (None, 2), (64, 64), (0, 300), (5, 1 << 40)]
)
def test_windows_without_causality(call, left, right):
    check(call, options={"causal": False, "window_left": left, "window_right": right})


@each_call
@pytest.mark.parametrize("options", [{}, {"soft_cap": 20.0, "window_left": 500}], ids=str)
def test_alibi_slopes(call, options):
    check(call, has_alibi_slopes=True, options=options)


@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 12), (14, 2), (32, 1)])
def test_the_standard_slopes_in_decode(heads, kv_heads):
    check("decode", heads=heads, kv_heads=kv_heads, options={"alibi": True})


@pytest.mark.parametrize("call", ["prefill", "ragged", "gathered", "split"])
@pytest.mark.parametrize(
    "options", [{"causal": False}, {}, {"causal": False, "window_left": 100}], ids=str
)
def test_key_ranges(call, options):
    check(call, mask="ranges", options=options)


def test_key_ranges_in_pairs_of_ctas():
    Step(step_spec(Requests([(1500, 2000)]), mask="ranges", options={"causal": False})).check()


@each_call
@pytest.mark.parametrize("widths", [(8, 8), (72, 72), (136, 120), (248, 40)])
def test_head_dims_that_are_multiples_of_8(call, widths):
    check(call, widths=widths)


@each_call
@pytest.mark.parametrize(("dtype", "width"), [(BF16, 64), (FP16, 128), (BF16, 256)])
def test_a_16_bit_query_over_an_e5m2_cache(call, dtype, width):
    check(call, dtypes=(dtype, E5M2), widths=(width, width))


@pytest.mark.parametrize("sinks_dtype", [BF16, FP16])
@pytest.mark.parametrize("call", ["decode", "prefill", "split", "mla", "mla_e4m3"])
def test_16_bit_sinks_and_a_natural_log(call, sinks_dtype):
    latent = mla_spec(E4M3 if "e4m3" in call else BF16, 512, ([1, 1, 1], [3000, 0, 70]), heads=16)
    fields = {"has_sinks": True, "sinks_dtype": sinks_dtype, "options": {"lse_base": "ln"}}
    Step(replace(CALLS.get(call, latent), **fields)).check()


@pytest.mark.parametrize("in_place", [False, True])
def test_merging_natural_logs(in_place):
    """Weights of 1 and 3, of 1 and none, and of none."""
    values = [torch.full((3, 1, 8), x, dtype=BF16, device="cuda") for x in (4.0, 8.0)]
    sums = torch.tensor([[1.0, 1.0, 0.0], [3.0, 0.0, 0.0]], device="cuda")
    first, second = sums.log()[..., None]
    out, lse = cubin_dispatch.merge(
        values[0], first, values[1], second, in_place=in_place, lse_base="ln"
    )
    assert out[:, 0, 0].tolist() == [7, 4, 0]
    assert lse.flatten().tolist() == pytest.approx([math.log(4), 0, -math.inf], abs=1e-5)
