"""Marks the tests, and keeps them and their processes off the user's cache and the network."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from cubin_dispatch._artifacts import catalog, open_bundle
from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.settings import FAMILY, MANIFESTS

# The entry point has the same name, so this loads the plug-in only where that is not installed.
pytest_plugins = ["cubin_dispatch.pytest_plugin"]
pytest.register_assert_rewrite("tests.support", "tests.integrations.transformers.model_suite")
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

if "PYTEST_XDIST_WORKER" in os.environ:  # workers whose threads share cores are many times slower
    os.environ.setdefault("OMP_NUM_THREADS", "1")

USERS_ENVIRONMENT = dict(os.environ)
LOOPBACK = ("127.0.0.1", "::1", "localhost")
QUICK_TESTS = "not (gpu or network or slow)"


def pytest_configure(config):
    """Unlike `-m` in addopts, this lets a path on the command line select all of its tests."""
    if config.args_source != pytest.Config.ArgsSource.ARGS and not config.option.markexpr:
        config.option.markexpr = QUICK_TESTS


def pytest_itemcollected(item):
    if item.path.is_relative_to(Path(__file__).with_name("gpu")):
        item.add_marker("gpu")
        item.add_marker(pytest.mark.skip_if_refused("portable-fmha"))
    if "pip_download" in item.fixturenames:
        item.add_marker("network")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Tests are written for all that Hopper has. Another family says what it lacks."""
    try:
        return (yield)
    except UnsupportedProblemError as refusal:
        marker = item.get_closest_marker("skip_if_refused")
        if marker and re.search(marker.args[0], str(refusal)):
            pytest.skip(str(refusal))
        raise


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    from cubin_dispatch.pytest_plugin import _isolate  # pytest must be the first to import it

    root = tmp_path_factory.mktemp("isolated")
    resolve = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        if host is not None and host not in LOOPBACK:
            pytest.fail(f"a test tried to reach {host}")
        return resolve(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("FLASHINFER_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        _isolate(patch, root)
        if FAMILY in USERS_ENVIRONMENT:  # as for the portable family's test bundle
            for name in USERS_ENVIRONMENT.keys() & {FAMILY, MANIFESTS}:
                patch.setenv(name, USERS_ENVIRONMENT[name])
        patch.setenv("NETRC", str(root / "no-netrc"))
        patch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        yield


@pytest.fixture(scope="session")
def pip_download():
    """A function from a requirement to its wheel, which is kept between runs."""
    cache = USERS_ENVIRONMENT.get("XDG_CACHE_HOME") or Path.home() / ".cache"

    def download(requirement):
        directory = Path(cache, "cubin-dispatch-tests", requirement)
        if not any(directory.glob("*.whl")):
            partial = f"{directory}.{os.getpid()}"
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1"]
            command += ["--only-binary=:all:", "--timeout=30", "--dest", partial, requirement]
            result = subprocess.run(command, env=USERS_ENVIRONMENT, capture_output=True, text=True)
            if result.returncode:
                stop = pytest.fail if USERS_ENVIRONMENT.get("CI") else pytest.skip
                stop(f"pip cannot download {requirement}: {result.stderr[-200:]}")
            directory.mkdir(exist_ok=True)
            for wheel in Path(partial).glob("*.whl"):
                wheel.replace(directory / wheel.name)
            os.rmdir(partial)
        return next(directory.glob("*.whl"))

    return download


@pytest.fixture(scope="session")
def trtllm_wheel(pip_download):
    """The path of NVIDIA's real wheel, 458 MB."""
    return pip_download(catalog.find_manifest("trtllm-fmha").wheel)


@pytest.fixture
def trtllm_bundle(trtllm_wheel, monkeypatch):
    """The real `trtllm-fmha`; any file can be read from it during the test."""
    monkeypatch.setenv("CUBIN_DISPATCH_MIRRORS", str(trtllm_wheel))
    return open_bundle("trtllm-fmha")


@pytest.fixture
def driver():
    """The fake driver, with nothing loaded or remembered. CPU tensors count as the GPU's."""
    from tests.support import fake_driver  # imports torch, which the store's tests do without

    fake_driver.forget_everything()
    with pytest.MonkeyPatch.context() as patch:
        yield fake_driver.install(patch)
    fake_driver.forget_everything()
