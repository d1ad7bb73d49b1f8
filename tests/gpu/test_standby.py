"""Steps of decode rows alone, for which the GPU chooses between the decode and prefill kernels."""

from dataclasses import replace
from random import Random

import pytest
import torch

import cubin_dispatch
from tests.gpu.graphs import captured
from tests.gpu.helpers import on_few_sms
from tests.support.steps import (
    RESERVED_BYTES,
    Buffers,
    Step,
    assert_same_bits,
    check_in_workspace,
    step_spec,
)
from tools.cases.calls import poisoned_outputs
from tools.cases.realistic import NOISE
from tools.cases.requests import Requests
from tools.cases.spec import BF16, E4M3, FP16

PREFIX, MEMBERS = 4200, 40


def decoding(groups=1, members=MEMBERS, shuffled_by=None, **fields):
    """Request 0 shares nothing, and has a page to lend for each one of a prefix."""
    requests = Requests([(1, PREFIX + 300), (0, 0)])
    for _ in range(groups):
        requests.add_group(
            PREFIX, [(1 + 3 * (i % 7 == 2), 4 + 37 * i % 300) for i in range(members)]
        )
    return Step(step_spec(requests, shuffled_by, **fields))


def unshared(step):
    return Step(replace(step.spec, forks=()))


def verdict_and_groups(step):
    workspace = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda")
    step.compare(*step.run_in(workspace))
    words = workspace[RESERVED_BYTES:].view(torch.int32)  # see kernels/hopper/prefill/scratch.cuh
    return int(words[0]) % 2, int(words[32])


@pytest.mark.archs(90)
def test_prefill_takes_the_step_only_if_it_shares():
    step = decoding(groups=2, data=NOISE)
    for _ in range(2):  # the second call finds the groups saved
        assert verdict_and_groups(step) == (1, 2)
    assert verdict_and_groups(unshared(step)) == (0, 0)


def test_a_step_that_shares_nothing_has_the_bits_of_decode():
    step = Step(step_spec(Requests((1, 50 * i + 1) for i in range(MEMBERS))))
    operands = step.query, step.cache, step.table, step.kv_lens
    want = cubin_dispatch.decode(*operands, return_lse=True)
    step.compare(*want)
    assert_same_bits(cubin_dispatch.decode(*operands, return_lse=True, shared_prefixes=True), want)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtypes": (BF16, E4M3)},
        {"dtypes": (FP16, FP16), "widths": (64, 64), "kv_layout": "HND"},
        {"widths": (256, 256), "page_size": 256},
        {"page_size": 3},
        {"has_flat_table": True},
        {"has_sinks": True, "options": {"soft_cap": 5.0}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_either_kernel_is_right(fields):
    step = decoding(groups=2, shuffled_by=Random(0), **fields)
    step.check()
    unshared(step).check()


@pytest.mark.parametrize("page_size", [1, 16])
def test_saved_groups_do_not_outlive_a_change_to_one_entry(page_size):
    """The lengths stay, and so do the entries at which the kernels glance."""
    step = decoding(page_size=page_size, data=NOISE)
    table, first = step.table.clone(), step.run()
    for request, key in ((2, 0), (9, 700), (MEMBERS + 1, 4000)):
        step.table[request, key // page_size] = table[0, key // page_size]
        step.follow_tables()
        step.check()
        step.table.copy_(table)
        assert_same_bits(step.run(), first)


def test_one_graph_follows_the_verdict():
    one, two = decoding(data=NOISE), decoding(groups=2, shuffled_by=Random(0), data=NOISE)
    none = unshared(two)
    buffers = Buffers([one, two, none], max_q_len=4)
    buffers.load(none)
    graph = captured(buffers.call)
    for step in (one, none, two, one, none, none, two):
        buffers.check(step, graph.replay)


def test_steps_of_both_kinds_follow_each_other_on_two_streams():
    steps = [decoding(data=NOISE), decoding(groups=2, data=NOISE)]
    steps.append(unshared(steps[0]))
    wanted, streams = [step.run() for step in steps], [torch.cuda.Stream() for _ in range(2)]
    order = Random(0).choices(range(len(steps)), k=120)
    outputs = [poisoned_outputs(steps[i].batch) for i in order]
    torch.cuda.synchronize()
    for turn, (i, (out, lse)) in enumerate(zip(order, outputs, strict=True)):
        with torch.cuda.stream(streams[turn % 2]):
            steps[i].call(out=out, lse=lse)
    torch.cuda.synchronize()
    for i, got in zip(order, outputs, strict=True):
        assert_same_bits(got, wanted[i])


def test_the_next_kernel_sees_the_whole_result():
    """It follows the idle launch, which must not end before the one that does the work."""
    step = unshared(decoding(data=NOISE))
    (want, _), (out, lse) = step.run(), poisoned_outputs(step.batch)
    pool = torch.zeros(1, len(out), *out.shape[1:], dtype=out.dtype, device="cuda")
    pools, slots = (pool, pool.clone()), torch.arange(len(out), device="cuda")

    def attend_and_copy():
        out.zero_()
        step.call(out=out, lse=lse)
        cubin_dispatch.write_cache(out, out, pools, slots)

    graph = captured(attend_and_copy)
    for _ in range(20):
        graph.replay()
        assert torch.equal(pool[0], want)


@pytest.mark.parametrize("size", [32, 1 << 20, 120 << 20])
def test_a_workspace_may_be_dirty_or_small(size):
    step = decoding()
    check_in_workspace([step, unshared(step)], size)
    check_in_workspace([unshared(step), step], size)


def test_a_bad_length_or_page_gives_nan_in_its_own_request():
    for step in (shared := decoding(), unshared(shared)):
        step.kv_lens[[3, 4]] = torch.tensor([-3, 2**31 - 1], dtype=torch.int32, device="cuda")
        step.table[7, 100] = len(step.cache[0])
        step.check_nan_in({3, 4, 7})


def test_more_requests_than_are_looked_at():
    requests = Requests()
    requests.add_group(640, [(1, 1 + i % 50) for i in range(1500)])
    Step(step_spec(requests, heads=4, kv_heads=1, widths=(64, 64), data=NOISE)).check()


def test_few_sms_give_the_same_bits():
    for step in (shared := decoding(), unshared(shared)):
        want, (out, lse) = step.run(), poisoned_outputs(step.batch)
        with on_few_sms():
            step.call(out=out, lse=lse)
        assert_same_bits((out, lse), want)
