"""What a call becomes: its kernel, its params and its tensor maps."""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cubin_dispatch import InvalidArgumentError, decode, dry_run, plan_decode, preload, support
from cubin_dispatch._core.problem import DType
from cubin_dispatch.selectors._hopper import abi as hopper
from cubin_dispatch.selectors._own.abi import Mask
from tests.support.calls import BF16, E4M3, FP16, INT32, dry_launch, fields_of, native_call


def test_params_hold_the_tensors_own_addresses_and_strides():
    fused = torch.empty(6, 6144, dtype=BF16)
    call = native_call(batch=3, heads=32, kv_heads=8, q_len=4, window_left=9, soft_cap=30)
    call |= {
        "query": fused[:, 1024:5120].view(6, 32, 128),
        "page_table": torch.empty(4, 9, dtype=INT32)[1:, 1:6],
        "kv_lens": torch.empty(9, dtype=INT32)[1:],
        "q_offsets": torch.empty(5, dtype=INT32)[1:],
        "out": torch.empty(32, 6, 128, dtype=FP16).transpose(0, 1),
        "lse": torch.empty(32, 7).T[1:],
        "sinks": torch.empty(32),
    }
    addresses = {name: value.data_ptr() for name, value in call.items() if torch.is_tensor(value)}
    expected = addresses | {
        "key": call["kv_cache"][0].data_ptr(),
        "value": call["kv_cache"][1].data_ptr(),
        "q_token_stride": 6144,
        "q_head_stride": 128,
        "out_token_stride": 128,
        "out_head_stride": 6 * 128,
        "lse_token_stride": 1,
        "lse_head_stride": 7,
        "table_request_stride": 9,
        "table_v_offset": 0,
        "q_dtype": DType.BF16,
        "out_dtype": DType.FP16,
        "batch_size": 3,
        "num_q_tokens": 6,
        "max_q_len": 4,
        "group_size": 4,
        "num_pages": 6,
        "tokens_per_page_log2": 4,
        "kv_capacity": 5 * 16,
        "window_left": 9,
        "soft_cap": 30,
        "qk_scale": ctypes.c_float(128**-0.5).value,
        "out_scale": 1,
    }
    fields = fields_of(dry_launch(call).params)
    assert {name: fields[name] for name in expected} == expected


def test_features_that_were_not_asked_for_are_off():
    params = dry_launch(native_call()).params
    for name in ("lse", "sinks", "q_offsets", "draft_mask", "qk_scale_tensor", "soft_cap"):
        assert getattr(params, name) == 0, name
    assert params.window_left >= params.kv_capacity


def test_a_scale_tensor_is_passed_by_address_and_never_read():
    scales = torch.full((2,), math.nan)
    params = dry_launch(native_call(softmax_scale=scales[0], out_scale=scales[1:])).params
    assert params.qk_scale_tensor == scales.data_ptr() == params.out_scale_tensor - 4
    assert params.qk_scale == params.out_scale == 1


def pools(*shape):
    return torch.empty(shape, dtype=BF16)


def cache_forms():
    """Each as a cache, its layout, and its K and V as [pages, tokens, heads, width] views."""
    both = pools(6, 2, 16, 2, 128)
    yield pytest.param(both, "NHD", both.unbind(1), id="5-D NHD")
    both = pools(6, 2, 2, 16, 128)
    yield pytest.param(both, "HND", both.transpose(2, 3).unbind(1), id="5-D HND")
    one = pools(6, 1, 16, 2, 128)
    yield pytest.param(one, "NHD", (one[:, 0], one[:, 0]), id="K is also V")
    halves = pools(6, 2, 16, 256).chunk(2, -1)
    yield pytest.param(halves, "HND", [x.transpose(1, 2) for x in halves], id="K beside V")
    unlike = pools(6, 3, 16, 2, 128)[:, 1], pools(6, 2, 16, 128).transpose(1, 2)
    yield pytest.param(list(unlike), "NHD", unlike, id="unlike strides")


@pytest.mark.parametrize(("cache", "layout", "views"), list(cache_forms()))
def test_every_cache_form_is_read_in_place(cache, layout, views):
    launch = dry_launch(native_call() | {"kv_cache": cache, "kv_layout": layout})
    fields = fields_of(launch.params)
    for letter, pointer, view in zip("kv", ("key", "value"), views, strict=True):
        page, token, head = (2 * stride for stride in view.stride()[:3])
        strides = [fields[f"{letter}_{axis}_bytes"] for axis in ("page", "token", "head")]
        assert (fields[pointer], strides) == (view.data_ptr(), [page, token, head])
        tensor_map = launch.tensor_maps[f"{letter}_map"]
        axes = set(zip(tensor_map["dims"][1:], tensor_map["strides"], strict=True))
        assert (tensor_map["address"], tensor_map["dims"][0]) == (view.data_ptr(), 128)
        assert axes >= {(6, page), (16, token), (2, head)}


def test_the_stride_of_an_axis_of_size_one_does_not_matter():
    call = native_call(batch=1, kv_heads=1)
    call["out"] = torch.empty_like(call["query"])
    odd = {
        "query": call["query"].as_strided((1, 8, 128), (7, 128, 1)),
        "kv_cache": [x.as_strided(x.shape, (2048, 128, 3, 1)) for x in call["kv_cache"]],
    }
    usual, launch = dry_launch(call), dry_launch(call | odd)
    assert launch.tensor_maps == usual.tensor_maps
    assert fields_of(launch.params, ["scratch"]) == fields_of(usual.params, ["scratch"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"mask": Mask.CAUSAL, "kv_dtype": DType.BF16, "head_dim_by_16": 8}),
        ({"window_left": 0}, {"mask": Mask.WINDOW}),
        ({"window_left": -1}, {"mask": Mask.CAUSAL}),
        ({"dtype": FP16, "kv_dtype": E4M3}, {"q_dtype": DType.FP16, "kv_dtype": DType.E4M3}),
        ({"head_dim": 64}, {"head_dim_by_16": 4}),
        ({"head_dim": 240}, {"head_dim_by_16": 16}),
    ],
)
def test_the_key_describes_the_call(options, expected):
    launch = dry_launch(native_call(**options))
    assert type(launch.key) is int
    assert expected.items() <= hopper.KEY.unpack(launch.key).items()


def test_meta_tensors_select_as_cpu_tensors_do():
    cpu, meta = (dry_launch(native_call(device=device)) for device in ("cpu", "meta"))
    assert (cpu.kernel, cpu.key, cpu.grid) == (meta.kernel, meta.key, meta.grid)


def test_a_pool_past_32_bits_keeps_its_sizes():
    call = native_call(device="meta", kv_heads=1)
    by_page = torch.empty(240_000, 2, 32, 1, 128, dtype=BF16, device="meta")
    assert dry_launch(call | {"kv_cache": by_page}).params.num_pages == 240_000
    by_head = torch.empty(2, 2, 1 << 20, 16, 128, dtype=BF16, device="meta").transpose(1, 2)
    launch = dry_launch(call | {"kv_cache": by_head.unbind(), "kv_layout": "HND"})
    assert launch.params.k_head_bytes == 1 << 32
    assert 1 << 32 in launch.tensor_maps["k_map"]["strides"]


def test_more_than_65535_requests_are_one_launch():
    assert dry_launch(native_call(batch=100_000, device="meta")).params.batch_size == 100_000


@pytest.mark.parametrize(
    "sizes",
    [{"pages": 1 << 32}, {"batch": 1 << 31}, {"batch": 1 << 20, "q_len": 1 << 12}],
    ids=str,
)
def test_a_size_too_large_for_its_field_raises_and_never_wraps(sizes):
    with pytest.raises(ValueError, match=r"does not fit|too large"):
        dry_launch(native_call(**sizes, device="meta"))


def test_a_window_beyond_32_bits_sees_everything():
    params = dry_launch(native_call(window_left=1 << 32)).params
    assert params.window_left >= params.kv_capacity


def test_results_are_returned_as_given_or_allocated_and_left_unwritten():
    call = native_call(kv_dtype=E4M3)
    out, lse = torch.full((4, 8, 128), 7.0, dtype=FP16), torch.empty(4, 8)
    with dry_run() as launches:
        assert decode(**call, out=out, lse=lse) is out
        assert decode(**call, lse=lse, return_lse=True)[1] is lse
        new_out, new_lse = decode(**call, out_dtype=E4M3, return_lse=True)
    assert (out == 7).all() and launches[0].params.lse == lse.data_ptr()
    assert (new_out.shape, new_out.dtype) == (out.shape, E4M3)
    assert (new_lse.shape, new_lse.dtype) == (lse.shape, torch.float32)
    assert launches[2].params.out == new_out.data_ptr()
    assert launches[2].params.lse == new_lse.data_ptr()


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"tokens": 0}, {"heads": 0}], ids=str)
def test_an_empty_batch_launches_nothing(sizes):
    call = native_call(**sizes)
    with dry_run() as launches:
        out, lse = decode(**call, return_lse=True)
        assert support(decode, **call)
    assert not launches and out.shape == call["query"].shape and lse.shape == out.shape[:2]


def test_dry_runs_nest_and_end_with_their_block_and_thread():
    call = native_call()
    with dry_run() as outer, ThreadPoolExecutor(1) as pool:
        with pytest.raises(ValueError, match="sm_75"), dry_run(arch="sm_75"):
            decode(**call)
        decode(**call)
        assert "query is on cpu" in str(pool.submit(decode, **call).exception())
    with pytest.raises(InvalidArgumentError, match="query is on cpu"):
        decode(**call)
    assert len(outer) == 1


@pytest.mark.parametrize(
    "gpu", [{"arch": 90}, {"arch": "H100"}, {"sm_count": 0}, {"sm_count": 1.0}]
)
def test_a_malformed_gpu_is_refused(gpu):
    with pytest.raises(InvalidArgumentError, match=next(iter(gpu))), dry_run(**gpu):
        pass


def test_a_plan_launches_what_the_call_would_with_the_tensors_of_each_run():
    call, other = native_call(window_left=5, sinks=torch.empty(8), out_scale=0.5), native_call()
    call["out"], other_out = torch.empty_like(call["query"]), torch.empty_like(call["query"])
    with dry_run() as launches:
        plan = plan_decode(**call)
        assert plan.run(call["query"], call["kv_cache"]) is call["out"]
        decode(**call)
        assert plan.run(other["query"], other["kv_cache"], out=other_out) is other_out
        decode(**call | {"query": other["query"], "kv_cache": other["kv_cache"], "out": other_out})
    fields = [fields_of(launch.params, ["scratch"]) for launch in launches]
    assert fields[0] == fields[1] != fields[2] == fields[3]


def test_support_and_preload_launch_nothing():
    call = native_call()
    with dry_run() as launches:
        answer = support(decode, **call)
        preload(decode, **call)
    assert not launches
    assert answer and answer.reason is None and answer.kernels == (dry_launch(call).kernel,)


def test_preload_refuses_what_the_call_would():
    with dry_run(), pytest.raises(ValueError, match="head_dim"):
        preload(decode, **native_call(head_dim=20))
    with pytest.raises(InvalidArgumentError, match="attention function first"):
        preload(**native_call())


def test_meta_tensors_are_unsupported_where_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    answer = support(decode, **native_call(device="meta"))
    assert not answer and "dry_run" in answer.reason
