"""What the names that rest on other entry points refuse, before any launch."""

from types import SimpleNamespace

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError, flashinfer
from tests.support.cases import BF16, E4M3, FP16
from tests.support.prefill_calls import context, fmha_v2
from tests.support.wrapper_cases import Batch, graph_buffers
from tests.support.wrapper_names_cases import Beams, Cascade, Latent, batch_attention, sink_wrapper

REQUESTS = [(2, 70), (1, 9), (1, 33)]


@pytest.fixture(autouse=True)
def nothing_is_launched():
    with cubin_dispatch.dry_run() as launches:
        yield
    assert not launches


def refused(words):
    return pytest.raises((InvalidArgumentError, UnsupportedProblemError), match=words)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"q": zeros(1, 8, 64)}, "single_prefill_with_kv_cache"),
        ({"k": None}, "k must be"),
        ({"v": zeros(8, 2, 64)}, "v has"),
        ({"kv_layout": "NDH"}, "kv_layout"),
        ({"k_scale": "half"}, "k_scale"),
        ({"pos_encoding_mode": "ROPE_LLAMA"}, "pos_encoding_mode"),
        ({"rope_theta": 1e4}, "rope_theta"),
    ],
)
def test_single_decode(given, words):
    usual = {"q": zeros(8, 64), "k": zeros(9, 2, 64), "v": zeros(9, 2, 64)}
    with refused(words):
        flashinfer.single_decode_with_kv_cache(**usual | given)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"q": zeros(2, 2, 3, 8, 128)}, "q has.*beams"),
        ({"q": zeros(6, 8, 128)}, r"q has.*\[requests, 1, 3,"),
        ({"q_seq_len": 2}, "q_seq_len=2"),
        ({"output": None}, "output"),
        ({"output": zeros(2, 1, 4, 8, 128)[:, :, :3]}, "output has strides"),
        ({"output": zeros(2, 1, 3, 8, 64)}, "output has shape"),
        ({"seq_lens": ints([9, 9], [9, 9])}, "seq_lens.*beams"),
        ({"sinks": torch.zeros(4, 2)}, "sinks"),
        ({"num_kv_heads": 4}, "num_kv_heads=4"),
        ({"kv_layout": "HND"}, "kv_layout"),
        ({"page_size": 32}, "page_size=32"),
        ({"k_sf_cache": zeros(1)}, "k_sf_cache"),
        ({"sliding_win_size": -1}, "sliding_win_size"),
        ({"q_scale": torch.ones(8)}, "q_scale"),
    ],
)
def test_xqa(given, words):
    with refused(words):
        Beams([70, 9], q_len=3, kv_heads=2, device="cpu").output(**given)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"causal": None}, "causal"),
        ({"sm_scale": None}, "sm_scale"),
        ({"num_heads": None}, "num_heads"),
        ({"kv_len_arr": ints(70, 65, 33)}, "kv_len_arr"),
        ({"kv_len_arr": None}, "kv_len_arr"),
        ({"kv_indices": ints(0)}, "kv_indices"),
        ({"seq_lens": ints(70, 9, 33)}, "one of three forms"),
        ({"lse_mode": "ln"}, "lse_mode"),
        ({"use_profiler": True}, "use_profiler"),
        ({"pages": {"metadata": SimpleNamespace()}}, "metadata"),
    ],
)
def test_an_mla_plan(given, words):
    with refused(words):
        Latent(REQUESTS, device="cpu").planned(**given)


@pytest.mark.parametrize(
    ("made", "planned", "given", "words"),
    [
        ({"dtype": FP16, "kv_dtype": torch.bfloat16}, {}, {}, "same dtype or of e4m3"),
        ({"latent_dim": 128}, {}, {}, "512 or 256"),
        ({}, {"output_dtype": FP16}, {}, "output_dtype"),
        ({}, {}, {"kv_len": ints(70, 9, 33)}, "kv_len .* to plan"),
        ({}, {}, {"page_table": ints([0], [1], [2])}, "page_table .* to plan"),
        ({}, {}, {"ckv_scale_arr": torch.ones(9)}, "ckv_scale_arr"),
        ({}, {}, {"profiler_buffer": ints(0)}, "profiler_buffer"),
        ({}, {"head_dim_kpe": 32}, {}, "head_dim_kpe=544"),
        ({}, {"lse_mode": "basee"}, {}, "lse_mode"),
        ({}, {"lse_mode": "base2"}, {"return_lse_base_on_e": True}, "lse_mode"),
        ({}, {}, {"ckv_scale": 0.5, "kpe_scale": 0.25}, "Multiply q_pe"),
        ({}, {}, {"ckv_scale": 0.5}, "kpe_scale"),
        ({}, {}, {"q_scale": torch.ones(16)}, "q_scale"),
        ({}, {}, {"o_scale": 0}, "o_scale"),
        ({}, {}, {"q_pe": zeros(4, 16, 64)}, "either query"),
        ({}, {}, {"q_nope": zeros(4, 16, 512)}, "q_pe must be"),
        ({}, {}, {"query": (zeros(4, 16, 512), zeros(3, 16, 64))}, "q_nope is"),
        ({}, {}, {"query": zeros(4, 1, 16, 576)}, "query has shape"),
    ],
)
def test_an_mla_run(made, planned, given, words):
    case = Latent(REQUESTS, device="cpu", **made)
    wrapper = case.planned(**planned)
    with refused(words):
        case.results(wrapper, **given)


def test_an_mla_plan_that_a_captured_launch_could_not_follow():
    case = Latent(REQUESTS, device="cpu")
    wrapper = case.planned(wrapper=case.graph_wrapper(pages=4))
    for requests, words in (
        ([(3, 9), (1, 9), (0, 9)], "3 in one request"),
        ([(1, 9), (1, 9)], "for 3 requests"),
        ([(1, 300), (1, 9), (1, 9)], "kv_indices"),
    ):
        with refused(words):
            Latent(requests, device="cpu").planned(wrapper=wrapper)
    with refused("qo_indptr"):
        flashinfer.BatchMLAPagedAttentionWrapper(zeros(1), use_cuda_graph=True)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"window_left": 8}, "window_left"),
        ({"pos_encoding_mode": "ALIBI"}, "pos_encoding_mode"),
        ({"q_data_type": E4M3}, "q_data_type"),
        ({"rope_scale": 2.0}, "rope_scale"),
        ({"qo_indptr_arr": [ints(0, 4)]}, "qo_indptr_arr"),
        ({"qo_indptr_arr": [ints(0, 3), ints(0, 2, 3, 4)]}, "span the same"),
        ({"paged_kv_last_page_len": [ints(16), ints(1, 1, 17)]}, "paged_kv_last_page_len"),
    ],
)
def test_a_refused_cascade_plan_leaves_none(given, words):
    case = Cascade(REQUESTS, (2,), device="cpu")
    wrapper = case.planned()
    with refused(words):
        wrapper.plan(**case.plan_arguments() | given)
    with refused("needs a plan"):
        wrapper.run(*case.tensors)


@pytest.mark.parametrize(
    ("arguments", "named", "words"),
    [
        ((), {}, "sinks"),
        ((torch.zeros(8),), {"sinks": torch.zeros(8)}, "sinks once"),
        ((torch.zeros(8), 0.1, 0.1), {}, "two positional"),
        ((0.1,), {}, "sinks"),
        ((torch.zeros(8), "small"), {}, "sm_scale"),
    ],
)
def test_the_sink_wrapper(arguments, named, words):
    case = Batch("paged", REQUESTS, device="cpu")
    with refused(words):
        sink_wrapper(case).run(*case.tensors, *arguments, **named)


@pytest.mark.parametrize("given", [{"pos_encoding_mode": "ALIBI"}, {"use_fp16_qk_reduction": True}])
def test_the_sink_wrappers_constructor(given):
    with refused(next(iter(given))):
        flashinfer.BatchAttentionWithAttentionSinkWrapper(zeros(1), **given)


def test_batch_attention():
    case = Batch("paged", REQUESTS, device="cpu")
    with refused("device='gpu'"):
        flashinfer.BatchAttention(device="gpu")
    with refused(r"kv_len_arr\[1\] is 17"):
        batch_attention(case, kv_len_arr=ints(70, 17, 33))
    with refused("use_profiler"):
        batch_attention(case, use_profiler=True)
    for name, value in (("logits_soft_cap", -1.0), ("profiler_buffer", ints(0))):
        with refused(name):
            batch_attention(case).run(*case.tensors, **{name: value})


def test_the_graph_decode_wrapper_names_its_own_buffers():
    with refused(" indices_buffer"):
        flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(zeros(1), ints(0, 1), None, ints(1))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"append_indptr": ints()}, "append_indptr"),
        ({"seq_lens": ints(5)}, "seq_lens"),
        ({"nnz": -1}, "nnz"),
        ({"positions": ints(0, 0, 0).long()}, "positions"),
        ({"batch_indices": ints(0, 0)}, "batch_indices"),
    ],
)
def test_batch_indices_and_positions(given, words):
    usual = {"append_indptr": ints(0, 1, 3), "seq_lens": ints(5, 5), "nnz": 3}
    with refused(words):
        flashinfer.get_batch_indices_positions(**usual | given)


@pytest.mark.parametrize(
    "given",
    [{"lse_base": "log10"}, {"lse_layout": "TH"}, {"lse_layout": "HN", "lse": torch.zeros(4, 8)}],
)
def test_an_unknown_form_of_lse(given):
    case = Batch("paged", REQUESTS, device="cpu")
    with refused(next(iter(given))):
        case.planned().run(*case.tensors, **given)


def test_later_keywords_of_plans():
    paged, ragged = (Batch(kind, REQUESTS, device="cpu") for kind in ("paged", "ragged"))
    wrapper = paged.wrapper(**graph_buffers("paged", 3, "cpu"), max_total_num_rows=3)
    with refused("max_total_num_rows=3"):
        wrapper.plan(**paged.plan_arguments())
    with refused("kv_indptr_cpu"):
        ragged.planned(kv_indptr_cpu=ints(0, 70))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"is_causal": True, "window_right": -1}, "window_right=-1 .* is_causal=True"),
        ({"window_right": -2}, "window_right"),
        ({"is_causal": False, "pos_encoding_mode": "ALIBI"}, "ALIBI.* is_causal=False"),
        ({"window_right": 1, "pos_encoding_mode": "ALIBI"}, "ALIBI.* window_right"),
        ({"alibi_slopes": torch.ones(8)}, "alibi_slopes needs pos_encoding_mode"),
        ({"alibi_slopes": torch.ones(3), "pos_encoding_mode": "ALIBI"}, "alibi_slopes .* shape"),
        ({"alibi_slopes": [0.5], "pos_encoding_mode": "ALIBI"}, "alibi_slopes"),
    ],
)
def test_the_decode_wrappers_masks_and_slopes(given, words):
    case = Batch("decode", [(2, 9)], device="cpu")
    with refused(words):
        case.planned(**given).run(*case.tensors)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"window_left": 3}, "window_left must be -1"),
        ({"window_right": 0}, "window_right must be -1"),
        ({"variable_window_token_starts": None}, "Pass variable_window_token_starts"),
        ({"variable_window_token_ends": torch.zeros(4).long()}, "token_ends is torch.int64"),
        ({"variable_window_token_ends": torch.zeros(3).int()}, r"token_ends .* shape \[3\]"),
    ],
)
def test_variable_windows(given, words):
    bounds = {f"variable_window_token_{x}": torch.zeros(4).int() for x in ("starts", "ends")}
    with refused(words):
        context(Batch("paged", REQUESTS, device="cpu"))(**bounds | given)


@pytest.mark.parametrize(
    "given", [{"window_left": -1}, {"chunked_attention_size": 64}, {"pos_encoding_mode": "alibi"}]
)
def test_fmha_v2s_bidirectional_window(given):
    call = fmha_v2("SEPARATE_Q_K_V", Batch("ragged", REQUESTS, device="cpu"))
    with refused(next(iter(given))):
        call(**{"mask_mode": "bidirectional_sliding_window", "window_left": 3} | given)
