"""The wrappers under torch.compile, up to the launch."""

from functools import partial

import pytest
import torch

import cubin_dispatch
from tests.support.compile_cases import counting_graphs, without_addresses
from tests.support.prefill_calls import context, single
from tests.support.wrapper_cases import WRAPPERS, Batch, Blocks, graph_buffers

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def launches():
    torch.compiler.reset()
    with cubin_dispatch.dry_run() as recorded:
        yield recorded


def batch(kind, lens):
    requests = [(1 if kind == "decode" else length // 4, length) for length in lens]
    return (
        Blocks(40, 64, 16, 16, device="cpu")
        if kind == "sparse"
        else Batch(kind, requests, device="cpu")
    )


def assert_traced_whole(launches, call):
    eager, traced = call(), counting_graphs(call)[0]()
    assert without_addresses(launches[0]) == without_addresses(launches[1])
    assert [(x.shape, x.dtype) for x in eager] == [(x.shape, x.dtype) for x in traced]


@pytest.mark.parametrize("kind", [*WRAPPERS, "sparse"])
@pytest.mark.parametrize("scales", [(), (0.5, torch.ones(1), torch.ones(2))])
def test_run(launches, kind, scales):
    case = batch(kind, [20, 40])
    wrapper, tensors = case.planned(), case.tensors
    assert_traced_whole(launches, lambda: wrapper.run(*tensors, *scales, return_lse=True))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_forward(launches, kind):
    case = batch(kind, [20, 40])
    wrapper, tensors = case.planned(), case.tensors
    assert_traced_whole(launches, lambda: wrapper.forward_return_lse(*tensors, sm_scale=0.5))


def test_slopes_and_a_window_to_the_right(launches):
    case = Batch("decode", [(2, 20)], device="cpu")
    slopes = {"pos_encoding_mode": "ALIBI", "alibi_slopes": torch.ones(case.query.shape[1])}
    for wrapper in (case.planned(**slopes), case.planned(window_right=1)):
        launches.clear()
        assert_traced_whole(launches, partial(wrapper.run_return_lse, *case.tensors))


def test_variable_windows(launches):
    call, keys = context(batch("paged", [20, 40])), torch.arange(15).int()
    bounds = {"variable_window_token_starts": keys, "variable_window_token_ends": keys + 2}
    assert_traced_whole(launches, lambda: call(return_lse=True, **bounds))


def test_a_single_request_with_a_mask(launches):
    case = batch("ragged", [20])
    (mask,) = case.random_masks()
    assert_traced_whole(launches, lambda: single(case, custom_mask=mask, return_lse=True))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_later_plans_in_graph_mode_need_no_new_graph(kind):
    first = batch(kind, [40, 40])
    wrapper = first.wrapper(**graph_buffers(kind, 2, "cpu"))
    run, graphs = counting_graphs(wrapper.run)
    for lens in ([40, 40], [8, 50], [33, 0]):
        wrapper.plan(**batch(kind, lens).plan_arguments())
        run(*first.tensors)
    assert len(graphs) == 1
