"""Calls under torch.compile, up to the launch. tests/gpu/test_compile.py has the numbers."""

import numpy as np
import pytest
import torch

import cubin_dispatch
from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._ops.signature import Arguments
from cubin_dispatch._torch import dispatch, entry
from cubin_dispatch._torch.compile import ops
from tests.selectors.trtllm import calls as blackwell
from tests.support import prefill_calls
from tests.support.calls import (
    BF16,
    E4M3,
    INT32,
    flashinfer_call,
    native_call,
    trtllm_decode,
)
from tests.support.compile_cases import (
    CALLS,
    REQUESTS,
    as_tuple,
    compiled,
    counting_graphs,
    opcheck,
    without_addresses,
)
from tests.support.examples import run_program
from tests.support.prefill_cases import PrefillCase
from tests.support.wrapper_cases import WRAPPERS, Batch, workspace

newer_dynamo = pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 cannot trace it")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """A dry run, in which results are filled with a number that depends on the query."""

    def run_and_fill(signature, options, operands):
        result = dispatch.run_eagerly(signature, options, operands)
        number = operands[0].detach().float().nan_to_num(0, 0, 0).clamp(-9, 9).sum() / 4096
        for tensor in (*as_tuple(result), Arguments(signature, options, operands).lse):
            if tensor is not None:
                tensor.copy_(number)
        return result

    for module in (entry, ops):
        monkeypatch.setattr(module, "run_eagerly", run_and_fill)
    torch.compiler.reset()
    with cubin_dispatch.dry_run() as launches:
        yield launches
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_launches_and_returns_what_an_eager_one_does(name, dynamic, launches):
    call, _ = CALLS[name]("cpu")
    got = [x.clone() for x in as_tuple(compiled(lambda: call(), dynamic=dynamic)())]
    torch.testing.assert_close(got, as_tuple(call()), atol=0, rtol=0, check_stride=True)
    first, second = map(without_addresses, launches)
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    opcheck(CALLS[name]("cpu")[0])


def test_one_graph_serves_every_batch_size_bound_and_window(launches):
    function, graphs = counting_graphs(trtllm_decode, dynamic=True)
    for batch in range(7, 13):
        sizes = {"batch": batch, "table_width": 20 + batch, "pages": 90 + batch}
        call = flashinfer_call(**sizes, max_seq_len=100 * batch, window_left=50 * batch)
        out, lse = function(**call, return_lse=True)
        assert (out.shape, lse.shape) == ((batch, 8, 128), (batch, 8))
        params = launches[-1].params
        assert (params.batch_size, params.window_left) == (batch, 50 * batch)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["prefill", "prefill_ragged", "context"])
def test_prefill_is_compiled_twice_at_most(name, launches):
    """Once for the first sizes, and once when they turn out to change."""
    entry_point, page_size = prefill_calls.WITH_LSE[name]
    function, graphs = counting_graphs(lambda call: call())
    for step in range(5):
        requests = [(40 + 3 * step, 300 + 50 * step)] * (3 + step)
        case = PrefillCase(requests, page_size=page_size, device="cpu")
        assert function(entry_point(case)).shape == case.query.shape
        assert launches[-1].params.max_q_len == 40 + 3 * step
    assert len(graphs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrappers_plans_of_any_size_share_compiled_code(kind, launches):
    wrapper = WRAPPERS[kind](workspace("cpu"))
    function, graphs = counting_graphs(wrapper.run)
    for batch in range(3, 13):
        case = Batch(
            kind, [(1 if kind == "decode" else 7 * batch, 90 * batch)] * batch, device="cpu"
        )
        wrapper.plan(**case.plan_arguments())
        function(*case.tensors)
        assert launches[-1].params.batch_size == batch
    assert len(graphs) <= 3  # the sizes of its own buffers first change when they are outgrown


@newer_dynamo
def test_the_number_of_tokens_may_depend_on_data(launches):
    call = native_call(batch=9)

    def attend_some(count):
        tokens = count.item()
        torch._check(tokens >= 0), torch._check(tokens <= 9)
        return cubin_dispatch.decode(**{**call, "query": call["query"][:tokens]})

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        function = compiled(attend_some)
        assert [len(function(torch.tensor(count))) for count in (3, 8)] == [3, 8]
    assert [launch.params.batch_size for launch in launches] == [3, 8]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_floats_that_change_are_followed(dynamic, launches):
    function, call = compiled(cubin_dispatch.decode, dynamic=dynamic), native_call()
    scales = [0.5, 0.25, 2.0, 0.25, 0.5]
    for scale in scales:
        function(**call, out_scale=scale)
    assert [launch.params.out_scale for launch in launches] == scales


@newer_dynamo
def test_a_scale_may_come_from_a_symbolic_size(launches):
    def attend(call):
        return cubin_dispatch.decode(**call, out_scale=call["query"].shape[-1] ** -0.5)

    function = compiled(attend, dynamic=True)
    for head_dim in (64, 256):
        function(native_call(head_dim=head_dim))
    assert [launch.params.out_scale for launch in launches] == [1 / 8, 1 / 16]


def test_inference_mode_writes_through_a_view():
    call = native_call()
    call["query"].fill_(1)
    with torch.inference_mode():
        results = torch.zeros(6, 8, 128, dtype=BF16)
        compiled(lambda: cubin_dispatch.decode(**call, out=results[1:5]))()
    assert results.flatten(1).mean(1).tolist() == [0, 1, 1, 1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [lambda x: x[1:5], lambda x: x.view(2, 4, 8, 128)[1]])
def test_a_view_of_an_input_that_starts_within_its_storage_gets_the_result(rows):
    call = native_call()
    call["query"].fill_(1)
    results, wanted = torch.zeros(2, 13, 8, 128, dtype=BF16).unbind()
    rows(wanted[2:10]).fill_(1)

    def layer(buffer):
        cubin_dispatch.decode(**call, out=rows(buffer))

    compiled(layer, backend="inductor")(results[2:10])
    assert torch.equal(results, wanted)


@newer_dynamo
def test_an_early_refusal_is_quoted_under_fullgraph():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="cp_world must be 1"):
        compiled(trtllm_decode)(**flashinfer_call(cp_world=2))


def test_results_carry_no_gradient():
    call = native_call()
    weight = torch.ones((), dtype=BF16, requires_grad=True)
    function = compiled(lambda: cubin_dispatch.decode(**{**call, "query": weight * call["query"]}))
    assert not function().requires_grad


MISTAKES = {
    "rank": {"query": torch.empty(1, 4, 8, 128, dtype=BF16)},
    "no axes": {"query": torch.empty((), dtype=BF16), "return_lse": True},
    "dtype": {"seq_lens": torch.empty(4, dtype=torch.int64)},
    "rows": {"block_tables": torch.empty(3, 5, dtype=INT32)},
    "a list": {"block_tables": [[0, 1]]},
    "three pools": {"kv_cache": [torch.empty(6, 16, 2, 128, dtype=BF16)] * 3},
    "layout": {"kv_layout": "it's NHD"},
    "negative": {"window_left": -2},
    "a tensor for a number": {"window_left": torch.tensor(3)},
    "a tensor for a flag": {"return_lse": torch.tensor([1, 1])},
    "infinite": {"bmm1_scale": float("inf")},
    "out_dtype": {"out_dtype": torch.int64},
    "out": {"out": torch.empty(4, 8, 64, dtype=BF16)},
    "workspace": {"workspace_buffer": 32},
    "no kernel": {"out_dtype": torch.float32},
}
# These are refused while dynamo traces, or cannot be an op's arguments.
EARLY_MISTAKES = {
    "feature": {"cp_world": 2},
    "bound": {"max_seq_len": -1},
    "query": {"query": None},
    "out": {"out": 5},
    "an object": {"bmm1_scale": {"layer": 1.0}},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "fullgraph"),
    [pytest.param(x, True, id=name) for name, x in MISTAKES.items()]
    + [pytest.param(x, False, id=f"early {name}") for name, x in EARLY_MISTAKES.items()],
)
def test_a_mistake_raises_what_it_does_eagerly(mistake, fullgraph, launches):
    call = flashinfer_call() | mistake
    with pytest.raises((InvalidArgumentError, UnsupportedProblemError)) as eager:
        trtllm_decode(**call)
    with pytest.raises(eager.type) as traced:
        compiled(trtllm_decode, fullgraph=fullgraph)(**call)
    assert str(traced.value).startswith(str(eager.value)) and not launches


def test_a_numpy_scale_is_honoured(launches):
    function = compiled(cubin_dispatch.decode, fullgraph=False)
    for scale in (0.5, 0.25):
        function(**native_call(), out_scale=np.float64(scale))
    assert [launch.params.out_scale for launch in launches] == [0.5, 0.25]


def test_a_table_that_spans_two_pools_stays_out_of_graphs(launches):
    """A CUDA graph would copy the pools apart."""
    call = prefill_calls.fmha_v2("two pools, one base", PrefillCase(REQUESTS, device="cpu"))
    function, graphs = counting_graphs(lambda: call(), fullgraph=False)
    function(), call()
    assert not any("cubin_dispatch" in graph.code for graph in graphs)
    assert without_addresses(launches[0]) == without_addresses(launches[1])


@pytest.mark.parametrize("out_dtype", [None, "nvfp4"])
def test_blackwell_compiles_too(out_dtype, trtllm_bundle):
    call = blackwell.decode_call() | {"out": None, "workspace_buffer": None}
    if out_dtype:
        call |= {name: call[name].to(E4M3) for name in ("query", "kv_cache")}
        call |= {"out_dtype": out_dtype, "o_sf_scale": 2.0}
    function, graphs = counting_graphs(trtllm_decode, dynamic=True)
    with cubin_dispatch.dry_run("sm_100", 148) as launches:
        for bound in (256, 8192):
            got, want = (f(**call | {"max_seq_len": bound}) for f in (function, trtllm_decode))
            assert type(got) is type(want) and got.data.shape == want.data.shape
            assert (launches[-1].kernel, launches[-1].grid) == (
                launches[-2].kernel,
                launches[-2].grid,
            )
    assert launches[0].kernel != launches[-1].kernel and len(graphs) == 1


@pytest.mark.slow
def test_eager_calls_do_not_import_dynamo():
    program = """
import sys
from tests.support.calls import dry_launch, native_call
dry_launch(native_call())
print(*sys.modules)
"""
    assert not {"cubin_dispatch._torch.compile.tracing", "torch._dynamo"} & set(
        run_program(program)
    )


COLD_PROGRAM = """
import sys, torch, cubin_dispatch
query, cache = torch.empty(4, 8, 128).half(), torch.empty(6, 2, 16, 16, 128).half()[:, :, :, :8]
table, lens = torch.empty(4, 5).int(), torch.empty(4).int()

@torch.compile(fullgraph=True, dynamic=True)
def native(query, scale):
    return cubin_dispatch.decode(query, cache, table, lens, out_scale=scale)

@torch.compile(fullgraph=True, dynamic=True)
def foreign(query, scale):
    decode = cubin_dispatch.flashinfer.decode.xqa_batch_decode_with_kv_cache
    return decode(query, cache, None, table, lens, 80, 1.0, scale)

for name, scale in (argument.split("=") for argument in sys.argv[1:]):
    with cubin_dispatch.dry_run() as launches:
        globals()[name](query, float(scale))
    print(f"{name}={launches[0].params.out_scale}")
counters = torch._dynamo.utils.counters
print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_a_first_call_compiles_and_the_next_process_finds_it_on_disk(tmp_path):
    first, second = ["native=0.5", "foreign=2.0"], ["foreign=2.0", "native=4.0", "native=0.5"]
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_VEC_ISA_OK": "1"}
    assert run_program(COLD_PROGRAM, *first, **cache)[:-1] == first
    *launched, hits = run_program(COLD_PROGRAM, *second, **cache)
    assert launched == second and int(hits) > 0
