"""A warm call does little, and what it remembers never outlives its truth."""

import gc
import hashlib
import sys
import tracemalloc
import weakref

import pytest
import torch

from cubin_dispatch import decode, plan_decode
from cubin_dispatch._torch import dispatch
from tests.support.calls import (
    BF16,
    E4M3,
    FP16,
    INT32,
    counting_traces,
    dry_launch,
    fields_of,
    flashinfer_call,
    misaligned,
    native_call,
    padded,
    trtllm_decode,
    xqa_decode,
)
from tests.support.examples import ROOT


def functions_run_by(work):
    """The names of all Python and built-in functions."""
    names = set()

    def note(frame, event, function):
        names.add(function.__name__ if event.startswith("c_") else frame.f_code.co_name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("function", [trtllm_decode, xqa_decode])
def test_a_warm_step_of_80_layers_only_launches(driver, either_guard, function):
    call = flashinfer_call(workspace_buffer=torch.empty(64 << 20, dtype=torch.uint8))
    call["out"] = torch.empty_like(call["query"])
    caches = [native_call()["kv_cache"] for _ in range(80)]

    def steps(bounds):
        for bound in bounds:
            for layer, cache in enumerate(caches):
                window_left = 127 if layer % 2 else -1
                function(
                    **call | {"kv_cache": cache, "max_seq_len": bound}, window_left=window_left
                )

    costly = {"open", hashlib.sha256.__name__, "describe_decode", "select", "compile"}
    assert costly <= functions_run_by(lambda: steps([1]))
    driver.calls.clear()
    warm = functions_run_by(lambda: steps([2, 17, 131072]))
    assert not warm & (costly | {"stat", "empty", "item", "tolist", "contiguous", "copy_", "to"})
    assert driver.calls.keys() == {"cuLaunchKernelEx"}
    for launch, (k, v) in zip(driver.launches, caches * 4, strict=True):
        maps = map(driver.arguments_of, (launch.params.k_map, launch.params.v_map))
        assert [arguments["address"] for arguments in maps] == [k.data_ptr(), v.data_ptr()]


def usual_call():
    """Its pools are square, so that either kv_layout fits them."""
    call = native_call(heads=16, kv_heads=8, page_size=8, kv_dtype=E4M3, softmax_scale=0.5)
    out, lse = torch.empty_like(call["query"]), torch.empty(4, 16)
    return call | {"out": out, "lse": lse, "sinks": torch.empty(16)}


def each_pool(change):
    return lambda cache: tuple(map(change, cache))


def transposed(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


# Each is an argument, and its new value or a function of the old one.
CHANGES = {
    "query address": ("query", torch.empty_like),
    "query dtype": ("query", lambda query: query.view(FP16)),
    "query head stride": ("query", lambda query: padded(query, 2)),
    "query token stride": ("query", lambda query: padded(query, 1)),
    "query misaligned": ("query", misaligned),
    "query too short": ("query", lambda query: query[:2]),
    "query elsewhere": ("query", lambda query: query.to("meta")),
    "query with a gradient": ("query", lambda query: query.clone().requires_grad_()),
    "K and V swapped": ("kv_cache", lambda cache: cache[::-1]),
    "K strides": ("kv_cache", lambda cache: (padded(cache[0], 3), cache[1])),
    "V strides": ("kv_cache", lambda cache: (cache[0], padded(cache[1], 1))),
    "V misaligned": ("kv_cache", lambda cache: (cache[0], misaligned(cache[1]))),
    "fewer pages": ("kv_cache", each_pool(lambda pool: pool[:3])),
    "smaller pages": ("kv_cache", each_pool(lambda pool: pool[:, :4])),
    "fewer KV heads": ("kv_cache", each_pool(lambda pool: pool[:, :, :4])),
    "cache dtype": ("kv_cache", each_pool(lambda pool: torch.empty_like(pool, dtype=BF16))),
    "cache of bytes": ("kv_cache", each_pool(lambda pool: pool.view(torch.uint8))),
    "5-D cache": ("kv_cache", lambda cache: torch.empty(6, 2, 8, 8, 128, dtype=E4M3)),
    "V missing": ("kv_cache", lambda cache: (cache[0], None)),
    "out dtype": ("out", lambda out: out.view(FP16)),
    "out strides": ("out", transposed),
    "out overlapping": ("out", lambda out: out[:1].expand(out.shape)),
    "lse strides": ("lse", transposed),
    "lse dtype": ("lse", lambda lse: lse.view(INT32)),
    "table width": ("page_table", lambda table: table[:, :2]),
    "table strides": ("page_table", lambda table: padded(table, 1)),
    "table dtype": ("page_table", lambda table: table.long()),
    "two tables": ("page_table", lambda table: torch.stack((table, table), 1)),
    "lengths address": ("kv_lens", misaligned),
    "lengths too few": ("kv_lens", lambda lens: lens[:3]),
    "lengths strided": ("kv_lens", lambda lens: lens.repeat(2)[::2]),
    "lengths elsewhere": ("kv_lens", lambda lens: lens.to("meta")),
    "no sinks": ("sinks", None),
    "sinks dtype": ("sinks", lambda sinks: sinks.bfloat16()),
    "layout": ("kv_layout", "HND"),
    "q_len": ("q_len", 2),
    "scale": ("softmax_scale", 0.25),
    "scale by default": ("softmax_scale", None),
    "scale in a tensor": ("softmax_scale", torch.ones(1)),
    "scale not finite": ("softmax_scale", torch.inf),
    "out_scale": ("out_scale", 2.0),
    "window": ("window_left", 0),
    "soft cap": ("soft_cap", 30.0),
    "out_dtype": ("out_dtype", FP16),
    "return_lse": ("return_lse", True),
    "pdl": ("pdl", False),
}


def changed(call, change):
    name, value = CHANGES[change]
    return call | {name: value(call[name]) if callable(value) else value}


def assert_served_as_if_new(driver, run, call):
    """A dry run remembers nothing, so it tells what a first call would do."""
    driver.launches.clear()
    try:
        expected = dry_launch(call)
    except ValueError as refusal:
        with pytest.raises(type(refusal)):
            run(call)
        assert not driver.launches
        return
    assert isinstance(run(call), tuple) == call.get("return_lse", False)
    (got,) = driver.launches
    assert (got.function.name, got.grid) == (expected.kernel, expected.grid)
    assert ("PROGRAMMATIC_STREAM_SERIALIZATION" in got.attributes) == expected.pdl
    assert fields_of(got.params, ["scratch"]) == fields_of(expected.params, ["scratch"])
    for name, arguments in expected.tensor_maps.items():
        assert driver.arguments_of(getattr(got.params, name)).items() <= arguments.items()


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_served_by_a_stale_plan(driver, either_guard, change):
    usual = usual_call()
    for call in (usual, changed(usual, change)) * 2:
        assert_served_as_if_new(driver, lambda call: decode(**call), call)


@pytest.mark.parametrize(
    "change", [name for name in CHANGES if CHANGES[name][0] in ("query", "kv_cache", "out", "lse")]
)
def test_a_held_plan_notices_every_change_in_what_it_is_given(driver, either_guard, change):
    plan = plan_decode(**(usual := usual_call()))

    def run(call):
        return plan.run(call["query"], call["kv_cache"], out=call["out"], lse=call["lse"])

    for call in (usual, changed(usual, change)) * 2:
        assert_served_as_if_new(driver, run, call)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_tensor_reshaped_or_moved_in_place_is_noticed(driver, either_guard, is_held):
    plan = plan_decode(**(call := usual_call()))

    def run(call):
        return plan.run(call["query"], call["kv_cache"]) if is_held else decode(**call)

    for name in ("query", "page_table", "out"):
        assert_served_as_if_new(driver, run, call)
        call[name].set_(padded(call[name], 1))
    assert_served_as_if_new(driver, run, call)


def test_entry_points_do_not_serve_one_another(driver):
    call = flashinfer_call(bmm1_scale=0.5)
    for _ in range(2):
        trtllm_decode(**call)
        trtllm_decode(**call, bmm1_scale_log2=0.5)
        xqa_decode(**call)
    scales = [launch.params.qk_scale for launch in driver.launches]
    assert scales == pytest.approx([0.5, 0.5 * 0.693147, 0.5] * 2)


def test_a_workspace_that_has_shrunk_is_refused(driver, either_guard):
    workspace = torch.empty(64 << 20, dtype=torch.uint8)
    trtllm_decode(**flashinfer_call(workspace_buffer=workspace))
    with pytest.raises(ValueError, match="workspace_buffer has 4096 bytes"):
        trtllm_decode(**flashinfer_call(workspace_buffer=workspace[:4096]))


def test_calls_stay_warm_in_another_grad_mode(driver, either_guard, monkeypatch):
    call, traces = usual_call(), counting_traces(monkeypatch)
    for mode in (torch.enable_grad, torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            decode(**call)
            count = len(traces)
            decode(**call)
            assert len(traces) == count <= 2
    assert len({launch.raw_params for launch in driver.launches}) == 1


def test_no_tensor_of_the_callers_is_kept_alive(driver, either_guard):
    call = usual_call()
    decode(**call)
    references = [weakref.ref(call[name]) for name in ("query", "out", "page_table")]
    references.append(weakref.ref(call["kv_cache"][0]))
    del call
    gc.collect()
    assert not any(reference() is not None for reference in references)


@pytest.mark.slow
@pytest.mark.parametrize("varying", ["option", "layout", "shape", "number", "address", "stream"])
def test_memory_stays_bounded_whatever_keeps_changing(driver, monkeypatch, varying):
    monkeypatch.setattr(dispatch.plans, "capacity", 4)
    monkeypatch.setattr(dispatch, "_MAX_LAYOUTS", 4)
    call, tables = usual_call(), torch.empty(4, 1000, dtype=INT32)
    queries = torch.empty(600, 16, 128, dtype=BF16)

    def bytes_held_after(numbers):
        for n in numbers:
            driver.thread.stream = n if varying == "stream" else 0
            change = {
                "option": {"window_left": n},
                "layout": {"query": queries[: 4 * n : n]},
                "shape": {"page_table": tables[:, :n]},
                "number": {"out_scale": float(n)},
                "address": {"page_table": tables[:, n : n + 5]},
            }
            decode(**call | change.get(varying, {}))
            driver.launches.clear()
            driver.tensor_maps.clear(), driver._maps_by_digest.clear()
        gc.collect()
        sys._clear_type_cache()  # it keeps names that were given to getattr
        sizes = [block.size for block in tracemalloc.take_snapshot().traces]
        # Python's table of interned names is one huge block, which it replaces now and then.
        return sum(sizes) - max((size for size in sizes if size >= 1 << 18), default=0)

    tracemalloc.start()
    try:
        before, after = bytes_held_after(range(1, 41)), bytes_held_after(range(41, 141))
    finally:
        tracemalloc.stop()
    assert after - before < 100 * 100  # remembering a call takes well over 100 bytes


def test_a_full_cache_drops_its_oldest_plan_alone(driver, monkeypatch):
    monkeypatch.setattr(dispatch.plans, "capacity", 3)
    call, traces = usual_call(), counting_traces(monkeypatch)
    for window_left in (1, 2, 3, 4, 2, 3, 4):
        decode(**call, window_left=window_left)
    assert len(traces) == 4
    decode(**call, window_left=1)
    assert len(traces) == 5


@pytest.mark.parametrize("later_layouts", [0, 20])
def test_a_warm_call_runs_few_python_functions(driver, later_layouts):
    call, frames = usual_call(), []
    decode(**call)
    for step in range(2, 2 + later_layouts):
        decode(**call | {"query": call["query"].repeat(step, 1, 1)[::step]})
    decode(**call), decode(**call)
    driver._cuLaunchKernelEx = lambda *arguments: None
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    try:
        decode(**call)
    finally:
        sys.setprofile(None)
    package = (str(ROOT / "cubin_dispatch"), "<cubin_dispatch")
    ours = [code.co_name for code in frames if code.co_filename.startswith(package)]
    assert 0 < len(ours) <= 8, ours


def test_a_tensor_that_is_passed_twice_stays_warm_and_guarded(driver, either_guard, monkeypatch):
    call, traces = usual_call(), counting_traces(monkeypatch)
    shared = call | {"kv_cache": (call["kv_cache"][0],) * 2}
    for each in (shared, call) * 3:
        decode(**each)
        assert driver.launches[-1].params.value == each["kv_cache"][1].data_ptr()
    assert len(traces) == 2


ODD_TENSORS = {
    "nested": lambda x: torch.nested.nested_tensor(list(x.clone())),
    "sparse": lambda x: x.to_sparse(),
    "mkldnn": lambda x: x.float().to_mkldnn(),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", ODD_TENSORS)
@pytest.mark.parametrize("name", ["query", "kv_cache", "page_table", "sinks"])
def test_a_tensor_without_strides_is_refused_by_a_warm_call(driver, either_guard, name, kind):
    call = native_call(sinks=torch.empty(8)) | {
        "kv_cache": torch.zeros(6, 2, 16, 2, 128).bfloat16()
    }
    plan, odd = plan_decode(**call), call | {name: ODD_TENSORS[kind](call[name].zero_())}
    with pytest.raises(ValueError, match=f"{name} must be a dense tensor"):
        decode(**odd)
    if name in ("query", "kv_cache"):
        with pytest.raises(ValueError, match=f"{name} must be a dense tensor"):
            plan.run(odd["query"], odd["kv_cache"])
    assert not driver.launches


def test_a_plan_in_constant_use_overtakes_newer_ones(driver):
    call = usual_call()
    decode(**call)
    ((used,),) = dispatch.plans.values()
    for step in (2, 3):
        decode(**call | {"query": call["query"].repeat(step, 1, 1)[::step]})

    def place_after(calls):
        for _ in range(calls):
            decode(**call)
        return next(iter(dispatch.plans.values())).index(used)

    assert (place_after(8), place_after(100)) == (2, 0)
    assert len(driver.launches) == 111
