"""Reading kernels at run time."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cubin_dispatch._artifacts import open_bundle
from cubin_dispatch._core.errors import FetchError, IntegrityError
from tests.artifacts import server as faults
from tests.artifacts.support import Sample, finish, flip_bit, sha256, snapshot, start_python

DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "flipped": lambda path: flip_bit(path, keep_time=True),
}


@pytest.fixture(autouse=True)
def named_sample(sample, server, tmp_path, monkeypatch):
    manifest = sample.manifest(tmp_path / "sample.json", sources=[server.publish(sample)])
    monkeypatch.setenv("CUBIN_DISPATCH_MANIFESTS", manifest)


def read_all(sample):
    open_bundle.cache_clear()
    return {name: open_bundle("sample").read(name) for name in sample.files}


def test_unknown_names_are_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"no-such-bundle.*hopper-fmha, .*sample"):
        open_bundle("no-such-bundle")
    with pytest.raises(ValueError, match=r"no file named 'd.cubin'.*a\.cubin"):
        open_bundle("sample").read("d.cubin")


def test_first_use_fetches_only_that_file_and_keeps_it(sample, server, cli):
    bundle = open_bundle("sample")
    assert (bundle.name, bundle.sha256) == ("sample", sample.pin)
    assert bundle is open_bundle("sample")
    assert bundle.read("b.cubin") == bundle.read("b.cubin") == sample.files["b.cubin"]
    assert server.take_names() == ["b.cubin", "checksums.txt"]
    assert cli("verify", "--json").json["bundles"][0]["intact_files"] == 1


def test_embedded_copy_is_used_in_place_and_its_damage_falls_through(
    sample, server, cache, tmp_path, cli
):
    embedded = sample.write(tmp_path / "embedded" / "sample")
    assert read_all(sample) == sample.files
    assert not server.requests
    assert not cache.exists()
    flip_bit(embedded / "b.cubin")
    assert read_all(sample) == sample.files
    assert server.take_names() == ["b.cubin"]
    assert cli("verify").status == 0


def test_embedded_copy_needs_no_heavy_import(sample, tmp_path):
    sample.write(tmp_path / "embedded" / "sample")
    code = """
import sys
before = set(sys.modules)
from cubin_dispatch._artifacts import catalog, open_bundle
catalog.EMBEDDED = sys.argv[1]
open_bundle("sample").read("a.cubin")
open_bundle("sample")._note_use("a.cubin")
print(*{name.split(".")[0] for name in set(sys.modules) - before})
"""
    imported = set(finish(start_python(code, tmp_path / "embedded")).out.split())
    assert "hashlib" in imported
    assert not imported & {"torch", "cuda", "requests", "urllib3", "platformdirs", "zipfile", "ssl"}


def test_bundle_fetched_by_url_runs_from_a_copy_of_the_cache(
    sample, server, get, cache, tmp_path, monkeypatch
):
    assert get().status == 0
    server.stop()
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", str(shutil.copytree(cache, tmp_path / "copy")))
    shutil.rmtree(cache)
    assert read_all(sample) == sample.files


@pytest.mark.parametrize("offline", ["0", "1"])
def test_warm_cache_is_neither_written_nor_refreshed(
    sample, server, get, cache, monkeypatch, offline
):
    get()
    server.take_names()
    before = snapshot(cache)
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", offline)
    assert read_all(sample) == sample.files
    assert not server.requests
    assert snapshot(cache) == before


def test_missing_file_offline_names_the_file_the_places_and_the_command(get, server, monkeypatch):
    directory = get().directory
    (directory / "b.cubin").unlink()
    server.take_names()
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "1")
    monkeypatch.setenv("CUBIN_DISPATCH_MIRRORS", "/no/such/mirror")
    with pytest.raises(FetchError) as caught:
        open_bundle("sample").read("b.cubin")
    for phrase in (str(directory), "/no/such/mirror", "cubin-fetch get sample --match b.cubin"):
        assert phrase in str(caught.value)
    assert not server.requests


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_file_is_refused_offline_and_replaced_online(get, sample, monkeypatch, damage):
    path = get().directory / "b.cubin"
    bundle = open_bundle("sample")
    assert bundle.read("b.cubin") == sample.files["b.cubin"]
    DAMAGE[damage](path)
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "1")
    with pytest.raises(IntegrityError) as caught:
        bundle.read("b.cubin")
    assert sha256(path.read_bytes()) in str(caught.value)
    assert sha256(sample.files["b.cubin"]) in str(caught.value)
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "0")
    assert bundle.read("b.cubin") == path.read_bytes() == sample.files["b.cubin"]


@pytest.mark.parametrize("name", ["b.cubin", "checksums.txt"])
def test_login_page_with_status_200_is_never_returned(server, sample, cache, name):
    page = b"<html>Please log in</html>"
    server.always[name] = faults.instead(page)
    with pytest.raises(IntegrityError, match=f"{sha256(page)}.*{sha256(sample.tree[name])}"):
        open_bundle("sample").read("b.cubin")
    assert not list(cache.rglob(name))


def test_read_only_cache_is_used_in_place_and_only_its_gap_is_fetched(
    get, sample, server, cache, tmp_path, monkeypatch
):
    (get().directory / "c.cubin").unlink()
    server.take_names()
    before = snapshot(cache)
    monkeypatch.setenv("CUBIN_DISPATCH_MIRRORS", str(cache))
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", str(tmp_path / "scratch"))
    assert read_all(sample) == sample.files
    assert server.take_names() == ["c.cubin"]
    assert snapshot(cache) == before
    assert [path.name for path in (tmp_path / "scratch").rglob("*.cubin")] == ["c.cubin"]


def test_unwritable_cache_still_serves_the_download(sample, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", str(tmp_path / "file" / "cache"))
    assert read_all(sample) == sample.files
    assert "CUBIN_DISPATCH_CACHE" in caplog.text


def test_new_library_version_downloads_nothing(get, sample, server):
    get()
    server.take_names()
    code = """
from cubin_dispatch._core import version
version.__version__ = "0.1.99"
from cubin_dispatch._artifacts import open_bundle
print(len(open_bundle("sample").read("a.cubin")))
"""
    assert finish(start_python(code)).out.strip() == str(len(sample.files["a.cubin"]))
    assert not server.requests


def test_users_manifest_replaces_a_shipped_one(tmp_path, monkeypatch):
    rebuilt = Sample({"x.cubin": b"rebuilt"})
    rebuilt.write(tmp_path / "build")
    manifest = rebuilt.manifest(tmp_path / "mine.json", name="hopper-fmha", sources=["build"])
    monkeypatch.setenv("CUBIN_DISPATCH_MANIFESTS", manifest)
    assert open_bundle("hopper-fmha").read("x.cubin") == b"rebuilt"


def test_threads_share_one_download(sample, server):
    server.always["a.cubin"] = faults.slow(0.2)
    bundle = open_bundle("sample")
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(bundle.read, ["a.cubin"] * 8)) == {sample.files["a.cubin"]}
    assert len(server.requests_for("a.cubin")) == 1


@pytest.mark.slow
def test_eight_processes_share_one_slow_download(sample, server):
    server.always["a.cubin"] = faults.slow(1)
    code = """
import hashlib
from cubin_dispatch._artifacts import open_bundle
print(hashlib.sha256(open_bundle("sample").read("a.cubin")).hexdigest())
"""
    results = [finish(process) for process in [start_python(code) for _ in range(8)]]
    assert {result.out.strip() for result in results} == {sha256(sample.files["a.cubin"])}
    (request,) = server.requests_for("a.cubin")
    assert time.monotonic() - request.time < 6
    assert len(server.requests_for("checksums.txt")) == 1


def test_uses_are_recorded_only_on_request(tmp_path, monkeypatch):
    lock = tmp_path / "model.lock"
    bundle = open_bundle("sample")
    bundle._note_use("a.cubin")
    monkeypatch.setenv("CUBIN_DISPATCH_RECORD", str(lock))
    for name in ("c.cubin", "b.cubin", "c.cubin"):
        bundle._note_use(name)
    (entry,) = json.loads(lock.read_text())["bundles"]
    assert (entry["sha256"], entry["files"]) == (bundle.sha256, ["b.cubin", "c.cubin"])


def test_recording_never_overwrites_another_kind_of_file(tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("precious")
    monkeypatch.setenv("CUBIN_DISPATCH_RECORD", str(tmp_path / "notes"))
    with pytest.raises(ValueError, match="notes"):
        open_bundle("sample")._note_use("a.cubin")
    assert (tmp_path / "notes").read_text() == "precious"
