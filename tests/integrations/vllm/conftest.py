"""These tests need the environment that `.ci/vllm` sets up."""

import importlib.metadata

import pytest

if not list(importlib.metadata.distributions(name="emulated-hopper")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def arch(request, monkeypatch):
    """Makes the platform another GPU. Tests name it with an indirect parameter."""
    from tests.integrations.vllm.cpu_platform import ARCH

    monkeypatch.setenv(ARCH, request.param)
    if request.param == "sm_100":
        request.getfixturevalue("trtllm_bundle")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    from tools.vllm import models

    root = tmp_path_factory.mktemp("models")

    def folder(model_type):
        if not (root / model_type).exists():
            models.save(model_type, root / model_type)
        return str(root / model_type)

    return folder
