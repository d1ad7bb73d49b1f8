"""Prefill over requests whose page tables begin alike, against float64."""

import math
from dataclasses import replace
from random import Random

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

# With two KV heads, a group of this size is well over what the kernel finds worth sharing.
PREFIX, MEMBERS = 4200, 40
# It keeps the call from decode's kernel, and has a page to lend for each one of the prefix.
OUTSIDER = (70, PREFIX + 300)


def members(count=MEMBERS):
    """(query tokens, keys after the prefix): mostly decode rows, and some drafts."""
    q_lens = [(1, 1, 4, 1, 1, 1, 16, 1, 3)[i % 9] for i in range(count)]
    return [(q_len, q_len + 37 * i % 300) for i, q_len in enumerate(q_lens)]


def one_group():
    """Request 0 is the outsider, and the members follow."""
    requests = Requests([OUTSIDER])
    requests.add_group(PREFIX, members())
    return requests


def several_groups():
    requests = one_group()
    first = requests.add_group(PREFIX - 199, members())
    requests.add_group(PREFIX + 1500, members(12), within=(first, PREFIX - 199))
    requests.add_group(600, members(2))
    for keys in (100, 511, 512, 1030, 3999):
        requests.add(1, PREFIX, first, keys)
    requests.add(17, PREFIX + 17, 1, PREFIX)  # one token too many to join
    requests.add(0, PREFIX, 1, PREFIX)
    for lens in ((1, 5000), (0, 0), (2, 40)):
        requests.add(*lens)
    return requests


def interleaved(**fields):
    return Step(step_spec(several_groups(), Random(0), **fields))


def in_order(**fields):
    return Step(step_spec(one_group(), **fields))


def each(names, values):
    def named(value):
        return DTYPE_NAMES[value] if isinstance(value, torch.dtype) else str(value)

    return pytest.mark.parametrize(names, values, ids=named)


@pytest.mark.archs(90)
def test_the_groups_are_found():
    assert pieces_and_groups(in_order())[1] == 1
    assert pieces_and_groups(interleaved())[1] >= 2
    assert pieces_and_groups(Step(replace(in_order().spec, forks=())))[1] == 0


@each("q_len", [1, 4])
@each("kv_dtype", [BF16, E4M3])
def test_decode_shares_when_it_is_asked_to(q_len, kv_dtype):
    requests = Requests([(q_len, 3000)])
    requests.add_group(PREFIX, [(q_len, q_len + 7 * i) for i in range(MEMBERS)])
    step = Step(step_spec(requests, Random(0), dtypes=(BF16, kv_dtype)))
    operands = step.query, step.cache, step.table, step.kv_lens
    options = {"q_len": q_len, "return_lse": True, "shared_prefixes": True}
    step.compare(*cubin_dispatch.decode(*operands, **options))
    step.compare(*cubin_dispatch.plan_decode(*operands, **options).run(*operands[:2]))


@each(("dtype", "kv_dtype"), PREFILL_DTYPES)
def test_every_dtype(dtype, kv_dtype):
    interleaved(dtypes=(dtype, kv_dtype), data=with_sink(4)).check()


@each(
    ("widths", "heads", "kv_heads", "page_size"),
    [
        ((64, 64), 16, 2, 1),
        ((80, 80), 14, 2, 24),
        ((128, 128), 3, 3, 3),
        ((192, 128), 8, 2, 100),
        ((256, 256), 8, 2, 256),
        ((64, 64), 64, 2, 1024),
    ],
)
def test_other_heads_and_pages(widths, heads, kv_heads, page_size):
    fields = {"widths": widths, "heads": heads, "kv_heads": kv_heads, "page_size": page_size}
    interleaved(data=NOISE, kv_layout="HND", **fields).check()


@each("page_size", [1, 16])
def test_a_wrappers_flat_table(page_size):
    interleaved(has_flat_table=True, page_size=page_size, data=NOISE).check()


@each(
    "options",
    [
        {"causal": False},
        {"soft_cap": 5.0, "out_scale": -3.0, "softmax_scale": -0.1},
        # These must keep the kernel from sharing.
        {"window_left": 2999},
        {"chunk_size": 4096},
        {"alibi": True},
    ],
)
def test_options(options):
    in_order(options=options, data=NOISE).check()


def test_members_keep_their_own_masks():
    in_order(mask="blocks", options={"causal": False}, data=NOISE).check()


@each(("dtype", "kv_dtype"), [(BF16, BF16), (E4M3, E4M3)])
def test_scales_for_each_head(dtype, kv_dtype):
    in_order(dtypes=(dtype, kv_dtype)).check_with_head_scales()


def test_e4m3_output():
    in_order(e4m3_output=True).check()


@each("data", [OUTLIERS, with_sink(14)])
def test_a_prefix_whose_logits_are_far_from_zero_or_from_the_rest(data):
    in_order(data=data).check()


def test_a_sink_counts_once_and_rows_with_no_keys_have_only_that():
    requests = one_group()
    requests.add(2, 0)
    step = Step(step_spec(requests, Random(0), has_sinks=True, data=NOISE))
    step.batch.sinks.copy_(torch.tensor([-math.inf, -3, 0, 7, 8, 9, 10, 12]))
    step.check()


@each("sign", [1, -1])
def test_equal_large_logits_average_the_values(sign):
    step = step_of_large_logits(step_spec(one_group(), dtypes=(FP16, FP16)), 7000.0, sign)
    step.compare(*step.run(), limit=1e-2)


@each("count", [2, MEMBERS])
@each("q_len", [1, 16])
def test_identical_tables_keep_the_newest_tokens_causal(q_len, count):
    """The drafts lie in shared pages, and some of them in the last whole tile."""
    requests = Requests([OUTSIDER])
    requests.add_group(4096 * MEMBERS // count + 8, [(q_len, 0)] * count)
    step = Step(step_spec(requests, data=NOISE))
    assert torch.equal(step.table[1], step.table[2])
    step.check()


@each("page_size", [1, 16])
def test_entries_past_a_length_may_be_the_groups_pages_or_anything(page_size):
    requests = one_group()
    short = [requests.add(1, keys, 1, keys) for keys in (1, 511, 512, 1024, 2047, 4097)]
    step = Step(step_spec(requests, page_size=page_size, data=NOISE))
    step.table[short] = step.table[1].clone()
    step.table[step.table < 0] = 2**31 - 1
    step.check()


@each("page_size", [1, 16])
@each("strays", [[1], [2, 7, 20, 33, MEMBERS]])
def test_tables_that_differ_in_one_early_page(strays, page_size):
    """They agree at every key that ends a power of two, so sampling the tables is not enough."""
    step = in_order(page_size=page_size, data=NOISE)
    for request, key in zip(strays, (700, 0, 300, 1500, 4000), strict=False):
        step.table[request, key // page_size] = step.table[0, key // page_size]
    step.follow_tables()
    step.check()


@each("differing", [None, "k", "v"])
def test_separate_k_and_v_tables(differing):
    step = in_order(data=NOISE)
    keys, values = step.cache
    step.cache = keys, values.flip(0)
    step.table = torch.stack((step.table, len(values) - 1 - step.table), 1)
    if differing:
        table = step.table[:, "kv".index(differing)]
        table[5, :200], table[9, 40] = table[0, :200], table[0, 40]
    step.follow_tables()
    step.check()


@each(
    ("requests", "key"),
    [([1], 0), ([7], 2500), ([3, 8], PREFIX + 8), (range(1, MEMBERS + 1), 2500)],
)
@each("page_size", [3, 16])
def test_a_bad_page_gives_nan_in_the_requests_that_have_it(requests, key, page_size):
    step = in_order(page_size=page_size)
    step.table[list(requests), key // page_size] = len(step.cache[0])
    step.check_nan_in(requests)


@each("length", [-3, 2**31 - 1])
def test_a_bad_length_gives_nan_in_its_own_request(length):
    step = in_order()
    step.kv_lens[[1, 7]] = length
    step.check_nan_in({1, 7})


def test_a_member_full_of_nan_leaves_the_others_alone():
    step = in_order()
    rows = step.want.owners == 7
    step.query[rows] = math.nan
    out, lse = step.run()
    out[rows], lse[rows] = step.want.out[rows].to(out.dtype), step.want.lse[rows].float()
    step.compare(out, lse)


@each(("groups", "count", "q_len"), [(1, 1023, 1), (1, 1500, 1), (250, 4, 1), (2, 500, 16)])
def test_more_sharing_than_may_fit(groups, count, q_len):
    requests = Requests([(70, 70)])
    for _ in range(groups):
        requests.add_group(640, [(q_len, q_len + i % 50) for i in range(count)])
    Step(step_spec(requests, Random(0), kv_heads=1, widths=(64, 64), data=NOISE)).check()


@each("least_tokens", [0, 49_152])  # the padding brings clusters
def test_one_graph_follows_the_sharing_as_it_comes_and_goes(least_tokens):
    shared, other = interleaved(data=NOISE), in_order(data=NOISE)
    no_longer = Step(replace(shared.spec, forks=()))
    split = Step(step_spec(Requests([(40, 5000)])))
    buffers = Buffers([shared, no_longer, other, split], least_tokens)
    buffers.load(no_longer)
    graph = captured(buffers.call)
    for step in (shared, no_longer, other, split, shared):
        buffers.check(step, graph.replay)


@each("size", [32, 1 << 20, 120 << 20])
def test_a_workspace_may_be_dirty_or_small(size):
    check_in_workspace([interleaved(), in_order()], size)


def test_invariant_bits_do_not_depend_on_sharing():
    shared = in_order(options={"batch_invariant": True})
    batch = shared.batch
    apart = Step(replace(shared.spec, forks=()), (batch.query, batch.keys, batch.values))
    want = apart.run()
    apart.compare(*want)
    assert_same_bits(shared.run(), want)


def test_few_sms_give_the_same_bits():
    step = interleaved()
    want, (out, lse) = step.run(), poisoned_outputs(step.batch)
    step.compare(*want)
    with on_few_sms():
        step.call(out=out, lse=lse)
    assert_same_bits((out, lse), want)
