import functools

import pytest

from cubin_dispatch._artifacts import catalog, open_bundle
from cubin_dispatch._artifacts.sources import base
from cubin_dispatch._cli import main
from tests.artifacts.server import Server
from tests.artifacts.support import Result, Sample


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache. The test may use loopback servers, and pip finds nothing."""
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheelhouse"))
    monkeypatch.setattr(catalog, "EMBEDDED", str(tmp_path / "embedded"))
    monkeypatch.setattr(base, "FIRST_BACKOFF_SECONDS", 0.01)
    open_bundle.cache_clear()
    yield tmp_path / "cache"
    open_bundle.cache_clear()


@pytest.fixture
def new_server():
    servers = []

    def start(**options):
        servers.append(Server(**options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(new_server):
    return new_server()


@pytest.fixture
def sample():
    return Sample()


@pytest.fixture
def cli(capsys):
    def run(*args):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def get(cli, server, sample):
    """`cubin-fetch get` of `sample` from `server`."""
    return functools.partial(cli, "get", server.publish(sample), "--sha256", sample.pin)
