"""Heads wider than 256, whose columns decode divides among warps, and prefill between two CTAs."""

from dataclasses import replace
from random import Random

import pytest
import torch

from tests.gpu.helpers import on_few_sms
from tests.support.steps import Step, pieces_and_groups, step_of_large_logits, step_spec
from tools.cases.realistic import NOISE, OUTLIERS
from tools.cases.requests import Requests
from tools.cases.spec import BF16, DECODE_DTYPES, E4M3, E5M2, FP16, PREFILL_DTYPES

DRAFTS = Requests([(4, 3000), (1, 1), (3, 2), (0, 70), (4, 129), (2, 0), (4, 4)])
TOKENS = Requests([(1, n) for n in (1, 31, 32, 33, 0, 64, 65, 9000, 700)])
PROMPTS = Requests([(700, 1001), (1, 1), (37, 37), (3, 0), (130, 531), (0, 9), (9, 4)])
TURNS = Requests([(40, 9001), (1, 5000), (70, 2100)])
# Warps and warpgroups have rows in some of a CTA's work tiles, and none in others.
CROWD = Requests([(1 + i * 7 % 37, 40 + i * 13 % 200) for i in range(300)])
SHARING = Requests([(20, 90), (1, 700)])
SHARING.add_group(2100, [(1 + (i % 16 == 3), 2 + i % 40) for i in range(64)])


def wide(requests, **fields):
    return step_spec(requests, Random(0), widths=(512, 512), **fields)


CALLS = {
    "decode": replace(wide(TOKENS), kind="decode"),
    "drafts": replace(wide(DRAFTS), kind="decode"),
    "gathered_drafts": replace(wide(DRAFTS, page_size=3, heads=20), kind="decode"),
    "prefill": wide(PROMPTS),
    "ragged": wide(PROMPTS, page_size=None),
    "gathered": wide(PROMPTS, page_size=3),
    "split": wide(TURNS),
    "crowd": wide(CROWD),
    "shared": wide(SHARING),
}
DECODES = [name for name, spec in CALLS.items() if spec.kind == "decode"]
PREFILLS = [name for name in CALLS if name not in DECODES]
WIDENED = [(BF16, E5M2), (FP16, E5M2)]


def each(names, values):
    return pytest.mark.parametrize(names, values, ids=lambda x: str(x).replace("torch.", ""))


def step_of(call, **fields):
    return Step(replace(CALLS[call], **fields))


@each("call", DECODES)
@each("dtypes", DECODE_DTYPES + WIDENED)
@pytest.mark.usefixtures("either_kernel")
def test_every_decode_cubin(dtypes, call):
    step_of(call, dtypes=dtypes, data=OUTLIERS).check()


@each("call", PREFILLS)
@each("dtypes", PREFILL_DTYPES + WIDENED)
def test_every_prefill_cubin(dtypes, call):
    step_of(call, dtypes=dtypes, data=NOISE).check()


@each("mask", ["bits", "blocks", "items", "ranges"])
@each("dtypes", PREFILL_DTYPES)
def test_custom_masks(dtypes, mask):
    requests = Requests([(500, 1001), (1, 1), (37, 37), (40, 5000)]).fields()
    options = {"causal": mask == "items"}
    step_of("prefill", **requests, dtypes=dtypes, mask=mask, options=options).check()


def test_a_tree_of_drafts():
    requests = Requests([(7, 3000), (2, 2), (7, 70)]).fields()
    step_of("drafts", **requests, mask="tree").check()


@each("call", CALLS)
@each(
    ("widths", "kv_dtype"),
    [((264, 264), BF16), ((392, 72), BF16), ((128, 504), BF16), ((272, 400), E4M3)],
)
@pytest.mark.usefixtures("either_kernel")
def test_other_widths_run_in_the_same_kernels(widths, kv_dtype, call):
    step_of(call, widths=widths, dtypes=(BF16, kv_dtype), data=NOISE).check()


@each("call", ["decode", "drafts", "prefill", "gathered", "split"])
@each(
    "fields",
    [
        {"options": {"window_left": 100, "soft_cap": 5.0}, "kv_layout": "HND"},
        {"options": {"causal": False, "window_right": 2}},
        {"has_alibi_slopes": True},
        {"options": {"lse_base": "ln", "out_scale": 3.0}, "has_sinks": True},
        {"e4m3_output": True},
    ],
)
@pytest.mark.usefixtures("either_kernel")
def test_options(fields, call):
    step_of(call, **fields).check()


@each("call", ["prefill", "shared"])
def test_scales_for_each_head(call):
    step_of(call, dtypes=(BF16, E4M3)).check_with_head_scales()


@each("call", ["drafts", "prefill"])
@pytest.mark.usefixtures("either_kernel")
def test_parts_of_a_query_that_differ_in_size_over_an_8_bit_cache(call):
    """Each part of a bf16 query becomes fp16 on a scale of its own."""
    step = step_of(call, dtypes=(BF16, E4M3), data=NOISE)
    sizes = torch.tensor([2.0, 0.1, 0.0, 0.3], dtype=BF16, device="cuda")
    step.batch.query *= sizes.repeat_interleave(128)
    step.rebind()
    step.check()


@each("call", ["decode", "split"])
@each("sign", [1, -1])
def test_large_logits(sign, call):
    step_of_large_logits(CALLS[call], 4096.0, sign).check()


def test_keys_are_split_and_prefixes_shared():
    assert pieces_and_groups(step_of("split"))[0] > 0
    assert pieces_and_groups(step_of("shared"))[1] == 1


@each("call", ["prefill", "gathered", "split"])
def test_a_page_outside_the_pool_makes_all_its_requests_columns_nan(call):
    step = step_of(call, **Requests([(3, 2000), (70, 300)]).fields())
    step.table[0, 5] = len(step.cache[0])
    step.check_nan_in([0])


@each("call", ["decode", "split", "shared"])
def test_on_few_sms(call):
    step = step_of(call)
    with on_few_sms():
        result = step.run()
    step.compare(*result)
