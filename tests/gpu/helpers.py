"""What several files of GPU tests use."""

import contextlib

import pytest
import torch

from tests.support.calls import trtllm_decode

SCALE = 128**-0.5


def assert_all(tensor, value):
    torch.testing.assert_close(
        tensor.float(), torch.full(tensor.shape, float(value), device="cuda"), atol=1e-2, rtol=0
    )


def through_trtllm(case, workspace=None, bound=131072, scale=SCALE, **options):
    query, cache, table, lens = case.args
    return trtllm_decode(
        query, cache, workspace, table, lens, bound, scale, kv_layout="NHD", **options
    )


def cache_forms(k, v):
    """The same pages as engines hold them: (name, cache, kv_layout)."""
    k_heads_first, v_heads_first = k.transpose(1, 2), v.transpose(1, 2)
    yield "5-D NHD", torch.stack((k, v), 1), "NHD"
    yield "5-D HND", torch.stack((k_heads_first, v_heads_first), 1), "HND"
    yield "K and V outermost", torch.stack((k, v)).transpose(0, 1), "NHD"
    yield "NHD pools seen as HND", [k_heads_first, v_heads_first], "HND"
    yield "K beside V", torch.cat((k_heads_first, v_heads_first), -1).chunk(2, -1), "HND"
    yield "unlike strides", (k, v_heads_first.contiguous().transpose(1, 2)), "NHD"


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


@contextlib.contextmanager
def on_few_sms():
    """A green context, in which most CTAs of a launch start only when others have ended."""
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    torch.cuda.synchronize()
    green = green_contexts.GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    green.set_context()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        green.pop_context()
