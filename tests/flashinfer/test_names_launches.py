"""Each of these names makes the launch of the entry point that it rests on, compiled or not."""

import math

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from cubin_dispatch._torch import dispatch
from tests.support import prefill_calls
from tests.support.calls import fields_of
from tests.support.cases import int32
from tests.support.compile_cases import as_tuple, compiled, without_addresses
from tests.support.emulator import emulating
from tests.support.mla_cases import SCALE
from tests.support.prefill_cases import PrefillCase
from tests.support.wrapper_cases import Batch, graph_buffers, workspace
from tests.support.wrapper_names_cases import Beams, Cascade, Latent, batch_attention, sink_wrapper

PAIRS = {}  # by name: a function that gives a call of it, and the older call that means the same
REQUESTS = [(19, 19), (1, 300), (33, 161)]


def paired(make):
    PAIRS[make.__name__] = make
    return make


@paired
def single_decode():
    case = Batch("decode", [(1, 2000)], 2000, device="cpu")
    k, v, page = case.k[:1], case.v[:1], int32([[0]], "cpu")
    return (
        lambda: flashinfer.single_decode_with_kv_cache(case.query[0], k[0], v[0], window_left=99),
        lambda: cubin_dispatch.decode(case.query, (k, v), page, case.kv_lens, window_left=99),
    )


@paired
def xqa():
    case = Beams([130, 5], q_len=3, head_dim=64, device="cpu")
    arguments = case.arguments()
    return (
        lambda: flashinfer.xqa(**arguments, q_scale=2.0, sliding_win_size=10),
        lambda: flashinfer.decode.xqa_batch_decode_with_kv_cache(
            case.query, (case.k, case.v), None, case.page_table, case.kv_lens, 130, 0.25,
            window_left=9, q_len_per_req=3,
        ),
    )  # fmt: skip


@paired
def mla():
    case = Latent([(1, 256), (3, 64)], device="cpu")
    wrapper, (q_nope, q_pe, *_) = case.planned(), case.parts
    return (
        lambda: wrapper.run(q_nope, q_pe, kv_cache=case.cache, return_lse=True),
        lambda: case.through_trtllm(bound=256, return_lse=True),
    )


@paired
def batch_attention_():
    case = Batch("paged", REQUESTS, device="cpu")
    new, old = batch_attention(case, causal=True), case.planned()
    return lambda: new.run(*case.tensors), lambda: old.run_return_lse(*case.tensors)


@paired
def sinks():
    case, logits = Batch("paged", REQUESTS, device="cpu"), torch.zeros(8)
    new, old = sink_wrapper(case), case.planned(sm_scale=SCALE)
    return (
        lambda: new.run(*case.tensors, logits, SCALE),
        lambda: old.run(*case.tensors, sinks=logits),
    )


@paired
def graph_decode():
    case, buffers = Batch("decode", [(1, 70)] * 2, device="cpu"), graph_buffers("decode", 2, "cpu")
    new = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
        workspace("cpu"), *list(buffers.values())[1:]
    )
    old = case.wrapper(**buffers)
    for wrapper in (new, old):
        wrapper.plan(**case.plan_arguments())
    return lambda: new.run(*case.tensors), lambda: old.run(*case.tensors)


@paired
def cascade():
    case = Cascade(REQUESTS, (2,), device="cpu")
    new, old = case.planned(), [Batch.wrapper(case) for _ in case.levels]
    for wrapper, level, causal in zip(old, case.levels, (False, True), strict=True):
        wrapper.plan(*level, 8, 2, 128, 16, causal=causal, q_data_type=case.query.dtype)
    return (
        lambda: new.run(*case.tensors),
        lambda: flashinfer.merge_state_in_place(
            *old[1].run_return_lse(*case.tensors), *old[0].run_return_lse(*case.tensors)
        ),
    )


@paired
def forms_of_lse():
    case = Batch("ragged", REQUESTS, device="cpu")
    wrapper, lse = case.planned(), torch.zeros(8, 53)
    return (
        lambda: wrapper.run_return_lse(*case.tensors, lse_base="ln", lse_layout="HN"),
        lambda: wrapper.run(*case.tensors, lse=lse.t(), lse_base="ln"),
    )


@pytest.fixture
def launches():
    with cubin_dispatch.dry_run() as recorded:
        yield recorded


def assert_same_launches(launches, first, second):
    results = first()
    count = len(launches)
    other_results = second()
    shown = list(map(without_addresses, launches))
    assert count and shown[:count] == shown[count:]
    return results, other_results


@pytest.mark.parametrize("name", PAIRS)
def test_a_name_launches_what_the_older_one_does(launches, name):
    assert_same_launches(launches, *PAIRS[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_a_name_is_traced_whole(launches, name):
    torch.compiler.reset()
    call, _ = PAIRS[name]()
    results = assert_same_launches(launches, call, compiled(call))
    eager, traced = ([x is None or (x.shape, x.dtype) for x in as_tuple(y)] for y in results)
    assert eager == traced


@pytest.mark.slow
def test_a_compiled_run_fills_an_lse_of_another_form():
    torch.compiler.reset()
    case, given = Batch("ragged", REQUESTS, device="cpu"), torch.full((8, 53), math.nan)
    with emulating():
        run = compiled(case.planned().run)
        for lse in (given, None):
            out, lse = run(*case.tensors, lse=lse, return_lse=True, lse_base="ln", lse_layout="HN")
            case.compare(out, lse.t() / math.log(2))
    case.compare(out, given.t() / math.log(2))


@pytest.mark.slow
def test_the_parts_of_a_cache_are_checked_outside_a_compiled_graph(launches):
    torch.compiler.reset()
    case = Latent([(1, 70)], device="cpu")
    run = compiled(case.planned().run, fullgraph=False)
    run(*case.parts)
    assert launches[0].tensor_maps["k_map"]["address"] == case.cache.data_ptr()
    run(*case.parts[:3], apart := case.cache.clone()[..., 512:])
    assert launches[1].params.k_rotary == apart.data_ptr()


@pytest.mark.usefixtures("trtllm_bundle")
@pytest.mark.parametrize("name", PAIRS)
def test_on_blackwell(name):
    with cubin_dispatch.dry_run(arch="sm_100") as launches:
        if name not in ("single_decode", "cascade"):
            new, old = PAIRS[name]()
            assert cubin_dispatch.support(new).kernels == cubin_dispatch.support(old).kernels != ()
        else:
            kernels = cubin_dispatch.support(PAIRS[name]()[0]).kernels  # the portable family's
            assert kernels[-1].startswith(("attention", "combine", "merge"))
    assert not launches


@pytest.mark.usefixtures("trtllm_bundle")
@pytest.mark.parametrize("length", [0, 9])
def test_a_short_mla_request_gets_the_table_that_blackwell_needs(length):
    case = Latent([(1, length)], page_size=32, device="cpu")
    with cubin_dispatch.dry_run(arch="sm_100") as launches:
        case.planned().run(*case.parts)
    assert launches[0].params.mMaxNumPagesPerSeqKv == 4


def test_the_mla_wrapper_reads_slices_where_they_lie(launches):
    case = Latent([(1, 70), (2, 9)], device="cpu")
    case.planned().run(*case.parts)
    maps = launches[0].tensor_maps
    assert maps["k_map"]["address"] == case.cache.data_ptr()
    assert maps["q_map"]["address"] == case.query.data_ptr()


def test_a_batch_without_query_tokens_launches_nothing(launches):
    idle = [(0, 9), (0, 0)]
    latent, paged = Latent(idle, device="cpu"), Batch("paged", idle, device="cpu")
    cascade = Cascade(idle, (1,), device="cpu")
    assert latent.planned().run(*latent.parts).shape == (0, 16, 512)
    assert batch_attention(paged).run(*paged.tensors)[0].shape == (0, 8, 128)
    assert cascade.planned().run(*cascade.tensors).shape == (0, 8, 128)
    assert not launches


def test_a_graph_of_mla_decodes_is_not_sized_for_one_long_request(launches):
    case = Latent([(1, 70)] * 9, device="cpu")
    case.planned(wrapper=case.graph_wrapper()).run(*case.parts)
    assert fields_of(launches[0].params)["max_q_len"] == 1


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_a_growing_single_request_is_not_planned_anew(driver, monkeypatch, kv_layout):
    traces, trace = [], dispatch.Plan._trace
    monkeypatch.setattr(dispatch.Plan, "_trace", lambda *x: traces.append(x) or trace(*x))
    q, arange = torch.zeros(8, 64, dtype=torch.bfloat16), torch.arange
    monkeypatch.setattr(torch, "arange", lambda *x, dtype, device: arange(*x, dtype=dtype))
    for length in range(1100, 1130):
        k = q.new_zeros((length, 2, 64) if kv_layout == "NHD" else (2, length, 64))
        flashinfer.single_decode_with_kv_cache(q, k, k.clone(), kv_layout)
    assert len(traces) == 1


def test_asking_about_a_natural_lse_leaves_it_as_it_was(launches):
    case = Batch("paged", REQUESTS, device="cpu")
    lse = torch.ones(53, 8)
    assert cubin_dispatch.support(case.planned().run, *case.tensors, lse=lse, lse_base="ln")
    assert lse.eq(1).all()


def test_fast_decode_plan_takes_its_last_two_arguments_in_either_order(launches):
    case = Batch("decode", [(3, 70)] * 2, device="cpu")
    wrapper, dtype = case.wrapper(), case.query.dtype
    usual = (*case.indices().values(), 8, 2, 128, 16, "NONE", -1, None, dtype, *[None] * 5, True)
    for last in ((3, None), (None, 3)):
        flashinfer.fast_decode_plan(wrapper, *usual, None, False, *last)
        wrapper.run(*case.tensors)
    assert [x.params.max_q_len for x in launches] == [3, 3]


@pytest.mark.parametrize("name", ["context", "deepseek"])
def test_trtllm_native_launches_what_auto_does(launches, name):
    entry_point, page_size = prefill_calls.WITH_LSE[name]
    call = entry_point(PrefillCase([(9, 40), (3, 3)], page_size=page_size, device="cpu"))
    call(backend="auto"), call(backend="trtllm-native")
    first, second = map(without_addresses, launches)
    assert first == second


def test_blackwell_reads_deepseeks_lengths_with_cudnns_axes(trtllm_bundle):
    case = Batch("ragged", [(9, 40), (3, 3)], head_dim=192, head_dim_v=128, device="cpu")
    case.kv_lens = case.kv_lens.view(2, 1, 1, 1)
    with cubin_dispatch.dry_run("sm_100", 148) as launches:
        prefill_calls.deepseek(case)(backend="trtllm-native")
    assert launches[0].params.ptrSeqLensKv == case.kv_lens.data_ptr()
