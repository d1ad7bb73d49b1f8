"""What FlashInfer's prefill and merge functions launch, and what they refuse."""

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.support.calls import BF16, E4M3, FP16, assert_refused, dry_launch, fields_of, misaligned
from tests.support.prefill_calls import ENTRY_POINTS, FMHA_V2_FORMS, fmha_v2, fmha_v2_inputs, single
from tests.support.prefill_cases import PrefillCase


def case_with(page_size=None, **options):
    return PrefillCase([(20, 20), (3, 3)], page_size=page_size, device="cpu", **options)


def fmha_v2_call(form, case=None, **changes):
    case = case or case_with(FMHA_V2_FORMS.get(form), kv_heads=8 if form == "PACKED_QKV" else 2)
    qkv, layout, table = fmha_v2_inputs(case, form)
    return {
        "qkv": qkv, "input_layout": layout, "workspace_buffer": None, "seq_lens": case.kv_lens,
        "max_q_len": 20, "max_kv_len": 20, "bmm1_scale": 0.5, "bmm2_scale": 1.0, "batch_size": 2,
        "cum_seq_lens_q": case.q_offsets, "cum_seq_lens_kv": case.kv_offsets, "block_tables": table,
    } | changes  # fmt: skip


def launch_of(call):
    return dry_launch(call, flashinfer.trtllm_fmha_v2_prefill)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_every_entry_point_asks_the_same_of_the_kernel(entry):
    bind, page_size = ENTRY_POINTS[entry]
    case = case_with(page_size)
    got = dry_launch({"window_left": 7}, bind(case, scale=0.5, out_scale=3.0))
    want = dry_launch({"window_left": 7, "softmax_scale": 0.5, "out_scale": 3.0}, case.call)
    names = ("qk_scale", "out_scale", "window_left", "window_right", "batch_size", "q_offsets")
    assert (got.kernel, got.grid) == (want.kernel, want.grid)
    assert [fields_of(got.params)[n] for n in names] == [fields_of(want.params)[n] for n in names]


def test_packed_qkv_is_three_views_of_one_tensor():
    qkv = (call := fmha_v2_call("PACKED_QKV"))["qkv"]
    maps = launch_of(call).tensor_maps
    for name, view in zip(("q_map", "k_map", "v_map"), qkv.unbind(1), strict=True):
        assert maps[name]["address"] == view.data_ptr()
        assert {2 * stride for stride in view.stride()[:2]} <= set(maps[name]["strides"])


def test_paged_lengths_come_from_the_token_offsets():
    params = launch_of(call := fmha_v2_call("Q_PAGED_KV_HND")).params
    assert (params.kv_lens, params.kv_offsets) == (0, call["cum_seq_lens_kv"].data_ptr())


def test_a_two_row_table_counts_from_k_and_follows_the_distance_to_v(driver):
    call = fmha_v2_call("two pools, one base")
    query, (k, _) = call["qkv"]
    layers = k.new_empty((4, *k.shape))
    for gap in (1, 3, 1):
        flashinfer.trtllm_fmha_v2_prefill(**call | {"qkv": (query, (layers[0], layers[gap]))})
        params = driver.launches[-1].params
        assert params.num_pages == (gap + 1) * len(k)
        assert driver.arguments_of(params.v_map)["address"] == layers.data_ptr()


@pytest.mark.parametrize("start", [0, 4096 * 5 + 8])
def test_pools_that_such_a_table_cannot_count_are_refused(start):
    call = fmha_v2_call("two pools, one base")
    query, (k, _) = call["qkv"]
    memory = k.new_empty(4 * k.numel())
    k, v = (memory[at : at + k.numel()].view(k.shape) for at in (4096, start))
    assert_refused(flashinfer.trtllm_fmha_v2_prefill, call | {"qkv": (query, (k, v))}, "v_cache")


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        ({"mask_mode": "Padding"}, {"window_right": 1 << 30}),
        ({"mask_mode": "padding", "pos_encoding_mode": "ALIBI"}, {"window_right": 0, "alibi": 1}),
        ({"window_left": 5}, {"window_left": 5}),
        ({"window_left": 0}, {"window_left": 1 << 30}),
        ({"window_left": 0, "mask_mode": "sliding_window"}, {"window_left": 0}),
        ({"chunked_attention_size": 8, "mask_mode": "chunked"}, {"chunk_mask": -8}),
        ({"logits_soft_cap_scale": 30.0}, {"soft_cap": 30}),
        ({"bmm1_scale": 0.0}, {"qk_scale": pytest.approx(128**-0.5)}),
        ({"out_dtype": "float16"}, {"out_dtype": 1}),
    ],
    ids=str,
)
def test_fmha_v2_options(changes, fields):
    got = fields_of(launch_of(fmha_v2_call("CONTIGUOUS_Q_KV", **changes)).params)
    assert {name: got[name] for name in fields} == fields


@pytest.mark.parametrize("form", FMHA_V2_FORMS)
def test_statistics_come_with_every_layout(form):
    with cubin_dispatch.dry_run() as launches:
        out, stats = fmha_v2(form, case_with(FMHA_V2_FORMS[form]))(save_softmax_stats=True)
    assert (out.shape, stats.shape, stats.dtype) == ((23, 8, 128), (23, 8, 2), torch.float32)
    assert (launches[0].params.softmax_stats, launches[0].params.lse) == (stats.data_ptr(), 0)


@pytest.mark.parametrize(
    ("form", "changes"),
    [
        ("PACKED_QKV", {"input_layout": "packed"}),
        ("PACKED_QKV", {"input_layout": ["PACKED_QKV"]}),
        ("PACKED_QKV", {"qkv": torch.empty(23, 2, 8, 128, dtype=BF16)}),
        ("PACKED_QKV", {"qkv": None}),
        ("PACKED_QKV", {"mask_mode": "casual"}),
        ("PACKED_QKV", {"mask_mode": None}),
        ("PACKED_QKV", {"pos_encoding_mode": "rope"}),
        ("PACKED_QKV", {"window_left": 3, "mask_mode": "padding"}),
        ("PACKED_QKV", {"chunked_attention_size": 8, "mask_mode": "padding"}),
        ("PACKED_QKV", {"chunked_attention_size": 12}),
        ("PACKED_QKV", {"out_dtype": "nvfp4"}),
        ("PACKED_QKV", {"save_softmax_stats": "yes"}),
        ("PACKED_QKV", {"logits_soft_cap_scale": -1.0}),
        ("PACKED_QKV", {"cum_seq_lens_kv": None}),
        ("PACKED_QKV", {"bmm2_scale": torch.empty(8)}),
        ("SEPARATE_Q_K_V", {"qkv": (None, None)}),
        ("CONTIGUOUS_Q_KV", {"qkv": torch.empty(2, 8)}),
        ("Q_PAGED_KV_NHD", {"block_tables": None}),
        ("Q_PAGED_KV_NHD", {"block_tables": torch.empty(2, 2, 2, dtype=torch.int32)}),
    ],
)
def test_fmha_v2_names_a_bad_argument(form, changes):
    call = fmha_v2_call(form, **changes)
    assert_refused(flashinfer.trtllm_fmha_v2_prefill, call, next(iter(changes)))


def test_a_single_request_needs_no_index_tensor():
    options = {"sm_scale": 0.5, "k_scale": 3.0, "v_scale": 2.0, "scale_q": 4.0}
    params = dry_launch({"case": case_with(), **options}, single).params
    assert (params.page_table, params.kv_lens, params.q_offsets, params.kv_offsets) == (0,) * 4
    assert (params.batch_size, params.max_q_len, params.window_right) == (1, 23, 1 << 30)
    assert (params.qk_scale, params.out_scale, params.q_scale) == (1.5, 2, 4)


@pytest.mark.parametrize(
    "changes",
    [
        {"custom_mask": torch.ones(20, 23, dtype=torch.bool)},
        {"custom_mask": torch.ones(23, 20)},
        {"packed_custom_mask": torch.ones(57, dtype=torch.uint8)},
        {"pos_encoding_mode": "ROPE_LLAMA"},
        {"rope_theta": 1e4},
        {"use_fp16_qk_reduction": True},
        {"kv_cache_sf": (torch.empty(1), torch.empty(1))},
        {"backend": "cutlass"},
        {"kv_layout": "DHN"},
        {"scale_k": torch.empty(8)},
        {"k_scale": torch.empty(1)},
        {"o_dtype": torch.int8},
        {"logits_soft_cap": -1},
    ],
)
def test_single_prefill_names_a_bad_argument(changes):
    assert_refused(single, {"case": case_with(), **changes}, next(iter(changes)))


def states(**changes):
    v, s = torch.empty(5, 4, 64, dtype=BF16), torch.empty(5, 4)
    return {"v": v, "s": s, "v_other": v.clone(), "s_other": s.clone()} | changes


def test_a_merge_in_place_writes_over_its_first_state():
    call = states(mask=torch.empty(5, dtype=torch.bool))
    params = dry_launch(call, flashinfer.merge_state_in_place).params
    assert params.out == params.first == call["v"].data_ptr()
    assert params.lse == params.first_lse == call["s"].data_ptr()
    assert (params.token_mask, params.num_parts) == (call["mask"].data_ptr(), 2)


def test_stacked_states_are_a_first_and_the_rest():
    v, s = torch.empty(5, 3, 4, 64, dtype=FP16), torch.empty(5, 3, 4)
    with cubin_dispatch.dry_run() as launches:
        out, lse = flashinfer.merge_states(v, s)
    params = launches[0].params
    assert (out.shape, out.dtype, lse.shape) == ((5, 4, 64), FP16, (5, 4))
    assert (params.rest, params.rest_lse) == (v[:, 1].data_ptr(), s[:, 1].data_ptr())
    assert (params.rest_part_bytes, params.rest_lse_part_stride, params.num_parts) == (512, 4, 3)


@pytest.mark.parametrize(
    "changes",
    [
        {"v_other": torch.empty(5, 4, 64, dtype=FP16)},
        {"v_other": torch.empty(4, 4, 64, dtype=BF16)},
        {"v_other": torch.empty(5, 4, 68, dtype=BF16)[..., :64]},
        {"v_other": misaligned(torch.empty(5, 4, 64, dtype=BF16))},
        {"s_other": torch.empty(5, 4, dtype=BF16)},
        {"s_other": torch.empty(5, 4, device="meta")},
        {"s": torch.empty(1, 4).expand(5, 4)},
        {"v": torch.empty(5, 4, 64, dtype=E4M3), "v_other": torch.empty(5, 4, 64, dtype=E4M3)},
        {"mask": torch.empty(4, dtype=torch.bool)},
        {"mask": torch.empty(5)},
    ],
)
def test_a_merge_names_a_bad_argument(changes):
    assert_refused(
        flashinfer.merge_state_in_place, states(**changes), rf"\b{next(iter(changes))}\b"
    )


@pytest.mark.parametrize("option", [{"o_dtype": torch.float32}, {"logits_soft_cap": 1e5}])
def test_the_kernels_limits_are_refused_in_the_callers_words(option):
    assert_refused(single, {"case": case_with(), **option}, next(iter(option)))
