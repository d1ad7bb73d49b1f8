"""Only pinned bytes of the right layout reach the driver, wherever the bundle comes from."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cubin_dispatch import CubinDispatchError, IntegrityError, bundles, decode, dry_run, preload
from cubin_dispatch._artifacts import catalog, files
from cubin_dispatch._cli import main
from cubin_dispatch.bundles import Bundle
from cubin_dispatch.selectors._hopper import abi as hopper
from cubin_dispatch.testing import Mirror
from tests.artifacts.support import Sample
from tests.support.calls import FP16, dry_launch, native_call
from tests.support.fake_driver import forget_everything
from tools.bundle.build import OPTIONS
from tools.bundle.nvrtc import compile_program

PIN = catalog.find_manifest("hopper-fmha").sha256


@pytest.fixture
def embedded(cubin_cache, tmp_path, monkeypatch):
    """A copy of the shipped bundle that the test may damage, beside an empty cache."""
    shutil.copytree(catalog.EMBEDDED, tmp_path / "embedded")
    monkeypatch.setattr(catalog, "EMBEDDED", str(tmp_path / "embedded"))
    return tmp_path / "embedded" / "hopper-fmha"


def cubin_of(call, directory):
    return directory / f"{dry_launch(call).kernel}.cubin"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def pin_instead(embedded, tmp_path, monkeypatch):
    """Makes an edited bundle the pinned one, as if it came from another release."""

    def pin(edits):
        contents = {path.name: path.read_bytes() for path in embedded.iterdir()} | edits
        del contents["checksums.txt"]
        bundle, manifest = Sample(contents), tmp_path / "manifest.json"
        bundle.write(embedded)
        manifest.write_text(json.dumps({"format": 1, "name": "hopper-fmha", "sha256": bundle.pin}))
        monkeypatch.setenv("CUBIN_DISPATCH_MANIFESTS", str(manifest))
        forget_everything()

    return pin


def test_the_driver_gets_the_bytes_that_were_hashed_even_if_the_file_then_changes(
    driver, embedded, monkeypatch
):
    path, read_bytes = cubin_of(native_call(), embedded), files.read_bytes
    good = path.read_bytes()

    def read_then_replace(name, *limits):
        content = read_bytes(name, *limits)
        if Path(name) == path:
            path.write_bytes(good + b"changed")
        return content

    monkeypatch.setattr(files, "read_bytes", read_then_replace)
    decode(**native_call())
    assert driver.modules == [good] and path.read_bytes() != good


DAMAGE = {
    "empty": lambda good, other: b"",
    "cut short": lambda good, other: good[:-1],
    "one bit": lambda good, other: good[:9000] + bytes([good[9000] ^ 1]) + good[9001:],
    "a web page": lambda good, other: b"<html>Please sign in</html>",
    "another kernel": lambda good, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cubin_never_reaches_the_driver(driver, embedded, damage):
    decode(**native_call())
    call, (other,) = native_call(dtype=FP16), driver.modules
    path = cubin_of(call, embedded)
    good = path.read_bytes()
    path.write_bytes(bad := DAMAGE[damage](good, other))
    for attempt in (lambda: decode(**call), lambda: preload(decode, **call)):
        with pytest.raises(IntegrityError, match=path.name) as error:
            attempt()
        assert sha256(good) in str(error.value) and sha256(bad) in str(error.value)
    assert driver.modules == [other] and len(driver.launches) == 1
    path.write_bytes(good)
    decode(**call)
    assert driver.modules == [other, good]


@pytest.mark.parametrize("name", ["index.json", "checksums.txt"])
def test_an_edited_index_or_checksum_list_stops_everything(driver, embedded, name):
    (embedded / name).write_bytes((embedded / name).read_bytes() + b"\n")
    with pytest.raises(IntegrityError, match=name):
        decode(**native_call())
    assert not driver.modules


@pytest.mark.parametrize("change", [{"params_layout": "r0-512b-0123456789ab"}, {"format": 99}])
def test_a_bundle_of_another_layout_is_refused_but_import_and_cli_work(
    driver, embedded, pin_instead, change
):
    index = json.loads((embedded / "index.json").read_bytes())
    pin_instead({"index.json": json.dumps(index | change).encode()})
    with pytest.raises(IntegrityError, match="Use the bundle that came with") as error:
        decode(**native_call())
    assert all(str(text) in str(error.value) for text in (*change.values(), hopper.LAYOUT_ID))
    assert not driver.modules
    command = [sys.executable, "-m", "cubin_dispatch._cli", "list"]
    assert "hopper-fmha" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("signature", "complaint"),
    [("{}(Params p)", "takes 64 bytes of parameters"), ("other(Params p)", "no kernel named")],
)
def test_a_pinned_cubin_with_other_parameters_is_refused_before_loading(
    driver, embedded, pin_instead, signature, complaint
):
    path = cubin_of(native_call(), embedded)
    source = 'struct Params { long x[8]; }; extern "C" __global__ void '
    source += signature.format(path.stem) + "{}"
    cubin = compile_program("k.cu", {"k.cu": source}, OPTIONS)[0]
    pin_instead({path.name: cubin})
    with pytest.raises(IntegrityError, match=complaint):
        decode(**native_call())
    assert not driver.modules


@pytest.mark.parametrize("kind", ["directory", "url"])
def test_a_fetched_bundle_runs_from_the_cache_alone(driver, embedded, tmp_path, monkeypatch, kind):
    mirror = embedded.rename(tmp_path / "mirror")
    tree = {path.name: path.read_bytes() for path in mirror.iterdir()}
    with pytest.raises(CubinDispatchError, match="cubin-fetch get"):
        decode(**native_call())

    with Mirror() as server, monkeypatch.context() as patch:
        source = server.publish(Bundle(mirror, sha256=PIN)) if kind == "url" else str(mirror)
        patch.setenv("CUBIN_DISPATCH_OFFLINE", "0")
        assert main(["get", source, "--sha256", PIN]) == 0
    shutil.rmtree(mirror)

    decode(**native_call())
    assert driver.modules == [tree[f"{driver.launches[0].function.name}.cubin"]]
    preload()
    assert set(driver.modules) == {tree[name] for name in tree if name.endswith(".cubin")}


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"wrong")])
def test_preload_in_a_dry_run_fails_on_a_missing_or_wrong_file(embedded, damage):
    call = native_call()
    path = cubin_of(call, embedded)
    damage(path)
    with dry_run():
        preload(decode, **native_call(dtype=FP16))
        for attempt in (lambda: preload(decode, **call), preload):
            with pytest.raises(CubinDispatchError, match=path.name):
                attempt()


def test_a_recording_has_the_kernels_of_calls_that_are_already_warm(driver, tmp_path):
    decode(**native_call())
    with bundles.record(tmp_path / "model.lock"):
        decode(**native_call())
        decode(**native_call(dtype=FP16))
    lock = bundles.Lock(tmp_path / "model.lock")
    launched = {f"{launch.function.name}.cubin" for launch in driver.launches}
    assert len(launched) == 2 and launched == set(lock.files_of(bundles.Bundle("hopper-fmha")))
