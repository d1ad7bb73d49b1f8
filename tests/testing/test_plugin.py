import os
import subprocess
import sys

import pytest

from cubin_dispatch import FetchError, IntegrityError, InvalidArgumentError, bundles, pytest_plugin
from tests.artifacts.support import ROOT
from tests.support.examples import examples_of
from tests.support.keyed_kernels import build_kernels

FILES = {"a.cubin": b"first", "sub dir/a.cubin": b"second", "empty": b""}


@pytest.fixture
def remote(cubin_pack, cubin_mirror):
    packed = cubin_pack(FILES)
    return bundles.Bundle(cubin_mirror.publish(packed), sha256=packed.sha256)


def test_a_published_bundle_is_fetched_once_into_the_tests_own_cache(
    remote, cubin_mirror, cubin_cache
):
    assert not cubin_cache.exists()
    assert {name: remote.read(name) for name in [*FILES, *FILES]} == FILES
    assert cubin_mirror.requested == ["checksums.txt", *FILES]
    assert len(list(cubin_cache.rglob("a.cubin"))) == 2


def test_the_mirrors_root_serves_by_pin(cubin_pack, cubin_mirror, tmp_path, monkeypatch):
    cubin_mirror.publish(packed := cubin_pack(FILES))
    (tmp_path / "m.json").write_text(f'{{"format": 1, "name": "k", "sha256": "{packed.sha256}"}}')
    monkeypatch.setenv("CUBIN_DISPATCH_MIRRORS", cubin_mirror.url)
    assert bundles.Bundle(tmp_path / "m.json").read("a.cubin") == b"first"


@pytest.mark.parametrize("file", ["a.cubin", "empty", "checksums.txt"])
@pytest.mark.parametrize(("fault", "error"), [("corrupt", IntegrityError), ("fail", FetchError)])
def test_a_fault_lasts_until_it_is_repaired(remote, cubin_mirror, file, fault, error):
    getattr(cubin_mirror, fault)(file)
    with pytest.raises(error, match=file):
        [remote.read(name) for name in FILES]
    cubin_mirror.repair()
    assert {name: remote.read(name) for name in FILES} == FILES


def test_a_fault_can_pass_and_touches_only_its_file(remote, cubin_mirror):
    cubin_mirror.fail("a.cubin", status=429, times=2)
    assert [remote.read(name) for name in FILES] == list(FILES.values())
    assert list(map(cubin_mirror.requested.count, FILES)) == [3, 1, 1]


def test_bad_arguments_are_named(remote, cubin_mirror, cubin_pack):
    for words, call in {
        "typo": lambda: cubin_mirror.corrupt("typo"),
        "times=0": lambda: cubin_mirror.corrupt("a.cubin", times=0),
        "status=200": lambda: cubin_mirror.fail("a.cubin", status=200),
        "bundles.Bundle": lambda: cubin_mirror.publish("kernels"),
        "outside": lambda: cubin_pack({"../outside": b""}),
        "no files": lambda: cubin_pack({}),
    }.items():
        with pytest.raises(InvalidArgumentError, match=words):
            call()


def test_a_directory_is_packed_as_a_copy_with_downloads_off(cubin_pack, tmp_path):
    (tmp_path / "a.cubin").write_bytes(b"first")
    bundle = cubin_pack(tmp_path, name="mine")
    assert (bundle.name, bundle.read("a.cubin"), os.listdir(tmp_path)) == (
        "mine",
        b"first",
        ["a.cubin"],
    )
    assert os.environ["CUBIN_DISPATCH_OFFLINE"] == "1"


@pytest.mark.parametrize("cubin_gpu", ["sm_90", "sm_75"], indirect=True)
def test_the_recording_gpu_has_the_chosen_architecture(cubin_gpu):
    import cubin_dispatch
    from tests.support.calls import native_call

    if cubin_gpu.arch == "sm_75":
        with pytest.raises(cubin_dispatch.UnsupportedProblemError, match="sm_75"):
            cubin_dispatch.decode(**native_call())
    else:
        cubin_dispatch.decode(**native_call())
    assert len(cubin_gpu.launches) == (cubin_gpu.arch == "sm_90")


def test_loading_the_plug_in_imports_next_to_nothing():
    program = """
import sys, pytest
before = set(sys.modules)
import cubin_dispatch.pytest_plugin
print(*set(sys.modules) - before)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    ours = ["", ".pytest_plugin", "._core", "._core.errors", "._core.terminal", "._core.version"]
    assert set(loaded) <= {f"cubin_dispatch{name}" for name in ours}


def test_it_adds_no_hook_and_nothing_that_runs_unasked(request):
    assert not [name for name in vars(pytest_plugin) if name.startswith("pytest_")]
    assert not [name for name in request.fixturenames if "cubin" in name]


@pytest.mark.slow
def test_the_documented_tests_pass_in_a_project_of_their_own(tmp_path):
    build_kernels(tmp_path)
    (tmp_path / "test_it.py").write_text(examples_of("docs/testing.md")[0])
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["cubin_dispatch.pytest_plugin"]')
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "3 passed" in result.stdout and not result.returncode, result.stdout
