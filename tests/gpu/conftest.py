"""A test here runs where our own kernels come first, unless it is marked with other `archs`."""

import contextlib
import os

import pytest
import torch

from cubin_dispatch._core.settings import FAMILY
from cubin_dispatch.selectors._trtllm.abi import ARCHS as BLACKWELL
from tests.support.calls import on_the_decode_kernel
from tests.support.own_kernels import kernel  # noqa: F401

OURS = (80, 86, 87, 89, 90, 120, 121)


def pytest_configure(config):
    config.addinivalue_line("markers", "archs(*numbers): the GPUs that a test runs on, as 90")


@pytest.fixture(autouse=True)
def needs_gpu(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    major, minor = torch.cuda.get_device_capability()
    arch, marker = 10 * major + minor, request.node.get_closest_marker("archs")
    if arch == 90 and os.environ.get(FAMILY) == "portable-fmha":
        arch = 89  # Hopper stands in for another GPU, and so lacks its own kernels
    if arch not in (marker.args if marker else OURS):
        pytest.skip(f"is not for sm_{arch}")
    if arch in BLACKWELL:
        request.getfixturevalue("trtllm_bundle")
    yield
    torch.cuda.synchronize()  # a fault belongs to the test that caused it
    if torch.cuda.memory_reserved() > 2 << 30:  # so that tests can run side by side
        torch.cuda.empty_cache()


@pytest.fixture(params=[contextlib.nullcontext, on_the_decode_kernel], ids=["routed", "decode"])
def either_kernel(request):
    """Runs a decode with many rows on both of Hopper's kernels."""
    with request.param():
        yield
