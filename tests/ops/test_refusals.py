"""A call that cannot be served raises our ValueError, names the cause, and launches nothing."""

import inspect
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from cubin_dispatch import CubinDispatchError, decode, dry_run, plan_decode, preload, support
from tests.support.calls import (
    BF16,
    E4M3,
    FP16,
    INT32,
    assert_refused,
    dry_launch,
    fields_of,
    flashinfer_call,
    misaligned,
    native_call,
    trtllm_decode,
    xqa_decode,
)

FLASHINFER_WORDS = {
    "page_table": "block_tables",
    "kv_lens": "seq_lens",
    "softmax_scale": "bmm1_scale",
    "out_scale": "bmm2_scale",
    "q_len": "q_len_per_req",
    "pdl": "enable_pdl",
}


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def pair(*shape, dtype=BF16):
    return empty(*shape, dtype=dtype), empty(*shape, dtype=dtype)


# An argument, a bad value, and what the message says besides the argument's name.
BAD_VALUES = [
    ("query", empty(4, 1024), "tokens, heads, head_dim"),
    ("query", empty(4, 1, 8, 128), "tokens, heads, head_dim"),
    ("query", empty(4, 8, 64), "head_dim 64"),
    ("query", empty(4, 5, 128), "multiple of the 2 KV heads"),
    ("query", empty(4, 8, 128, dtype=torch.float32), "bf16"),
    ("query", empty(4, 8, 128, dtype=torch.float64), "float64"),
    ("query", empty(4, 8, 128, dtype=FP16), "It can be bf16"),
    ("query", empty(4, 8, 128, dtype=E4M3), "It can be bf16"),
    ("query", empty(4, 8, 256)[..., ::2], "stride 1"),
    ("query", empty(4, 8, 129)[..., :128], "even"),
    ("query", misaligned(empty(4, 8, 128)), "multiple of 4 bytes"),
    ("kv_cache", empty(6, 16, 2, 128), "pair"),
    ("kv_cache", empty(2, 6, 16, 2, 128), "1 or 2"),
    ("kv_cache", [empty(6, 16, 2, 128)] * 3, "3 items"),
    ("kv_cache", (empty(6, 16, 2, 128), None), "dense tensor"),
    ("kv_cache", pair(6, 16, 256), "pages"),
    ("kv_cache", (empty(6, 16, 2, 128), empty(5, 16, 2, 128)), "agree"),
    ("kv_cache", (empty(6, 16, 2, 128), empty(6, 16, 2, 128, dtype=FP16)), "one dtype"),
    ("kv_cache", (empty(6, 16, 2, 128), empty(6, 16, 2, 48)[..., :44]), "48"),
    ("kv_cache", (empty(6, 16, 2, 128), misaligned(empty(6, 16, 2, 128))), "16 bytes"),
    ("kv_cache", pair(6, 16, 0, 128), "empty axis"),
    ("kv_cache", pair(6, 16, 2, 128, dtype=torch.float32), "e4m3"),
    ("kv_cache", pair(6, 16, 2, 128, dtype=torch.uint8), "view an FP8 cache"),
    ("kv_cache", pair(6, 16, 2, 64, dtype=torch.uint8), "NVFP4"),
    ("kv_cache", empty(6, 2, 16, 2, 132)[..., :128], "never copied"),
    ("kv_cache", empty(6, 2, 16, 128, 2).transpose(3, 4), "stride 1"),
    ("kv_layout", "nhd", "'HND', 'NHD'"),
    ("kv_layout", "HND", "16 KV heads"),
    ("page_table", empty(4, 5, dtype=torch.int64), "int32"),
    ("page_table", empty(3, 5, dtype=INT32), "3 requests"),
    ("page_table", empty(20, dtype=INT32), "requests, pages"),
    ("page_table", empty(4, 3, 5, dtype=INT32), "shape"),
    ("page_table", empty(5, 4, dtype=INT32).T, "stride 1"),
    ("kv_lens", empty(4, dtype=torch.int64), "int32"),
    ("kv_lens", empty(3, dtype=INT32), "3 requests"),
    ("kv_lens", empty(4, 1, dtype=INT32), "shape"),
    ("kv_lens", empty(1, dtype=INT32).expand(4), "stride 1"),
    ("kv_lens", empty(4, dtype=INT32).to("meta"), "one device"),
    ("q_len", 0, "1 or more"),
    ("q_len", 3, "4 tokens"),
    ("q_offsets", empty(5, dtype=INT32), "q_len"),
    ("softmax_scale", math.nan, "finite"),
    ("softmax_scale", 1e39, "finite"),
    ("softmax_scale", torch.ones(8), "one element"),
    ("softmax_scale", torch.ones(1, dtype=BF16), "float32"),
    ("out_scale", None, "number"),
    ("window_left", -2, "-1 or more"),
    ("window_left", (127, 0), "integer"),
    ("sinks", empty(8, dtype=torch.float64), "float32"),
    ("sinks", torch.empty(2), "each query head"),
    ("sinks", [torch.empty(8)], "list"),
    ("soft_cap", -1, "0 or more"),
    ("soft_cap", 1e9, "accurate"),
    ("soft_cap", 1e-50, "accurate"),
    ("out", empty(5, 8, 128), r"\[4, 8, 128\]"),
    ("out", empty(4, 1024), r"\[4, 8, 128\]"),
    ("out", empty(1, 8, 128).expand(4, 8, 128), "overlap"),
    ("out", empty(4, 8, 128, dtype=torch.float32), "fp32"),
    ("out", misaligned(empty(4, 8, 128)), "multiple of 4 bytes"),
    ("out_dtype", torch.float32, "fp32"),
    ("out_dtype", "nvfp4", "Blackwell"),
    ("out_dtype", "bfloat16", "torch.bfloat16"),
    ("lse", empty(4, 8), "float32"),
    ("lse", torch.empty(8, 4), r"\[4, 8\]"),
    ("lse", torch.empty(8).expand(4, 8), "overlap"),
    ("return_lse", "yes", "False, True"),
    ("pdl", "auto", "False, True"),
]


@pytest.mark.parametrize(("name", "value", "words"), BAD_VALUES, ids=[x[0] for x in BAD_VALUES])
def test_a_bad_value_is_refused_in_the_callers_words(name, value, words):
    assert_refused(decode, native_call() | {name: value}, f"(?=.*{name}).*{words}")
    name = FLASHINFER_WORDS.get(name, name)
    for function in (trtllm_decode, xqa_decode):
        if name in inspect.signature(function).parameters:
            assert_refused(function, flashinfer_call() | {name: value}, f"(?=.*{name}).*{words}")


@pytest.mark.filterwarnings("ignore:.*nested")
def test_a_nested_query_is_refused():
    query = torch.nested.nested_tensor([empty(1, 8, 128), empty(3, 8, 128)])
    assert_refused(decode, native_call() | {"query": query}, "query must be a dense tensor")


def test_out_and_out_dtype_must_agree():
    assert_refused(decode, native_call(out=empty(4, 8, 128), out_dtype=FP16), "out_dtype")


class Wrapper(torch.Tensor):
    """Like a DTensor, it has a shape and a device, but no memory of its own."""

    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_tensor_without_memory_is_not_taken_for_an_absent_one(driver, is_warm):
    call = native_call(sinks=torch.empty(8), lse=torch.empty(4, 8), out_scale=torch.empty(1))
    if is_warm:
        decode(**call)
    for name in ("sinks", "lse", "out_scale", "query"):
        freed = torch.empty_like(call[name])
        freed.untyped_storage().resize_(0)  # as offloading and sharding do
        for hollow in (Wrapper(call[name]), freed):
            with pytest.raises(ValueError, match=f"{name}.*no memory"):
                decode(**call | {name: hollow})
    assert len(driver.launches) == is_warm


CARELESS_VALUES = [
    *(None, ..., True, -1, 0, 1, 2.5, 10**400, math.inf, 1j, "", "1", b"1", object(), int),
    *([], [1, 2], (None, None), {}, {1}, torch.float32, np.float32(0.5), np.int64(1)),
    *(np.ones(2), np.ones((4, 8, 128), np.float16), np.dtype("float16")),
    *(torch.tensor(1), torch.tensor(1.0), torch.ones(2), torch.empty(0), torch.tensor(True)),
    *(torch.tensor(1, dtype=INT32), torch.ones((), device="meta"), torch.eye(4).to_sparse()),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "name"),
    [
        pytest.param(function, name, id=f"{function.__name__.split('_')[0]}-{name}")
        for function in (decode, trtllm_decode, xqa_decode)
        for name in inspect.signature(function).parameters
    ],
)
def test_nothing_in_any_argument_raises_a_foreign_error(driver, function, name):
    call = native_call() if function is decode else flashinfer_call()
    function(**call)
    for value in CARELESS_VALUES:
        driver.launches.clear()
        try:
            function(**call | {name: value})
        except CubinDispatchError as error:
            assert isinstance(error, ValueError) and not driver.launches, value
        else:
            assert len(driver.launches) == 1, value


@pytest.mark.parametrize("name", ["query", "kv_cache", "out", "lse"])
def test_a_held_plan_refuses_careless_values_too(driver, either_guard, name):
    call = native_call(out=empty(4, 8, 128), lse=torch.empty(4, 8))
    plan, given = plan_decode(**call), {name: call[name] for name in ("query", "kv_cache")}
    for value in CARELESS_VALUES:
        if value is not None:
            with pytest.raises(ValueError, match=name):
                plan.run(**given | {name: value})
    assert not driver.launches


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("softmax_scale", 0.5, np.float32(0.5)),
        ("softmax_scale", 0.5, np.float64(0.5)),
        ("softmax_scale", 0.5, Fraction(1, 2)),
        ("out_scale", 2.0, 2),
        ("soft_cap", 30.0, np.int32(30)),
        ("soft_cap", None, 0),
        ("window_left", 7, np.int64(7)),
        ("q_len", 2, np.uint8(2)),
        ("pdl", False, np.False_),
    ],
)
def test_other_kinds_of_number_mean_the_same(name, usual, other):
    call = native_call(out=empty(4, 8, 128))
    launches = [dry_launch(call | {name: value}) for value in (usual, other)]
    assert fields_of(launches[0].params, ["scratch"]) == fields_of(launches[1].params, ["scratch"])
    assert launches[0].pdl == launches[1].pdl


def test_parameters_and_inference_tensors_are_tensors(driver, either_guard):
    sinks = torch.nn.Parameter(torch.empty(8))
    with torch.inference_mode():
        made_for_inference = native_call(sinks=sinks)
    for call in (native_call(sinks=sinks), made_for_inference) * 2:
        decode(**call)
        params = driver.launches[-1].params
        assert (params.sinks, params.query) == (sinks.data_ptr(), call["query"].data_ptr())


@pytest.mark.parametrize("ask", [support, preload])
def test_asking_without_the_function_is_refused(ask):
    for function in (native_call()["query"], "decode"):
        with dry_run(), pytest.raises(ValueError, match="attention function"):
            ask(function)
