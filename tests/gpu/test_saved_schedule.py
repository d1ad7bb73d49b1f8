"""Prefill keeps its schedule between launches. No call may get one that was made for another."""

import pytest
import torch

from tests.gpu.graphs import captured
from tests.support.steps import Buffers, Step, assert_same_bits, step_spec
from tools.cases.calls import poisoned_outputs
from tools.cases.realistic import NOISE
from tools.cases.requests import Requests

LENS = [(1, 3000), (40, 2049), (1, 129), (4, 700), *((1, 50 + 31 * i) for i in range(40))]


def step_of(lens, **fields):
    return Step(step_spec(Requests(lens), data=NOISE, **fields))


def changed(**requests):
    return [requests.get(f"r{i}", lens) for i, lens in enumerate(LENS)]


@pytest.mark.parametrize(
    "lens",
    [
        changed(r0=(1, 2999)),
        changed(r43=(1, 1)),
        changed(r0=LENS[2], r2=LENS[0]),
        changed(r4=LENS[36], r36=LENS[4]),  # the same lane of two windows
        changed(r1=(39, 2049), r2=(2, 129)),
    ],
)
def test_the_same_tensors_with_slightly_other_lengths(lens):
    steps = step_of(LENS), step_of(lens)
    buffers = Buffers(steps)
    buffers.load(steps[0])
    graph = captured(buffers.call)
    for step in steps * 2:
        buffers.check(step, graph.replay)


def test_the_same_lengths_with_other_options():
    choices = ({"window_left": 100}, {"window_left": 101}, {"chunk_size": 256}, {"causal": False})
    for options in choices:
        step_of(LENS, options=options).check()
    for heads, kv_heads in ((8, 2), (8, 4), (4, 4), (16, 2)):
        step_of(LENS, heads=heads, kv_heads=kv_heads).check()


def test_each_layer_keeps_its_own_scales():
    for scale in (0.05, 0.11):
        step_of(LENS, options={"softmax_scale": scale, "out_scale": 1 / scale}).check()
    step_of(LENS).check_with_head_scales()


def test_the_same_lengths_in_a_prefix_that_is_no_longer_shared():
    requests = Requests([(70, 4500)])
    requests.add_group(4200, [(1, 9)] * 40)
    step = Step(step_spec(requests, data=NOISE))
    step.check()
    step.table[7, 100] = step.table[0, 0]  # at none of the depths that are probed
    step.follow_tables()
    step.check()


def test_more_work_tiles_than_are_saved():
    step_of([(1, 1 + i % 9) for i in range(600)] + [(70, 70)], heads=16, kv_heads=16).check()


def test_streams_that_overwrite_each_others_schedules():
    steps = [step_of(lens) for lens in (LENS, changed(r0=(1, 2999)), [(9, 200), (70, 70)])]
    wanted = [step.run() for step in steps]
    streams = [torch.cuda.Stream() for _ in steps]
    outputs = [[poisoned_outputs(step.batch) for step in steps] for _ in range(100)]
    torch.cuda.synchronize()
    for turn in outputs:
        for step, stream, (out, lse) in zip(steps, streams, turn, strict=True):
            with torch.cuda.stream(stream):
                step.call(out=out, lse=lse)
    torch.cuda.synchronize()
    for i, (step, want) in enumerate(zip(steps, wanted, strict=True)):
        step.compare(*want)
        for turn in outputs:
            assert_same_bits(turn[i], want)
