import pytest
import torch

from cubin_dispatch._integrations.transformers import arguments
from tests.integrations.transformers.models import Bench
from tests.support.emulator import emulating


@pytest.fixture
def arch():
    return "sm_90"


@pytest.fixture
def calls(monkeypatch, arch):
    """Each emulated call's launches and arguments. Models may then be float32."""
    monkeypatch.setattr(arguments, "_DTYPES", (*arguments._DTYPES, torch.float32))
    with emulating(takes_float32=True, arch=arch) as emulator:
        yield emulator.calls


@pytest.fixture
def bench(calls):
    with torch.no_grad():
        yield Bench("cpu", torch.float32, tolerance=1e-4)
