"""The names that rest on other entry points, and later keywords, against float64.

Like wrapper_suite.py, it is for a file that gives `device` and `capture` fixtures.
"""

import math
from types import SimpleNamespace

import pytest
import torch

from cubin_dispatch import flashinfer
from tests.support.cases import BF16, E4M3, FP16, int32, packed_bits
from tests.support.mla_cases import SCALE
from tests.support.prefill_calls import context, fmha_v2
from tests.support.wrapper_cases import PREFILLS, Batch, graph_buffers, replace_data, workspace
from tests.support.wrapper_names_cases import (
    Beams,
    Cascade,
    Latent,
    batch_attention,
    listed_pages,
    sink_wrapper,
)

UNEVEN = [(19, 19), (1, 300), (0, 9), (3, 0), (33, 161)]
DRAFTS = [(1, 130), (3, 64), (0, 9), (2, 2), (1, 0), (4, 321)]
LENS = [130, 5, 64, 321]


def sinks_for(case):
    return torch.linspace(-1, 4, case.query.shape[1], device=case.device)


def newest_token(length, device, **options):
    case = Batch("ragged", [(1, length)], device=device, **options)
    return case, case.query[0], case.k[:length], case.v[:length]


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("length", [0, 1, 37, 1025, 3333])
def test_single_decode(device, length, kv_layout):
    case, q, k, v = newest_token(length, device)
    if kv_layout == "HND":
        k, v = (x.transpose(0, 1).contiguous() for x in (k, v))
    out, lse = flashinfer.single_decode_with_kv_cache(q, k, v, kv_layout, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:1])
    case.compare(out[None], lse[None])


@pytest.mark.parametrize("length", [70, 1100])
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"window_left": 20}, {"window_left": 20}),
        ({"pos_encoding_mode": "ALIBI"}, {"alibi": True}),
        ({"logits_soft_cap": 2.0, "sm_scale": 0.2}, {"soft_cap": 2.0, "softmax_scale": 0.2}),
        ({"q_scale": 0.5, "k_scale": 1.5, "v_scale": 3.0},) * 2,
    ],
)
def test_single_decodes_options(device, length, given, meant):
    case, *tensors = newest_token(length, device, dtype=FP16)
    case.compare(flashinfer.single_decode_with_kv_cache(*tensors, **given)[None], **meant)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("page_size", [1, 16])
def test_batch_attention(device, causal, page_size):
    case = Batch("paged", UNEVEN, page_size, device=device)
    out, lse = case.poisoned()
    given = batch_attention(case, causal=causal).run(*case.tensors, out, lse)
    assert given[0] is out and given[1] is lse
    case.compare(out, lse, causal=causal)


@pytest.mark.parametrize(("planned", "run", "cap"), [(3.0, 3.0, 3), (3.0, 0.0, 3), (30.0, 2, 2)])
def test_batch_attentions_scales_and_soft_cap(device, planned, run, cap):
    case = Batch("paged", UNEVEN, device=device, kv_dtype=E4M3)
    wrapper = batch_attention(case, "HND", sm_scale=0.2, logits_soft_cap=planned)
    cache, v_scale = (case.k.transpose(1, 2), case.v.transpose(1, 2)), torch.tensor(2.0).to(device)
    results = wrapper.run(case.query, cache, k_scale=0.5, v_scale=v_scale, logits_soft_cap=run)
    case.compare(*results, causal=False, softmax_scale=0.1, out_scale=2, soft_cap=cap)


@pytest.mark.parametrize("window_left", [-1, 24])
def test_the_sink_wrapper_takes_sinks_and_then_a_scale(device, window_left):
    case = Batch("paged", UNEVEN, device=device)
    wrapper, sinks = sink_wrapper(case, window_left=window_left, sm_scale=0.05), sinks_for(case)
    meant = {"sinks": sinks, "window_left": None if window_left < 0 else window_left}
    results = case.results(wrapper, sinks, 0.25, k_scale=0.5, v_scale=2.0)
    case.compare(*results, softmax_scale=0.125, out_scale=2, **meant)
    case.compare(*wrapper.run_return_lse(*case.tensors, sinks), softmax_scale=0.05, **meant)
    case.compare(*case.results(wrapper, sinks=sinks), softmax_scale=0.05, **meant)


def test_the_graph_decode_wrapper_follows_later_plans(device, capture):
    first = Batch("decode", [(1, 200)] * 3, device=device)
    _, *buffers = graph_buffers("decode", 3, device).values()
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(device), *buffers)
    wrapper.plan(**first.plan_arguments())
    out, lse = first.poisoned()
    replay = capture(lambda: wrapper.run(*first.tensors, out=out, lse=lse))
    case = Batch("decode", [(1, 301), (1, 0), (1, 17)], device=device, seed=1)
    wrapper.plan(**case.plan_arguments())
    replace_data(first, case)
    replay()
    case.compare(out, lse)


@pytest.mark.parametrize("shared", [(), (3,), (2, 1)])
@pytest.mark.parametrize("causal", [False, True])
def test_a_cascade_equals_attention_over_whole_requests(device, shared, causal):
    case = Cascade([(5, 40), (1, 1), (18, 18)], shared, device=device, dtype=FP16)
    wrapper = case.planned(causal=causal, sm_scale=0.1, logits_soft_cap=4.0)
    case.compare(wrapper.run(*case.tensors), causal=causal, softmax_scale=0.1, soft_cap=4.0)


def test_a_captured_cascade_follows_later_plans(device, capture):
    first, outs = Cascade([(1, 90)] * 3, device=device, dtype=FP16), []
    wrapper = first.wrapper(use_cuda_graph=True)
    wrapper.plan(**first.plan_arguments())
    replay = capture(lambda: outs.append(wrapper.run(*first.tensors)))
    case = Cascade([(1, 7), (1, 0), (1, 50)], (1, 2), (1, 2), device=device, dtype=FP16, seed=1)
    wrapper.plan(**case.plan_arguments())
    replace_data(first, case)
    replay()
    case.compare(outs[0])


@pytest.mark.parametrize(("page_size", "latent_dim"), [(16, 512), (64, 256)])
def test_the_mla_wrapper_takes_each_form_of_batch(device, page_size, latent_dim):
    case = Latent(DRAFTS, page_size=page_size, latent_dim=latent_dim, device=device)
    listed, dense = listed_pages(case), case.dense_pages()
    nothing = dict.fromkeys((*listed, *dense, "max_q_len"))
    objects = [{"metadata": SimpleNamespace(**nothing | form)} for form in (listed, dense)]
    for pages in (listed, dense | {"max_q_len": 5}, *objects):
        case.compare(*case.results(case.planned(pages)))


def test_the_mla_wrapper_takes_each_form_of_tensors(device):
    case = Latent([(1, length) for length in LENS], device=device)
    wrapper, parts = case.planned(causal=False), case.parts
    apart = tuple(x.clone() for x in parts[:2])
    case.compare(*wrapper.run(*parts, return_lse=True))
    case.compare(wrapper.run(*apart, *parts[2:]))
    case.compare(*case.results(wrapper, query=apart, kv_cache=parts[2:]))
    case.compare(*case.results(wrapper, query=(parts[:2], case.query)))
    case.compare(*case.results(wrapper, kv_cache=(case.cache, parts[2:])))
    off_by_one = torch.cat((parts[1][..., :1], parts[1]), -1)[..., 1:]  # which must be copied
    case.compare(wrapper.run(apart[0], off_by_one, *parts[2:]))


def test_the_mla_wrapper_lets_drafts_see_one_another(device):
    case = Latent(DRAFTS, device=device)
    case.compare(*case.results(case.planned(causal=False)), causal=False)


@pytest.mark.parametrize("page_size", [1, 5, 48])
@pytest.mark.parametrize(("dtype", "kv_dtype"), [(torch.float16, None), (BF16, E4M3)], ids=str)
def test_the_mla_wrapper_without_causality_over_caches_that_lie_apart(
    device, dtype, kv_dtype, page_size
):
    case = Latent(DRAFTS, page_size=page_size, dtype=dtype, kv_dtype=kv_dtype, device=device)
    out, lse = case.planned(causal=False).run(*(x.clone() for x in case.parts), return_lse=True)
    assert out.dtype == dtype
    case.compare(out, lse, causal=False)


def test_the_mla_wrapper_decodes_over_caches_that_lie_apart(device):
    case = Latent([(1, length) for length in LENS], device=device)
    case.compare(case.planned(causal=False).run(*(x.clone() for x in case.parts)))


def test_the_mla_wrapper_without_rotary_columns(device):
    case = Latent(DRAFTS, rotary_dim=0, device=device)
    case.compare(case.planned().run(*(x.clone() for x in case.parts)))


@pytest.mark.parametrize(
    ("given", "softmax_scale", "out_scale"),
    [
        ({"ckv_scale": 0.5, "kpe_scale": 0.5, "q_scale": 1.5}, 0.75 * SCALE, 0.5),
        ({"bmm1_scale": 0.03, "bmm2_scale": 3.0}, 0.03, 3),
        ({"o_scale": 4.0}, SCALE, 0.25),
    ],
)
def test_the_mla_wrappers_scales_and_sinks(device, given, softmax_scale, out_scale):
    case = Latent(DRAFTS, dtype=E4M3, device=device)
    sinks = sinks_for(case)
    results = case.results(case.planned(use_sinks=True), sinks=sinks, **given)
    case.compare(*results, softmax_scale=softmax_scale, out_scale=out_scale, sinks=sinks)


def test_the_mla_wrappers_natural_lse(device):
    case = Latent(DRAFTS, device=device)
    out, lse = case.results(case.planned(lse_mode="basee"), return_lse_base_on_e=True)
    case.compare(out, lse / math.log(2))


@pytest.mark.parametrize("page_size", [64, 1])
def test_a_captured_mla_run_follows_later_plans(device, capture, page_size):
    first = Latent([(2, 200)] * 3, page_size=page_size, device=device)
    wrapper, (out, lse) = first.planned(wrapper=first.graph_wrapper(640)), first.poisoned()
    replay = capture(lambda: wrapper.run(*first.parts, out, lse))
    case = Latent([(1, 450), (0, 0), (2, 17)], page_size=page_size, device=device, seed=1)
    case.planned(wrapper=wrapper)
    first.query[:3] = case.query
    first.cache.fill_(math.nan)[: len(case.cache)] = case.cache
    replay()
    case.compare(out[:3], lse)


@pytest.mark.parametrize("q_len", [1, 3, (2, 0, 4, 1)])
@pytest.mark.parametrize("window", [0, 1, 33])
def test_xqa(device, q_len, window):
    case = Beams(LENS, q_len=q_len, kv_heads=2, device=device)
    sinks = sinks_for(case).to(BF16 if window else torch.float32)
    out = case.output(sinks=sinks.view(2, 4), q_scale=0.5, sliding_win_size=window)
    window_left = window - 1 if window else None
    case.compare(out, sinks=sinks, softmax_scale=0.5 / math.sqrt(128), window_left=window_left)


@pytest.mark.parametrize(
    ("kv_dtype", "out_dtype", "k_factor", "out_factor"),
    [(BF16, BF16, 1, 1), (E4M3, BF16, 0.5, 0.5), (E4M3, E4M3, 0.5, 4)],
)
@pytest.mark.parametrize("on_device", [False, True])
def test_xqa_scales_only_fp8_tensors(device, kv_dtype, out_dtype, k_factor, out_factor, on_device):
    case = Beams(LENS, head_dim=64, kv_dtype=kv_dtype, device=device)
    scales = {"q_scale": 1.5, "kv_scale": 0.5}
    if on_device:
        scales = {name: torch.tensor(x, device=device) for name, x in scales.items()}
    cache = {"k_cache": case.k.transpose(1, 2), "v_cache": case.v.transpose(1, 2)}
    out = case.output(out_dtype, kv_layout="HND", rcp_out_scale=8.0, **cache, **scales)
    case.compare(out, softmax_scale=1.5 * k_factor / 8, out_scale=out_factor)


def test_xqa_follows_a_tree_of_drafts(device):
    case = Beams(LENS, q_len=3, device=device)
    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], device=device).bool()
    case.compare(case.output(mask=packed_bits(tree.expand(4, 3, 3))), draft_masks=[tree] * 4)


def test_batch_indices_and_positions(device):
    offsets, lens = int32([1, 2, 2, 5, 7], device), int32([9, 4, 3, 20], device)
    found = flashinfer.get_batch_indices_positions(offsets, lens, 8)
    assert [x.tolist() for x in found] == [[-1, 0, 2, 2, 2, 3, 3, -1], [0, 8, 0, 1, 2, 18, 19, 0]]
    assert [x.dtype for x in found] == [torch.int32] * 2
    given = int32([77] * 8, device), int32([77] * 8, device)
    filled = flashinfer.get_batch_indices_positions(offsets, lens.long(), 8, *given)
    assert filled[0] is given[0] and filled[1] is given[1] and given[0].equal(found[0])
    assert given[1].tolist() == [77, 8, 0, 1, 2, 18, 19, 77]
    nobodys = flashinfer.get_batch_indices_positions(offsets[:1], lens[:0], 2)
    assert [x.tolist() for x in nobodys] == [[-1, -1], [0, 0]]


@pytest.mark.parametrize("kind", PREFILLS)
@pytest.mark.parametrize(("base", "layout"), [("ln", "NH"), ("log2", "HN"), ("ln", "HN")])
def test_the_forms_of_lse(device, kind, base, layout):
    case = Batch(kind, UNEVEN, device=device)
    wrapper, (out, given) = case.planned(), case.poisoned()
    given = given.t().contiguous() if layout == "HN" else given
    form = {"lse_base": base, "lse_layout": layout}
    assert wrapper.run(*case.tensors, out=out, lse=given, **form) is out
    for lse in (given, wrapper.run_return_lse(*case.tensors, **form)[1]):
        assert lse.is_contiguous()
        lse = lse.t() if layout == "HN" else lse
        case.compare(out, lse / math.log(2) if base == "ln" else lse)
    assert wrapper.run_return_lse(*case.tensors, lse=given, **form)[1] is given
    case.compare(wrapper.run(*case.tensors, **form))


def test_a_later_plan_may_grow_to_max_total_num_rows(device, capture):
    first = Batch("paged", [(40, 90)] * 2, device=device)
    wrapper = first.wrapper(**graph_buffers("paged", 2, device), max_total_num_rows=80)
    wrapper.plan(**Batch("paged", [(1, 9)] * 2, device=device).plan_arguments())
    out, lse = first.poisoned()
    replay = capture(lambda: wrapper.run(*first.tensors, out=out, lse=lse))
    case = Batch("paged", [(77, 100), (3, 50)], device=device, seed=1)
    wrapper.plan(**case.plan_arguments())
    replace_data(first, case)
    replay()
    case.compare(out, lse)


def test_ragged_offsets_are_read_from_their_copies_on_the_host(device):
    case = Batch("ragged", UNEVEN, device=device)
    copies = {f"{name}_cpu": x.cpu() for name, x in case.indices().items()}
    case.compare(*case.results(case.planned("meta", **copies)))


def test_one_requests_prefix_length_needs_no_axis(device):
    case = Batch("paged", [(30, 50)], device=device)
    arguments, masks = case.scoring([20], 30)
    arguments |= {x: arguments[x].reshape(()) for x in ("prefix_len_ptr", "max_item_len_ptr")}
    case.compare(*case.results(case.planned(**arguments)), masks=masks)


def test_ragged_deepseek_as_flashinfers_tests_call_it(device):
    case = Batch("ragged", UNEVEN, head_dim=192, head_dim_v=128, device=device)
    out, lse = case.poisoned()
    flashinfer.prefill.trtllm_ragged_attention_deepseek(
        *case.tensors, workspace(device), case.kv_lens.view(-1, 1, 1, 1), 33, 300, SCALE, 1.0, -1,
        5, -1, case.q_offsets, case.kv_offsets, False, True, True, out=out, lse=lse,
        backend="trtllm-native",
    )  # fmt: skip
    case.compare(out, lse)


@pytest.mark.parametrize("keys", [0, 1, 20])
def test_fmha_v2s_bidirectional_window(device, keys):
    case = Batch("ragged", UNEVEN, device=device)
    call = fmha_v2("SEPARATE_Q_K_V", case)
    out = call(mask_mode="bidirectional_sliding_window", window_left=keys)
    case.compare(out, causal=False, window_left=keys, window_right=keys)


@pytest.mark.parametrize(
    ("causal", "left", "right"), [(False, 9, 2), (False, None, 0), (True, 9, 0)]
)
def test_contexts_window_to_the_right(device, causal, left, right):
    case = Batch("paged", UNEVEN, device=device)
    windows = {"causal": causal, "window_left": left, "window_right": right}
    case.compare(*context(case)(return_lse=True, **windows), **windows)


def test_variable_windows_include_both_bounds_and_replace_causality(device):
    case = Batch("paged", [(3, 5), (0, 9), (2, 300)], device=device)
    starts, ends = int32([0, 2, 2, 130, 299], device), int32([4, 2, 3, (1 << 31) - 1, 299], device)
    out, lse = context(case)(
        return_lse=True, variable_window_token_starts=starts, variable_window_token_ends=ends
    )
    keys = [torch.arange(length, device=device) for length in case.lens]
    rows = map(case.rows, range(3))
    masks = [(starts[i, None] <= x) & (x <= ends[i, None]) for i, x in zip(rows, keys, strict=True)]
    case.compare(out, lse, masks=masks)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"is_causal": False}, {"causal": False}),
        ({"window_right": -1}, {"causal": False}),
        ({"window_right": 1}, {"causal": False, "window_right": 1}),
        ({"window_right": 2, "is_causal": False}, {"causal": False, "window_right": 2}),
        ({"is_causal": True}, {}),
    ],
)
def test_decoded_tokens_may_see_later_ones(device, given, meant):
    case = Batch("decode", [(4, 130), (4, 4), (4, 17)], device=device)
    wrapper = case.planned(window_left=5, **given)
    case.compare(*case.results(wrapper), window_left=5, **meant)
    case.compare(wrapper.forward(*case.tensors), **meant)
    arguments = case.plan_arguments()
    del arguments["o_data_type"]
    flashinfer.fast_decode_plan(wrapper, **arguments)
    case.compare(*case.results(wrapper), **meant)
    wrapper = case.planned(q_len_per_req=1, **given)
    case.compare(*case.results(wrapper, q_len_per_req=4), **meant)


@pytest.mark.parametrize("kind", [*PREFILLS, "decode"])
def test_a_graph_follows_each_plans_copy_of_the_slopes(device, capture, kind):
    case = Batch(kind, [(2, 130), (2, 7)], device=device)
    wrapper = case.wrapper(**graph_buffers(kind, 2, device))
    arguments = case.plan_arguments() | {"pos_encoding_mode": "ALIBI"}
    slopes = torch.linspace(0.01, 0.5, case.query.shape[1], device=device)
    wrapper.plan(**arguments, alibi_slopes=slopes.flip(0).cpu())
    out, lse = case.poisoned()
    replay = capture(lambda: wrapper.run(*case.tensors, out=out, lse=lse))
    wrapper.plan(**arguments, alibi_slopes=(given := slopes.clone()))
    given.zero_()
    if kind == "decode":
        del arguments["o_data_type"]
        flashinfer.fast_decode_plan(wrapper, **arguments)
    replay()
    case.compare(out, lse, alibi=slopes)
    causal = {} if kind == "decode" else {"causal": True}
    case.compare(wrapper.forward(*case.tensors, **causal))


@pytest.mark.parametrize("kind", [*PREFILLS, "decode"])
@pytest.mark.parametrize("options", [{"head_dim": 72}, {"kv_dtype": torch.float8_e5m2}])
def test_odd_head_dims_and_e5m2_caches_with_16_bit_sinks(device, kind, options):
    case = Batch(kind, [(2, 130), (2, 7)], device=device, **options)
    sinks = {} if kind == "ragged" else {"sinks": sinks_for(case).to(BF16)}
    case.compare(*case.results(case.planned(), **sinks), **sinks)
