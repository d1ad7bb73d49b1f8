import pytest

from cubin_dispatch.selectors import _registry


@pytest.fixture(autouse=True)
def real_bundle(trtllm_bundle, monkeypatch):
    """Even a dry run needs NVIDIA's index. What its family refuses must go to no other."""
    monkeypatch.setattr(_registry, "FAMILIES", _registry.FAMILIES[:2])
