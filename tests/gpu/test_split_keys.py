"""Prefill that splits long requests' keys and runs thin requests beside others, against float64."""

import math
from itertools import accumulate

import pytest
import torch

import cubin_dispatch
from tests.gpu.graphs import captured
from tests.gpu.helpers import on_few_sms
from tests.support.steps import (
    Buffers,
    Step,
    assert_same_bits,
    check_in_workspace,
    pieces_and_groups,
    step_of_large_logits,
    step_spec,
)
from tools.cases.calls import poisoned_outputs
from tools.cases.realistic import NOISE, OUTLIERS, with_sink
from tools.cases.requests import Requests
from tools.cases.spec import BF16, DTYPE_NAMES, E4M3, FP16, PREFILL_DTYPES

# (query tokens, keys)
SHAPES = {
    "turns": [(40, 9001), (1, 5000), (70, 2100), (20, 20)],
    "pairs": [(400, 6007)],  # enough tiles for clusters
    "mixed": [
        (1, 7000), (0, 0), (300, 2500), (4, 1025), (1, 1), (16, 3000), (17, 3000), (0, 900),
        (130, 130), *((1 + i % 3, 5 + 211 * i) for i in range(20)), (33, 6000), (1, 129),
    ],
    "chunk": [(1540, 1900), *((1 + i % 2, 1 + 333 * i) for i in range(20))],  # pairs of heads
    "prompts": [(700, 700)] * 8,  # enough tiles to fill the GPU
}  # fmt: skip


def spec_of(shape, **fields):
    return step_spec(Requests(SHAPES[shape] if isinstance(shape, str) else shape), **fields)


def step_of(shape, **fields):
    return Step(spec_of(shape, **fields))


def each(names, values):
    def named(value):
        return DTYPE_NAMES[value] if isinstance(value, torch.dtype) else str(value)

    return pytest.mark.parametrize(names, values, ids=named)


each_shape = each("shape", ["turns", "pairs", "mixed", "chunk"])


@pytest.mark.archs(90)
@each("shape", ["turns", "pairs", "mixed", "prompts"])
def test_keys_are_split_only_when_tiles_are_few(shape):
    assert (pieces_and_groups(step_of(shape))[0] > 0) == (shape != "prompts")


def last_wave(others=(), **fields):
    """Ten pairs of token tiles for each of 8 heads, where the GPU has room for some 66 pairs."""
    return step_of([*others, (600, 5000)], heads=32, kv_heads=8, data=NOISE, **fields)


@pytest.mark.archs(90)
def test_only_the_last_wave_is_cut():
    pieces_if_all_were_halved = 2 * 10 * 8 * 2
    assert 0 < pieces_and_groups(last_wave())[0] < pieces_if_all_were_halved


@each(
    "fields",
    [
        {"has_sinks": True},
        {"others": [(1, 300), (0, 0)]},
        {"page_size": None},
        {"options": {"window_left": 4000, "alibi": True}},
        {"options": {"chunk_size": 8192}},
    ],
)
def test_a_last_wave_that_is_cut(fields):
    last_wave(**fields).check()


@each("shape", ["pairs", "mixed"])
@each(("dtype", "kv_dtype"), PREFILL_DTYPES)
def test_every_dtype(dtype, kv_dtype, shape):
    step_of(shape, dtypes=(dtype, kv_dtype), data=with_sink(4)).check()


@each(
    ("widths", "heads", "kv_heads", "page_size"),
    [
        ((64, 64), 8, 1, 1),
        ((80, 80), 14, 2, 24),
        ((128, 128), 3, 3, None),
        ((192, 128), 4, 4, None),
        ((256, 256), 32, 8, 256),
        ((128, 128), 130, 1, 16),
    ],
)
def test_other_heads_and_pages(widths, heads, kv_heads, page_size):
    fields = {"widths": widths, "heads": heads, "kv_heads": kv_heads, "page_size": page_size}
    step_of("turns", data=NOISE, **fields).check()


@each(("shape", "page_size"), [("pairs", None), ("mixed", 16)])
@each(
    "options",
    [
        {"causal": False},
        {"window_left": 2999},
        {"chunk_size": 4096},
        {"alibi": True},
        {"soft_cap": 5.0, "out_scale": -3.0, "softmax_scale": -0.1},
    ],
)
def test_options(options, shape, page_size):
    step_of(shape, page_size=page_size, options=options, data=NOISE).check()


@each(("shape", "page_size"), [("pairs", 16), ("turns", None), ("mixed", 3)])
@each("mask", ["bits", "blocks", "items"])
def test_custom_masks(mask, shape, page_size):
    options = {"causal": mask == "items"}
    step_of(shape, page_size=page_size, mask=mask, options=options, data=NOISE).check()


@each("seen", [[], [0], [4500], [0, 9000]])
def test_a_mask_that_leaves_most_pieces_without_a_key(seen):
    step = step_of([(40, 9001)], mask="bits", options={"causal": False}, data=NOISE)
    bits = step.batch.bits.view(40, 9001)
    bits.zero_()[::2, seen] = True
    step.rebind()
    step.check()


@each(("dtype", "kv_dtype"), [(BF16, BF16), (E4M3, E4M3)])
def test_scales_for_each_head(dtype, kv_dtype):
    step_of("turns", dtypes=(dtype, kv_dtype)).check_with_head_scales()


@each("dtype", [BF16, E4M3])
def test_e4m3_output(dtype):
    step_of("mixed", dtypes=(dtype, dtype), e4m3_output=True).check()


@each("data", [OUTLIERS, with_sink(14)])
def test_pieces_whose_logits_are_far_from_zero_or_from_each_other(data):
    step_of("turns", data=data).check()


@each_shape
def test_a_sink_counts_once(shape):
    """Some of these sinks weigh as much as all the keys."""
    step = step_of(shape, has_sinks=True, data=NOISE)
    step.batch.sinks.copy_(torch.tensor([-math.inf, -3, 0, 7, 8, 9, 10, 12]))
    step.check()


@each("has_sinks", [False, True])
def test_rows_with_no_keys_beside_split_ones(has_sinks):
    step_of([(3, 0), (40, 9001), (70, 0), (90, 20), (1, 4000)], has_sinks=has_sinks).check()


def test_a_split_request_with_more_tokens_than_keys():
    step_of([(2200, 2100)], heads=1, kv_heads=1).check()


def test_one_tile_over_128k_keys():
    step_of([(20, 131_072)], heads=4, kv_heads=1).check()


@each("sign", [1, -1])
@each(("dtype", "magnitude"), [(FP16, 7000.0), (BF16, 7000.0)])
def test_equal_large_logits_average_the_values(dtype, magnitude, sign):
    step = step_of_large_logits(spec_of("turns", dtypes=(dtype, dtype)), magnitude, sign)
    step.compare(*step.run(), limit=1e-2)


@each("page_size", [1, 16])
def test_table_entries_that_no_token_needs_may_hold_anything(page_size):
    step = step_of("turns", page_size=page_size, options={"window_left": 2999})
    want = step.run()
    step.compare(*want)
    step.table[step.table < 0] = 2**31 - 1
    step.table[0, : (9001 - 40 - 2999) // page_size] = -5
    assert_same_bits(step.run(), want)


@each("page_size", [3, 16])
@each("key", [0, 2500, 4990])
def test_a_bad_page_in_any_piece_gives_nan_in_its_own_request(key, page_size):
    step = step_of([*SHAPES["turns"], (2, 6000)], page_size=page_size)
    step.table[0, key // page_size] = len(step.cache[0])
    step.table[1, key // page_size] = -1
    step.check_nan_in({0, 1})


def test_a_bad_page_gives_nan_in_both_ctas_of_a_cluster():
    step = step_of([(400, 6007), (400, 3000)])
    step.table[0, 200] = -1
    step.check_nan_in({0})


@each("length", [-3, 2**31 - 1])
def test_a_bad_length_gives_nan_in_its_own_request(length):
    step = step_of("mixed")
    step.kv_lens[[0, 2]] = length
    step.check_nan_in({0, 2})


def test_separate_k_and_v_tables():
    step = step_of("turns")
    keys, values = step.cache
    step.cache = keys, values.flip(0)
    step.table = torch.stack((step.table, len(values) - 1 - step.table), 1)
    step.check()


@each("least_tokens", [0, 16_384])  # the padding brings clusters
@each("dtype", [BF16, E4M3])
def test_one_graph_serves_any_mix(dtype, least_tokens):
    steps = [step_of(shape, dtypes=(dtype, dtype)) for shape in (*SHAPES, [(1, 9000)] * 5)]
    buffers = Buffers(steps, least_tokens)
    buffers.load(steps[0])
    graph = captured(buffers.call)
    for step in (*steps, steps[0]):
        buffers.check(step, graph.replay)


@each("size", [32, 1 << 20, 4 << 20, 120 << 20])
def test_a_workspace_may_be_dirty_or_small(size):
    check_in_workspace([step_of("turns"), step_of("mixed")], size)


@each(("dtype", "kv_dtype", "page_size"), [(BF16, BF16, 16), (FP16, E4M3, 3), (E4M3, E4M3, 64)])
@each("options", [{}, {"window_left": 2500}])
def test_an_invariant_token_has_the_same_bits_decoded_or_prefilled(
    options, dtype, kv_dtype, page_size
):
    """The rows all have the prompt's pages, so without invariance they would be split or shared."""
    options = {"batch_invariant": True, **options}
    prompt = step_of([(4200, 4200)], dtypes=(dtype, kv_dtype), page_size=page_size, options=options)
    whole = prompt.run()
    prompt.compare(*whole)
    rows = [(p, p + 1) for p in (0, 127, 128, 1023, *range(2047, 4200, 31), 4199)]
    for spans in ([*rows[:9], (3000, 3100), (4000, 4004), *rows[9:]], rows[-1:]):
        tokens = [token for span in spans for token in range(*span)]
        query, out, lse = (torch.cat([x[a:b] for a, b in spans]) for x in (prompt.query, *whole))
        got = [x[: len(tokens)] for x in poisoned_outputs(prompt.batch)]
        cubin_dispatch.prefill(
            query, prompt.cache, prompt.table.repeat(len(spans), 1),
            prompt.kv_lens.new_tensor([end for _, end in spans]),
            prompt.kv_lens.new_tensor([0, *accumulate(b - a for a, b in spans)]),
            max(b - a for a, b in spans), out=got[0], lse=got[1], **options,
        )  # fmt: skip
        assert_same_bits(got, (out, lse))


@each_shape
def test_few_sms_give_the_same_bits(shape):
    step = step_of(shape)
    want, (out, lse) = step.run(), poisoned_outputs(step.batch)
    step.compare(*want)
    with on_few_sms():
        step.call(out=out, lse=lse)
    assert_same_bits((out, lse), want)
