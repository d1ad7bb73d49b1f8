"""A resized plan launches what a new one would, refuses what it would, and costs almost nothing."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import cubin_dispatch
from cubin_dispatch._torch import dispatch, entry
from cubin_dispatch._torch.plan import Plan
from tests.support import sized_calls
from tests.support.calls import counting_traces
from tests.support.compile_cases import as_tuple
from tests.support.sized_calls import BF16, E4M3, ENTRY_POINTS, Model, Step, call
from tests.support.wrapper_cases import WRAPPERS, Batch, workspace

BLACKWELL = [x for x in ENTRY_POINTS if x not in (sized_calls.single, sized_calls.merge)]


def sizes(most):
    return st.integers(0, 9) | st.integers(0, most)


MODELS = st.builds(
    lambda group, kv_heads, **rest: Model(group * kv_heads, kv_heads, **rest),
    group=st.sampled_from([4, 1, 5, 8]),
    kv_heads=st.sampled_from([2, 1, 8]),
    head_dim=st.sampled_from([128, 64]),
    page_size=st.sampled_from([16, 1, 64, 256]),
    dtype=st.sampled_from([BF16, BF16, E4M3]),
    window_left=st.sampled_from([-1, 500]),
    batch_invariant=st.sampled_from([False, False, True]),
    has_lse=st.booleans(),
    slices_buffers=st.booleans(),
)
STEPS = st.builds(
    Step,
    batch=sizes(200),
    q_len=st.integers(1, 4) | sizes(20),
    tokens=sizes(9000),
    width=st.integers(1, 128).map(lambda x: 8 * x) | sizes(99),
    max_kv_len=sizes(20000),
    spare_rows=st.sampled_from([0, 0, 0, 3, -1]),
    start=st.integers(0, 9),
    pages=st.sampled_from([9, 9, 9, 0, 1, 2, 40]),
)


@pytest.fixture
def gpu(driver, monkeypatch, request):
    """New tensors all have one address, so that launches can be compared byte for byte."""
    if getattr(request, "param", "hopper") == "blackwell":
        request.getfixturevalue("trtllm_bundle")
        driver.capability, driver.sm_count, driver.max_active_clusters = (10, 0), 148, 20
    monkeypatch.setattr(
        "cubin_dispatch._torch.device.allocator",
        lambda device: (
            lambda *layout: sized_calls.WORKSPACE.view(layout[2]).as_strided(*layout[:2])
        ),
    )
    monkeypatch.setattr(
        "cubin_dispatch._torch.plan.scratch_provider",
        lambda *_: lambda stream, size: ((1 << 50) + 256 * size, size, None),
    )
    return driver


def outcome(driver, work):
    driver.launches.clear()
    try:
        results = [(x.shape, x.stride(), x.dtype) for x in as_tuple(work())]
    except ValueError as refusal:
        results = type(refusal), str(refusal)
    return results, [
        (x.function.name, x.grid, x.block, x.shared_bytes, [*x.attributes], x.raw_params)
        for x in driver.launches
    ]


def assert_served_as_if_new(driver, work):
    """A plan that is not kept is made from plain integers, and so is an independent answer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entry, "run_eagerly", lambda *x: Plan(*x, False).launch(x[2]))
        expected = outcome(driver, work)
    for _ in range(3):  # resized, seen again, and repeated
        assert outcome(driver, work) == expected
    return expected[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "entry_point"),
    [*(("hopper", x) for x in ENTRY_POINTS), *(("blackwell", x) for x in BLACKWELL)],
    indirect=["gpu"],
)
@settings(max_examples=12, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(MODELS, st.lists(STEPS, min_size=12, max_size=12))
def test_a_resized_launch_is_a_new_plans_byte_for_byte(gpu, entry_point, model, steps):
    dispatch.plans.clear()
    for step in steps:
        assert_served_as_if_new(gpu, lambda step=step: call(entry_point, model, step))


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu", ["hopper", pytest.param("blackwell", marks=pytest.mark.network)], indirect=True
)
@pytest.mark.parametrize("field", ["batch", "q_len", "width", "max_kv_len"])
def test_every_threshold_of_one_size_is_noticed(gpu, field):
    for value in range(70):
        step = replace(Step(width=72, max_kv_len=4000), **{field: value * 60 ** ("kv" in field)})
        for entry_point in (sized_calls.trtllm_decode, sized_calls.trtllm_context):
            assert_served_as_if_new(gpu, lambda x=entry_point, step=step: call(x, Model(), step))


def test_a_size_beyond_its_field_is_refused_by_a_resized_plan_too(gpu):
    call(sized_calls.prefill, Model(), Step(q_len=100))
    with pytest.raises(ValueError, match="max_q_len=2147483648 does not fit"):
        call(sized_calls.prefill, Model(), Step(q_len=1 << 31))


def test_a_refusal_leaves_nothing_of_its_sizes_to_the_next_call(gpu):
    def prefill(step, shift=0):
        new = sized_calls.Tensors(Model(), step)
        query = new.new(step.tokens * 8 * 128 + shift)[shift:].view(-1, 8, 128)
        pages = (*new.pages(), new.offsets(), step.q_len)
        return cubin_dispatch.prefill(query, new.cache(), *pages, kv_layout="HND")

    usual = Step(q_len=100, tokens=300)
    expected = outcome(gpu, lambda: prefill(usual))
    with pytest.raises(ValueError, match="query starts at address"):
        prefill(replace(usual, tokens=310, start=1), shift=1)
    assert outcome(gpu, lambda: prefill(usual)) == expected


def test_threads_on_one_stream_each_launch_at_their_own_sizes(gpu):
    def work(tokens):
        return call(sized_calls.prefill, Model(), Step(q_len=100, tokens=tokens, start=tokens))

    counts, interval = [*range(300, 320)] * 10, sys.getswitchinterval()
    expected = [outcome(gpu, lambda x=x: work(x))[1][0][-1] for x in counts[:20]]
    gpu.launches.clear()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, counts))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(x.raw_params for x in gpu.launches) == sorted(expected * 10)


def test_a_token_count_that_recurs_is_not_encoded_again(gpu):
    def maps_encoded(tokens, width):
        gpu.tensor_maps.clear()
        call(sized_calls.prefill, Model(), Step(q_len=100, tokens=tokens, width=width))
        assert gpu.arguments_of(gpu.launches[-1].params.q_map)["dims"][2] == tokens
        return len(gpu.tensor_maps)

    maps_encoded(300, 8)
    assert [maps_encoded(*x) for x in ((301, 8), (300, 9), (301, 10))] == [1, 0, 0]


def test_a_plan_that_is_always_resized_overtakes_newer_ones(gpu):
    call(sized_calls.decode, Model(), Step())
    ((used,),) = dispatch.plans.values()
    call(sized_calls.decode, Model(heads=16), Step())
    for width in range(9, 99):
        call(sized_calls.decode, Model(), Step(width=width))
    assert next(iter(dispatch.plans.values()))[0] is used


def server_steps(count, entry_point):
    draw = random.Random(count).randint
    most_q_len = 2 if "decode" in entry_point.__name__ or "mla" in entry_point.__name__ else 2000
    for _ in range(count):
        batch, q_len = draw(2, 200), draw(1, most_q_len)
        yield Step(batch, q_len, draw(batch, 8000), 8 * draw(1, 100), draw(2, 20000), 0, draw(0, 9))


@pytest.mark.parametrize("slices_buffers", [False, True])
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_servers_steps_need_few_traces(gpu, monkeypatch, entry_point, slices_buffers):
    traces = counting_traces(monkeypatch)
    for step in server_steps(300, entry_point):
        call(entry_point, Model(has_lse=True, slices_buffers=slices_buffers), step)
    standing_by = sum(x.params.stands_by for x in gpu.launches if "prefill" in x.function.name)
    assert len(gpu.launches) - standing_by == 300 and len(traces) <= 12


@pytest.mark.parametrize("entry_point", [sized_calls.trtllm_decode, sized_calls.mla])
def test_a_cache_or_workspace_that_keeps_changing_resizes_too(gpu, monkeypatch, entry_point):
    traces, memory = counting_traces(monkeypatch), sized_calls.WORKSPACE
    for pages in range(2, 60):
        monkeypatch.setattr(sized_calls, "WORKSPACE", memory[: (64 << 20) + 16 * pages])
        call(entry_point, Model(), Step(pages=pages))
    assert len(traces) == 3 and gpu.launches[-1].params.num_pages == 59
    monkeypatch.setattr(sized_calls, "WORKSPACE", memory[:4096])
    with pytest.raises(ValueError, match="workspace_buffer has 4096 bytes"):
        call(sized_calls.trtllm_decode, Model(), Step())


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrappers_plans_resize_its_run(gpu, monkeypatch, kind):
    arange, zeros = torch.arange, torch.zeros
    monkeypatch.setattr(torch, "arange", lambda *size, device=None, **x: arange(*size, **x))
    monkeypatch.setattr(torch, "zeros", lambda *size, device=None, **x: zeros(*size, **x))
    to = torch.Tensor.to  # which must not take a tensor to the GPU that it claims to be on
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, x, *_, **__: to(self, x) if x == BF16 else self
    )
    wrapper, traces = WRAPPERS[kind](workspace("cpu")), counting_traces(monkeypatch)
    cache = torch.empty(200, 2, 16, 2, 128, dtype=BF16)
    for batch in range(3, 13):
        requests = [(1 if kind == "decode" else 40 + batch, 9 * batch + 50)] * batch
        case = Batch(kind, requests, device="cpu")
        wrapper.plan(**case.plan_arguments())
        tensors = case.tensors if kind == "ragged" else (case.query, cache)
        result = assert_served_as_if_new(gpu, lambda tensors=tensors: wrapper.run(*tensors))
        assert gpu.launches, result
    assert len(traces) <= 10 + 2  # ten of them were for comparison


@pytest.mark.parametrize("entry_point", [sized_calls.decode, sized_calls.prefill, sized_calls.mla])
def test_new_sizes_leave_nothing_for_the_garbage_collector(gpu, monkeypatch, entry_point):
    def objects_after(batches):
        for batch in batches:
            call(entry_point, Model(), Step(batch, 1, 9 * batch, 8 * batch, start=batch))
            gpu.launches.clear(), gpu.tensor_maps.clear(), gpu._maps_by_digest.clear()
        return len(gc.get_objects())

    monkeypatch.setattr(gpu, "_cuLaunchKernelEx", lambda *_: None)
    gc.collect()
    gc.disable()
    try:
        before, after = objects_after(range(100, 110)), objects_after(range(110, 210))
    finally:
        gc.enable()
    assert after - before < 50
