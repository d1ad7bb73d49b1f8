"""One call of each entry point, for torch.compile to trace, and how to check what it returns."""

import math
from functools import partial

import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.support import prefill_calls
from tests.support.calls import fields_of
from tests.support.cases import BF16, E4M3, FP16, Case
from tests.support.mla_cases import SCALE, MlaCase, SparseMlaCase
from tests.support.prefill_cases import PrefillCase
from tests.support.wrapper_cases import WRAPPERS, Batch, Blocks, workspace

LENS = [700, 33, 129]
REQUESTS = [(70, 200), (1, 17), (33, 33)]
CALLS = {}  # by name: from a device to a function without arguments, and a check of its results


def listed(make):
    CALLS[make.__name__] = make
    return make


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def counting_graphs(function, **options):
    graphs = []
    return compiled(function, backend=lambda g, _: graphs.append(g) or g, **options), graphs


def without_addresses(launch):
    """Only whether each pointer is null."""
    fields = fields_of(launch.params)
    for name, kind in launch.params._fields_:
        if hasattr(kind, "opaque") or getattr(kind, "c_type", "").endswith("*"):
            fields[name] = bool(fields[name])
    return launch.kernel, launch.grid, fields


def op_call_of(call):
    """The one op that tracing `call` leads to, and the arguments that it is given."""
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "cubin_dispatch":
                calls.append((target, tuple(list(x) if isinstance(x, list) else x for x in args)))
            return super().call_function(target, args, kwargs)

    torch.compile(lambda: call(), fullgraph=True, backend=lambda graph, _: Recorder(graph).run)()
    (only,) = calls
    return only


def opcheck(call):
    op, arguments = op_call_of(call)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if all(x.itemsize > 1 for x in arguments[1]):  # this one cannot compare 8-bit floats
        checks.append("test_schema")
    assert torch.library.opcheck(op, arguments, test_utils=checks) == dict.fromkeys(
        checks, "SUCCESS"
    )


@listed
def decode(device):
    case = Case(LENS, device=device, head_dim_v=64)
    options = {"window_left": 300, "soft_cap": 30.0, "sinks": torch.randn(8, device=device)}
    call = partial(cubin_dispatch.decode, *case.args, return_lse=True, **options)
    return call, partial(case.compare, **options)


@listed
def decode_into(device):
    case = Case(LENS, q_len=[3, 1, 2], device=device)
    out, lse = case.poisoned()

    def call():
        cubin_dispatch.decode(*case.args, q_len=3, q_offsets=case.q_offsets, out=out, lse=lse)
        return out, lse

    return call, case.compare


@listed
def decode_fp8_with_only_out_given(device):
    case = Case(LENS, dtype=E4M3, device=device)
    scales = {"softmax_scale": torch.tensor(0.05, device=device), "out_scale": 2}
    out, _ = case.poisoned(E4M3)
    call = partial(cubin_dispatch.decode, *case.args, out=out, return_lse=True, **scales)
    return call, partial(case.compare, **scales)


@listed
def decode_with_only_lse_given(device):
    case = Case(LENS, dtype=FP16, device=device)
    lse = case.poisoned()[1].t().contiguous().t()
    options = {"lse": lse, "return_lse": True, "out_dtype": BF16}
    return partial(cubin_dispatch.decode, *case.args, **options), case.compare


@listed
def plan(device):
    case = Case(LENS, device=device)
    plan = cubin_dispatch.plan_decode(*case.args, out=case.poisoned()[0])
    return partial(plan.run, *case.args[:2]), case.compare


@listed
def plan_made_while_tracing(device):
    case = Case(LENS, device=device)
    return lambda: cubin_dispatch.plan_decode(*case.args).run(*case.args[:2]), case.compare


@listed
def trtllm_decode(device):
    case = Case(LENS, device=device)
    cache = prefill_calls.stacked((case.k.transpose(1, 2), case.v.transpose(1, 2)), 1)
    call = partial(
        flashinfer.decode.trtllm_batch_decode_with_kv_cache, case.query, cache, workspace(device),
        case.page_table, case.kv_lens, 4096, 0.1, q_len_per_req=None, max_q_len=1,
        cum_seq_lens_q=case.q_offsets, o_scale=0.5,
    )  # fmt: skip
    return call, partial(case.compare, softmax_scale=0.1)


@listed
def xqa_decode(device):
    case = Case(LENS, device=device)
    call = partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache, case.query, [case.k, case.v],
        workspace(device), case.page_table, case.kv_lens, 4096, 0.1,
    )  # fmt: skip
    return call, partial(case.compare, softmax_scale=0.1)


@listed
def mla(device):
    case = MlaCase(LENS, dtype=E4M3, latent_dim=256, device=device)
    options = {"softmax_scale": SCALE, "latent_dim": 256, "return_lse": True}
    return partial(cubin_dispatch.mla_decode, *case.args, **options), case.compare


@listed
def mla_in_parts(device):
    case = MlaCase(LENS, scaled=True, apart=["query"], page_size=1, device=device)
    return partial(cubin_dispatch.mla_decode, *case.args, softmax_scale=SCALE), case.compare


@listed
def sparse_mla(device):
    case = SparseMlaCase(LENS, 64, device=device)
    call = partial(cubin_dispatch.mla_decode, *case.args, softmax_scale=SCALE, top_k=64)
    return call, case.compare


@listed
def trtllm_mla(device):
    case = MlaCase(LENS, q_len=2, device=device)
    options = {"return_lse": True, "batch_invariant": True}
    return partial(case.through_trtllm, workspace(device), **options), case.compare


def _prefill(entry_point, page_size, options, device):
    case = PrefillCase(REQUESTS, page_size=page_size, device=device)
    return partial(entry_point(case, workspace(device)), **options), case.compare


for _name, (_entry_point, _page_size) in prefill_calls.ENTRY_POINTS.items():
    if _name != "two pools, one base":  # which depends on addresses
        _options = {"return_lse": True} if _name in prefill_calls.WITH_LSE else {}
        CALLS[_name] = partial(_prefill, _entry_point, _page_size, _options)


@listed
def packed_qkv_with_statistics(device):
    case = PrefillCase([(70, 70), (9, 9)], page_size=None, kv_heads=8, dtype=FP16, device=device)
    call = prefill_calls.fmha_v2("PACKED_QKV", case)
    call = partial(call, save_softmax_stats=True, out_dtype="bfloat16")
    return call, lambda out, statistics: case.compare(out)


@listed
def prefill_with_input_scales(device):
    case = PrefillCase(REQUESTS, dtype=E4M3, device=device)
    options = {"q_scale": 0.5, "k_scale": torch.tensor([1.5, 0.7], device=device), "chunk_size": 64}
    return partial(case.call, out_dtype=BF16, **options), partial(case.compare, **options)


@listed
def single_prefill(device):
    case = PrefillCase([(50, 90)], page_size=None, device=device)
    call = partial(prefill_calls.single, case, causal=True, return_lse=True, k_scale=0.5)
    return call, partial(case.compare, k_scale=0.5)


@listed
def single_prefill_with_a_mask(device):
    case = Batch("ragged", [(50, 90)], device=device)
    (mask,) = masks = case.random_masks()
    call = partial(prefill_calls.single, case, custom_mask=mask.to(device), return_lse=True)
    return call, partial(case.compare, masks=masks)


def _wrapper(kind, device):
    case = Batch(kind, [(1, n) for n in LENS] if kind == "decode" else REQUESTS, device=device)
    return partial(case.planned().run, *case.tensors, return_lse=True), case.compare


CALLS |= {f"{kind} wrapper": partial(_wrapper, kind) for kind in WRAPPERS}


@listed
def block_sparse_wrapper(device):
    case = Blocks(40, 64, 16, 16, device=device)
    call = partial(case.planned().run, *case.tensors)
    return call, partial(case.compare, masks=[case.whole_mask()])


def _states(device):
    v = torch.randn(7, 2, 4, 64, device=device).to(BF16)
    s = torch.randn(7, 2, 4, device=device)

    def check(out, lse):
        want_lse = (s.double() * math.log(2)).logsumexp(1) / math.log(2)
        want = (v.double() * (s - want_lse[:, None]).exp2()[..., None]).sum(1)
        torch.testing.assert_close(out.double(), want, atol=1e-5, rtol=torch.finfo(BF16).eps)
        torch.testing.assert_close(lse.double(), want_lse, atol=1e-5, rtol=1e-6)

    return v, s, check


@listed
def merge(device):
    v, s, check = _states(device)
    return lambda: cubin_dispatch.merge(v[:, 0], s[:, 0], v[:, 1], s[:, 1]), check


@listed
def merge_in_place(device):
    v, s, check = _states(device)

    def call():
        first = v[:, 0].clone(), s[:, 0].clone()
        return cubin_dispatch.merge(*first, v[:, 1], s[:, 1], in_place=True)

    return call, check


@listed
def merge_state(device):
    v, s, check = _states(device)
    return lambda: flashinfer.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1]), check


@listed
def merge_states(device):
    v, s, check = _states(device)
    return partial(flashinfer.merge_states, v, s), check


@listed
def merge_state_in_place(device):
    v, s, check = _states(device)

    def call():
        out, lse = v[:, 0].clone(), s[:, 0].clone()
        flashinfer.merge_state_in_place(out, lse, v[:, 1], s[:, 1])
        return out, lse

    return call, check
