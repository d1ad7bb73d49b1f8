"""MLA decode on Hopper, up to the driver: selection, packing and refusals."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cubin_dispatch import UnsupportedProblemError, dry_run, flashinfer, mla_decode, support
from tests.selectors.hopper.limits import assert_within_driver_limits
from tests.support.calls import BF16, E4M3, FP16, INT32, dry_launch, misaligned

trtllm_mla = flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla


def empty(*shape, dtype=BF16, device="meta"):
    return torch.empty(shape, dtype=dtype, device=device)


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
        "page_size": st.integers(4, 12).map((2).__pow__),
        "pages": st.integers(1, 1 << 20),
        "table_width": st.integers(0, 100),
        "top_k": st.just(0) | st.integers(1, 4096),
        "dtype": st.sampled_from([BF16, E4M3]),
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
    assert ("sparse" in launch.kernel) == bool(shape["top_k"])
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
        ({"dtype": FP16}, "query is fp16.*bf16 or both e4m3"),
        ({"kv_cache": empty(9, 64, 576, dtype=E4M3)}, "kv_cache is e4m3"),
        ({"latent_dim": 448, "rope_dim": 128}, "kv_lora_rank.*576 and 512"),
        ({"rope_dim": 32}, "544 columns"),
        ({"page_size": 8}, "kv_cache has a page size of 8.*16"),
        ({"page_size": 48}, "kv_cache has a page size of 48.*16"),
        ({"pages": 0}, "kv_cache.*empty"),
        ({"kv_cache": empty(9, 64, 580)[..., :576]}, "kv_cache.*multiple of 16"),
        ({"kv_cache": empty(9, 50, 576)[:, :48], "top_k": 8}, "kv_cache has gaps"),
        ({"out": empty(3, 2, 16, 512, dtype=FP16)}, "out is fp16.*bf16"),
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
