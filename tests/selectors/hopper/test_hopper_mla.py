"""MLA decode on Hopper, up to the driver: selection, packing and refusals."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cubin_dispatch import (
    InvalidArgumentError,
    UnsupportedProblemError,
    dry_run,
    flashinfer,
    mla_decode,
    support,
)
from tests.selectors.hopper.limits import assert_within_driver_limits
from tests.support.calls import BF16, E4M3, FP16, INT32, dry_launch, misaligned
from tests.support.wrapper_names_cases import Latent

trtllm_mla = flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla


def empty(*shape, dtype=BF16, device="meta"):
    return torch.empty(shape, dtype=dtype, device=device)


SCALED_ROWS = empty(9, 64, 656, dtype=torch.uint8)


def mla_call(
    *, batch=3, q_len=2, heads=16, latent_dim=512, rope_dim=64, page_size=64, pages=9,
    table_width=4, top_k=0, dtype=BF16, device="meta", **changes,
):  # fmt: skip
    table_shape = (batch, q_len, top_k) if top_k else (batch, table_width)
    return {
        "query": empty(batch, q_len, heads, latent_dim + rope_dim, dtype=dtype, device=device),
        "kv_cache": empty(pages, page_size, latent_dim + rope_dim, dtype=dtype, device=device),
        "workspace_buffer": None,
        "qk_nope_head_dim": 128,
        "kv_lora_rank": latent_dim,
        "qk_rope_head_dim": rope_dim,
        "block_tables": empty(*table_shape, dtype=INT32, device=device),
        "seq_lens": empty(batch, dtype=INT32, device=device),
        "max_seq_len": 256,
        "sparse_mla_top_k": top_k,
        **changes,
    }


promised_shapes = st.fixed_dictionaries(
    {
        "batch": st.integers(1, 8) | st.integers(1, 100_000),
        "q_len": st.integers(1, 8),
        "heads": st.integers(1, 128),
        "latent_dim": st.sampled_from([256, 512]),
        "rope_dim": st.sampled_from([64, 0]),
        "page_size": st.integers(4, 12).map((2).__pow__) | st.integers(1, 300),
        "pages": st.integers(1, 1 << 20),
        "table_width": st.integers(0, 100),
        "top_k": st.just(0) | st.integers(1, 4096),
        "dtype": st.sampled_from([BF16, FP16, E4M3]),
    }
)


@settings(max_examples=200)
@given(promised_shapes, st.integers(1, 200))
def test_every_promised_shape_gets_a_valid_launch(shape, sm_count):
    call = mla_call(**shape)
    launch = dry_launch(call, trtllm_mla, sm_count=sm_count)
    assert_within_driver_limits(launch)
    row_tiles, ranks, layers = launch.grid
    rows = shape["heads"] * (1 if shape["top_k"] else shape["q_len"])
    assert row_tiles == math.ceil(rows / 64)
    assert row_tiles * ranks <= max(sm_count, row_tiles)
    assert layers == min(ranks, 2)
    has_boxes = shape["page_size"] >= 16 and shape["page_size"].bit_count() == 1
    assert ("dense" in launch.kernel) == (has_boxes and not shape["top_k"])
    assert ("widen16" in launch.kernel) == (shape["dtype"] == E4M3 and rows <= 16)
    assert launch.params.lists_rows == bool(shape["top_k"])
    with dry_run(sm_count=sm_count):
        scratch_bytes = support(trtllm_mla, **call).workspace_bytes - (8 << 20)
    record = min(rows, 64) * (2 * shape["latent_dim"] + 8)
    assert scratch_bytes >= row_tiles * (ranks - 1) * (2 * record + 8 * ranks)
    assert scratch_bytes < sm_count * (132 << 10)


@pytest.mark.parametrize(
    ("shape", "cluster"),
    [
        ({"heads": 16}, 1),
        ({"heads": 64}, 2),
        ({"heads": 96}, 1),
        ({"heads": 128}, 2),
        ({"heads": 128, "top_k": 64}, 1),
    ],
)
def test_pairs_of_dense_row_tiles_share_their_loads(shape, cluster):
    assert dry_launch(mla_call(**shape), trtllm_mla).cluster == (cluster, 1, 1)


def test_the_launch_depends_on_neither_the_length_bound_nor_the_batch():
    calls = mla_call(), mla_call(max_seq_len=1 << 20), mla_call(batch=5000)
    assert len({dry_launch(call, trtllm_mla).grid for call in calls}) == 1


def test_params_and_maps_hold_the_tensors_own_addresses():
    layers = empty(9, 3, 32, 576, device="cpu")
    out, lse = empty(3, 2, 16, 512, device="cpu"), torch.empty(3, 2, 16)
    call = mla_call(device="cpu", kv_cache=layers[:, 1], out=out, lse=lse, bmm1_scale=0.25)
    launch = dry_launch(call, trtllm_mla)
    params, maps = launch.params, launch.tensor_maps
    assert (params.out, params.lse, params.qk_scale) == (out.data_ptr(), lse.data_ptr(), 0.25)
    assert maps["q_map"]["address"] == call["query"].data_ptr()
    assert maps["k_map"]["address"] == maps["v_map"]["address"] == layers[:, 1].data_ptr()
    assert maps["k_map"]["strides"] == [1152, 128, 8 * 1152, 3 * 32 * 1152]
    assert maps["k_map"]["box"][2] + maps["v_map"]["box"][2] == 576 // 64


@pytest.mark.parametrize(("heads", "dims"), [(32, [32, 9, 6]), (24, [6 * 24, 9, 1])])
def test_query_rows_that_straddle_tokens_are_mapped_as_one_run(heads, dims):
    assert dry_launch(mla_call(heads=heads), trtllm_mla).tensor_maps["q_map"]["dims"][1:] == dims


def test_counts_for_each_token_take_the_place_of_the_lengths():
    counts = empty(6, dtype=INT32, device="cpu")
    call = mla_call(device="cpu", top_k=32, sparse_mla_top_k_lens=counts)
    params = dry_launch(call, trtllm_mla).params
    assert (params.kv_lens, params.batch_size, params.max_q_len) == (counts.data_ptr(), 6, 1)
    assert (params.page_table, params.kv_capacity) == (call["block_tables"].data_ptr(), 32)


def test_both_apis_select_the_same_kernel():
    call = mla_call(dtype=E4M3, latent_dim=256)
    tensors = (call[name] for name in ("query", "kv_cache", "block_tables", "seq_lens"))
    with dry_run() as launches:
        ours = mla_decode(*tensors, softmax_scale=0.1, latent_dim=256)
        theirs = trtllm_mla(**call)
    assert [launch.kernel for launch in launches] == ["mla_dense_e4m3_d320"] * 2
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) == ((3, 2, 16, 256), BF16)


def test_an_empty_batch_launches_nothing():
    with dry_run() as launches:
        assert trtllm_mla(**mla_call(batch=0)).shape == (0, 2, 16, 512)
    assert not launches


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"kv_cache": empty(9, 64, 576, dtype=FP16)}, "query is bf16 and kv_cache is fp16"),
        ({"dtype": E4M3, "kv_cache": empty(9, 64, 576)}, "query is e4m3 and kv_cache is bf16"),
        ({"kv_cache": empty(9, 64, 576, dtype=torch.float8_e5m2)}, "kv_cache is e5m2"),
        ({"dtype": FP16, "kv_cache": SCALED_ROWS}, "query is fp16.*fp8_ds_mla.*bf16 query"),
        ({"kv_cache": empty(9, 64, 660, dtype=torch.uint8)[..., :656]}, "kv_cache.*multiple of 16"),
        ({"latent_dim": 448, "rope_dim": 128}, "kv_lora_rank.*512 or 256"),
        ({"rope_dim": 32}, "544 columns"),
        ({"kv_cache": empty(9, 64, 580)[..., :576]}, "kv_cache.*multiple of 16"),
        ({"out": empty(3, 2, 16, 512, dtype=E4M3)}, "out is e4m3.*bf16 or fp16"),
        ({"out": empty(3, 2, 16, 516)[..., :512]}, "out has.*multiples of 16"),
        ({"query": empty(3, 2, 16, 580)[..., :576]}, "query has.*multiples of 16"),
        ({"query": empty(3, 2, 32, 576)[:, :, :24]}, "query has.*evenly spaced"),
        ({"batch": 1 << 20, "table_width": 1 << 12}, "query.*Split the batch"),
        (
            {"block_tables": empty(3, 2, 4, dtype=INT32), "uses_shared_paged_kv_idx": False},
            "block_tables has separate rows",
        ),
    ],
)
def test_what_no_kernel_does_is_refused_by_name(changes, complaint):
    with dry_run() as launches:
        with pytest.raises(UnsupportedProblemError, match=complaint):
            trtllm_mla(**mla_call(**changes))
        assert not support(trtllm_mla, **mla_call(**changes))
    assert not launches


@pytest.mark.parametrize("name", ["query", "kv_cache", "out"])
def test_a_misaligned_tensor_is_refused(name):
    call = mla_call(device="cpu", out=empty(3, 2, 16, 512, device="cpu"))
    with pytest.raises(UnsupportedProblemError, match=f"{name} starts at"):
        dry_launch({**call, name: misaligned(call[name])}, trtllm_mla)


@pytest.mark.parametrize("top_k", [0, 32])
def test_a_supplied_lse_is_checked_even_when_it_is_not_returned(top_k):
    with pytest.raises(ValueError, match="lse"):
        dry_launch(mla_call(top_k=top_k, lse=empty(6, 16)), trtllm_mla)


def test_a_pool_too_large_for_its_field_is_refused_and_never_wraps():
    with pytest.raises(ValueError, match="num_pages"):
        dry_launch(mla_call(top_k=8, page_size=1, pages=1 << 32), trtllm_mla)


@pytest.mark.parametrize(("base", "unit"), [("base2", 1), ("basee", 0.6931472)])
def test_the_lse_has_the_base_that_is_asked_for(base, unit):
    launch = dry_launch(mla_call(return_lse_base=base, return_lse=True), trtllm_mla)
    assert launch.params.lse_unit == pytest.approx(unit)


@given(promised_shapes, st.integers(1, 144))
def test_a_workspace_that_served_the_first_release_still_does(shape, sm_count):
    with dry_run(sm_count=sm_count) as launches:
        needed = support(trtllm_mla, **mla_call(**shape)).workspace_bytes
        trtllm_mla(**mla_call(**shape))
    row_tiles, ranks, _ = launches[0].grid
    rows = min(shape["heads"] * (1 if shape["top_k"] else shape["q_len"]), 64)
    records = 2 * (256 + rows * 2 * shape["latent_dim"])
    assert needed <= (8 << 20) + 128 + row_tiles * ranks * (records + 8 * ranks) * (ranks > 1)


LISTS = {"top_k": 4, "page_table": empty(6, 4, dtype=INT32)}


def native_call(*, heads=16, dtype=BF16, kv_dtype=None, device="meta", **changes):
    return {
        "query": empty(6, heads, 576, dtype=dtype, device=device),
        "kv_cache": empty(9, 64, 576, dtype=kv_dtype or dtype, device=device),
        "page_table": empty(3, 4, dtype=INT32, device=device),
        "kv_lens": empty(3, dtype=INT32, device=device),
        "softmax_scale": 0.1,
        "q_len": 2,
        **changes,
    }


def pair(*leading, dtype=BF16, device="meta"):
    return tuple(empty(*leading, width, dtype=dtype, device=device) for width in (512, 64))


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({"dtype": FP16}, "dense_fp16_d576"),
        ({"kv_dtype": E4M3}, "dense_e4m3_d576_widen64"),
        ({"kv_dtype": E4M3, "dtype": FP16, "heads": 8}, "dense_e4m3_d576_widen16"),
        ({"dtype": E4M3, "heads": 8}, "dense_e4m3_d576_widen16"),
        ({"dtype": E4M3, "heads": 9}, "dense_e4m3_d576"),
        ({"kv_cache": SCALED_ROWS}, "gather_e4m3_scaled_d576_widen64"),
        ({"kv_cache": SCALED_ROWS.view(E4M3), "heads": 8}, "gather_e4m3_scaled_d576_widen16"),
        ({"kv_cache": pair(9, 64)}, "gather_bf16_d576"),
        ({"kv_cache": empty(1, 64, 576).expand(9, -1, -1)}, "gather_bf16_d576"),
        ({"query": pair(6, 16)}, "dense_bf16_d576"),
        (LISTS, "sparse_bf16_d576"),
        ({**LISTS, "dtype": FP16}, "gather_fp16_d576"),
        ({**LISTS, "kv_cache": empty(9, 50, 576)[:, :48]}, "gather_bf16_d576"),
        ({**LISTS, "kv_cache": pair(9, 64)}, "gather_bf16_d576"),
        ({**LISTS, "query": empty(6, 16, 512), "kv_cache": empty(9, 64, 512)}, "gather_bf16_d576"),
        (
            {"query": empty(6, 16, 512), "kv_cache": (pair(9, 64)[0], empty(9, 64, 0))},
            "dense_bf16_d576",
        ),
    ],
)
def test_the_kernel_follows_the_dtypes_the_layout_and_the_query_rows(changes, kernel):
    assert dry_launch(native_call(**changes), mla_decode).kernel == f"mla_{kernel}"


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_an_invariant_call_has_one_kernel_whatever_the_longest_query(dtype):
    offsets = {"q_offsets": empty(4, dtype=INT32), "batch_invariant": True}
    calls = (native_call(dtype=dtype, kv_dtype=E4M3, q_len=n, **offsets) for n in (1, 4))
    assert len({dry_launch(call, mla_decode).kernel for call in calls}) == 1


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3])
def test_rotary_parts_are_read_where_they_lie(kv_dtype):
    query, cache = pair(6, 16, device="cpu"), pair(9, 5, dtype=kv_dtype, device="cpu")
    launch = dry_launch(native_call(device="cpu", query=query, kv_cache=cache), mla_decode)
    params, size = launch.params, kv_dtype.itemsize
    assert (params.key, params.k_rotary) == (cache[0].data_ptr(), cache[1].data_ptr())
    assert (params.k_token_bytes, params.k_rotary_page_bytes) == (512 * size, 5 * 64 * size)
    if kv_dtype == E4M3:
        found = [params.query, params.q_rotary]
        assert (params.q_head_bytes, params.q_rotary_token_bytes) == (1024, 16 * 128)
    else:
        found = [launch.tensor_maps[name]["address"] for name in ("q_map", "q_rotary_map")]
        assert params.has_q_rotary_map
    assert found == [part.data_ptr() for part in query]


@pytest.mark.parametrize("width", [576, 512])
def test_a_scaled_row_has_its_rotary_part_after_its_scales_unless_the_query_has_none(width):
    query, cache = empty(6, 16, width, device="cpu"), torch.empty(9, 3, 656, dtype=torch.uint8)
    params = dry_launch(native_call(device="cpu", query=query, kv_cache=cache), mla_decode).params
    assert (params.key, params.k_page_bytes) == (cache.data_ptr(), 3 * 656)
    rotary = (cache.data_ptr() + 528, 656, query.data_ptr() + 1024) if width == 576 else (0, 0, 0)
    assert (params.k_rotary or 0, params.k_rotary_token_bytes, params.q_rotary or 0) == rotary


def test_masks_reach_the_params():
    mask = empty(6, 4, dtype=torch.uint16, device="cpu")[:, :2]
    causal, full, tree = (
        dry_launch(native_call(device="cpu", **options), mla_decode).params
        for options in ({}, {"causal": False}, {"draft_mask": mask})
    )
    assert (causal.window_right, full.window_right) == (0, 1 << 30)
    assert (tree.draft_mask, tree.draft_mask_token_stride) == (mask.data_ptr(), 4)


TREE = empty(6, 2, dtype=torch.uint16)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"query": (*pair(6, 16), None)}, "query must be a tensor, or a .latent, rotary. pair"),
        ({"kv_cache": (empty(9, 64, 576), None)}, "kv_cache must be a tensor"),
        ({"query": (empty(6, 16, 512), empty(5, 16, 64))}, r"query\[1\].*only in their last axis"),
        ({"kv_cache": (empty(9, 64, 512), empty(8, 64, 64))}, r"kv_cache\[1\].*their last axis"),
        ({"kv_cache": (empty(9, 64, 512, dtype=E4M3), empty(9, 64, 64))}, r"kv_cache\[1\] is"),
        ({"query": pair(6, 16)[::-1]}, "query has 64 latent columns, but latent_dim=512"),
        ({"kv_cache": pair(9, 64), "query": empty(6, 16, 512)}, "512, but kv_cache has 576"),
        (
            {"kv_cache": SCALED_ROWS, "query": empty(6, 16, 512), "latent_dim": 256},
            "latent_dim=256",
        ),
        ({"draft_mask": TREE, "causal": False}, "draft_mask.*causal=False"),
        ({"draft_mask": TREE[:4]}, "draft_mask has shape"),
        (
            {"draft_mask": TREE, "top_k": 4, "page_table": empty(6, 4, dtype=INT32)},
            "draft_mask.*top_k",
        ),
    ],
)
def test_parts_and_masks_that_do_not_fit_are_refused(changes, complaint):
    with dry_run() as launches, pytest.raises(InvalidArgumentError, match=complaint):
        mla_decode(**native_call(**changes))
    assert not launches


def test_a_rotary_part_with_misaligned_rows_is_refused():
    cache = (empty(9, 64, 512), empty(9, 64, 68)[..., :64])
    with pytest.raises(UnsupportedProblemError, match=r"kv_cache\[1\].*multiple of 16"):
        dry_launch(native_call(kv_cache=cache), mla_decode)


@pytest.mark.parametrize(("page_size", "is_flat"), [(1, True), (8, True), (16, False)])
def test_the_wrapper_keeps_a_table_of_small_pages_flat(page_size, is_flat):
    with dry_run() as launches:
        case = Latent([(1, 40), (2, 7)], page_size=page_size, device="cpu")
        case.planned().run(*(part.clone() for part in case.parts[:2]), *case.parts[2:])
    (params,) = (launch.params for launch in launches)
    assert (bool(params.page_offsets), params.table_request_stride == 1) == (is_flat, is_flat)
    assert params.has_q_rotary_map


def test_parts_of_a_cache_that_only_seem_to_adjoin_are_read_apart():
    with dry_run() as launches:
        case = Latent([(1, 70)], device="cpu")
        wrapper, (*query, latent, _) = case.planned(), case.parts
        another_layers = (latent, case.cache.clone()[..., 512:])
        for parts in (another_layers, (case.cache[..., 64:], case.cache[..., :64])):
            wrapper.run(*query, *parts)
            params = launches[-1].params
            assert [params.key, params.k_rotary] == [part.data_ptr() for part in parts]


@pytest.mark.usefixtures("trtllm_bundle")
def test_blackwell_refuses_what_only_hopper_takes():
    with dry_run("sm_100"), pytest.raises(UnsupportedProblemError, match="fp8_ds_mla"):
        mla_decode(**native_call(kv_cache=SCALED_ROWS))


@pytest.mark.usefixtures("trtllm_bundle")
@pytest.mark.parametrize(
    "changes",
    [{"causal": False}, {"draft_mask": TREE}, {"query": pair(6, 16)}, {"kv_cache": pair(9, 64)}],
)
def test_on_blackwell_the_portable_family_takes_other_drafts_and_rows_in_parts(changes):
    with dry_run("sm_100") as launches:
        mla_decode(**native_call(**changes))
    assert launches[-1].file.endswith("_sm_100f.cubin")
