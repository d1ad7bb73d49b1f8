"""Arguments of decode calls whose data is never read, for tests of the host's side."""

import contextlib
from unittest import mock

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from cubin_dispatch._torch import dispatch, plan
from cubin_dispatch.selectors._hopper import route

BF16, FP16, E4M3, INT32 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32

trtllm_decode = flashinfer.decode.trtllm_batch_decode_with_kv_cache
xqa_decode = flashinfer.decode.xqa_batch_decode_with_kv_cache


def native_call(
    *,
    batch=4,
    tokens=None,
    heads=8,
    kv_heads=2,
    head_dim=128,
    page_size=16,
    pages=6,
    table_width=5,
    dtype=BF16,
    kv_dtype=None,
    device="cpu",
    **options,
):
    """Keyword arguments for `decode`, with an NHD (k, v) cache."""
    tokens = batch * options.get("q_len", 1) if tokens is None else tokens
    pool_shape = (pages, page_size, kv_heads, head_dim)
    k, v = (torch.empty(pool_shape, dtype=kv_dtype or dtype, device=device) for _ in "kv")
    return {
        "query": torch.empty(tokens, heads, head_dim, dtype=dtype, device=device),
        "kv_cache": (k, v),
        "page_table": torch.empty(batch, table_width, dtype=INT32, device=device),
        "kv_lens": torch.empty(batch, dtype=INT32, device=device),
        **options,
    }


def flashinfer_call(**options):
    """The same for either of FlashInfer's decode functions."""
    call = native_call(**options)
    return {
        "block_tables": call.pop("page_table"),
        "seq_lens": call.pop("kv_lens"),
        "workspace_buffer": None,
        "max_seq_len": 80,
        "kv_layout": "NHD",
        **call,
    }


def dry_launch(call, function=None, **gpu):
    """The one launch that the call makes."""
    with cubin_dispatch.dry_run(**gpu) as launches:
        (function or cubin_dispatch.decode)(**call)
    (launch,) = launches
    return launch


@contextlib.contextmanager
def on_the_decode_kernel():
    """Keeps a decode of many rows from going to the prefill kernel."""
    dispatch.plans.clear()
    try:
        with mock.patch.object(route, "_as_prefill_if_faster", return_value=None):
            yield
    finally:
        dispatch.plans.clear()


def assert_refused(function, call, words):
    with cubin_dispatch.dry_run() as launches:
        with pytest.raises(ValueError, match=words) as error:
            function(**call)
        answer = cubin_dispatch.support(function, **call)
    assert isinstance(error.value, cubin_dispatch.CubinDispatchError) and not launches
    assert not answer and answer.reason == str(error.value)


def fields_of(params, without=()):
    """A tensor map counts as the address that it starts with."""
    values = {name: getattr(params, name) for name, _ in params._fields_ if name not in without}
    return {name: getattr(value, "opaque", [value])[0] for name, value in values.items()}


def padded(tensor, axis):
    """The same shape, with other strides on all axes before `axis`."""
    shape = list(tensor.shape)
    shape[axis] += 16
    return tensor.new_empty(shape).narrow(axis, 0, tensor.shape[axis])


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


def counting_traces(monkeypatch):
    """A list that gains an item whenever the checks and the selector run."""
    traces, select = [], plan.select
    monkeypatch.setattr(plan, "select", lambda *given: traces.append(None) or select(*given))
    return traces
