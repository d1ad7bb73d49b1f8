import os
from types import SimpleNamespace

import pytest

from cubin_dispatch._core.errors import DriverError
from cubin_dispatch._runtime import driver as _driver
from cubin_dispatch.selectors._registry import Family
from tests.artifacts.support import finish, flip_bit, start_cli


def test_works_without_a_gpu_or_a_compiler(cache):
    environment = {
        **os.environ,
        "PATH": "",
        "CUDA_VISIBLE_DEVICES": "",
        "CUBIN_DISPATCH_MIRRORS": "http://me:s3cr3t@127.0.0.1:9/cubins",
    }
    result = finish(start_cli("doctor", env=environment))
    assert result.status == 0, result.err
    for phrase in ("no usable GPU", f"{cache}, writable", "http://127.0.0.1:9/cubins"):
        assert phrase in result.out
    assert not cache.exists()


@pytest.mark.parametrize(
    ("arch", "load_error", "problem"),
    [(90, None, None), (90, "driver too old", "driver too old"), (75, None, "This GPU is sm_75")],
)
def test_says_why_a_gpu_cannot_run(cli, monkeypatch, arch, load_error, problem):
    loaded = []

    def load(kernel, params_bytes):
        if load_error:
            raise DriverError(load_error)
        loaded.append(kernel)

    gpu = SimpleNamespace(name="Mock", device=SimpleNamespace(arch=arch, sm_count=132), load=load)
    monkeypatch.setattr(_driver, "driver_cuda_version", lambda: 12080)
    monkeypatch.setattr(_driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(_driver, "gpu", lambda ordinal: gpu)
    if arch == 90:
        family = SimpleNamespace(preloadable=lambda: [("first", 8), ("second", 8)])
        monkeypatch.setattr(Family, "open", lambda self, arch: family)
    report = cli("doctor", "--json").json
    assert report["driver"]["cuda"] == "12.8"
    assert report["can_run"] == (problem is None) == (loaded == ["first"])
    assert (problem or "Attention can run here") in cli("doctor").out


def test_reports_a_damaged_embedded_file_without_fetching(
    cli, sample, server, tmp_path, monkeypatch
):
    manifest = sample.manifest(tmp_path / "m.json", sources=[server.publish(sample)])
    monkeypatch.setenv("CUBIN_DISPATCH_MANIFESTS", manifest)
    flip_bit(sample.write(tmp_path / "embedded" / "sample") / "b.cubin")
    assert "b.cubin" in cli("doctor").out
    assert not server.requests
