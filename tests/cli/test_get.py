"""`get` from sources that behave."""

import errno
import fcntl
import json
import os
import pty
import shutil
import struct
import termios
import zipfile

import pytest

from cubin_dispatch._artifacts import open_bundle
from tests.artifacts.support import (
    Sample,
    content,
    finish,
    flip_bit,
    read_tree,
    snapshot,
    start_cli,
    start_python,
)


def test_last_line_is_the_directory_of_the_files(cli, server, tmp_path, monkeypatch):
    sample = Sample({"a b#1?%.cubin": b"1", "deep/é/r.cubin": b"2", "empty": b"", "twin": b"1"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", "relative")
    directory = cli("get", server.publish(sample, "/x"), "--sha256", sample.pin.upper()).directory
    assert directory.is_relative_to(tmp_path / "relative")
    assert read_tree(directory) == sample.tree
    assert len(server.requests) == 4  # equal files are downloaded once


def test_only_what_is_missing_is_fetched(cli, server, cache):
    sample = Sample.numbered(100)
    command = ("get", server.publish(sample), "--sha256", sample.pin)
    directory = cli(*command).directory
    assert server.take_names() == sorted(sample.tree)
    before = snapshot(cache)
    assert cli(*command).directory == directory
    assert snapshot(cache) == before
    assert server.take_names() == []
    (directory / "k1.cubin").unlink()
    os.truncate(directory / "k2.cubin", 10)
    flip_bit(directory / "k3.cubin")
    (directory / "k4.cubin").touch()
    assert cli(*command, "--json").json["bundles"][0]["fetched_files"] == 3
    assert server.take_names() == ["k1.cubin", "k2.cubin", "k3.cubin"]
    assert read_tree(directory) == sample.tree


@pytest.mark.parametrize("has_links", [True, False])
def test_new_version_downloads_only_new_content(cli, get, server, sample, monkeypatch, has_links):
    old = get().directory
    flip_bit(old / "c.cubin", keep_time=True)
    files = {**sample.files, "a.cubin": b"new", "renamed.cubin": sample.files["b.cubin"]}
    newer = Sample(files)
    server.take_names()
    if not has_links:
        monkeypatch.setattr(os, "link", lambda *paths: os.stat("/no/links/here"))
    new = cli("get", server.publish(newer, "/v2"), "--sha256", newer.pin).directory
    assert server.take_names() == ["a.cubin", "c.cubin", "checksums.txt"]
    assert read_tree(new) == newer.tree
    assert (old / "a.cubin").read_bytes() == sample.files["a.cubin"]
    assert (new / "renamed.cubin").samefile(old / "b.cubin") == has_links


def test_warm_get_and_verify_work_on_a_read_only_copy(get, server, sample, cache, tmp_path):
    get()
    server.take_names()
    copy = shutil.copytree(cache, tmp_path / "copy", copy_function=shutil.copy)  # new file times
    environment = {**os.environ, "CUBIN_DISPATCH_CACHE": str(copy)}
    # Permissions do not bind root, so the interpreter refuses the writes.
    read_only = f"""
import errno, os
def refuse(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if (writes or event in ("os.mkdir", "os.rename", "os.remove")) and {str(copy)!r} in str(args):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
sys.addaudithook(refuse)
"""

    def run(*args):
        return finish(start_cli(*args, prelude=read_only, env=environment))

    before = snapshot(copy)
    directory = run("get", server.url, "--sha256", sample.pin).directory
    assert read_tree(directory) == sample.tree
    assert run("verify").status == run("list").status == 0
    assert snapshot(copy) == before
    assert not server.requests
    (directory / "a.cubin").unlink()
    run("get", server.url, "--sha256", sample.pin).assert_fails("Read-only", "CUBIN_DISPATCH_CACHE")


LAYOUTS = ["bundle", "list", "file-url", "mirror", "wheel", "stored-zip"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_local_sources_work_offline(cli, sample, tmp_path, monkeypatch, layout):
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "1")
    directory = sample.write(tmp_path / "my mirror" / sample.pin)
    (tmp_path / "a.whl").write_bytes(sample.zipped())
    (tmp_path / "a.zip").write_bytes(sample.zipped("", zipfile.ZIP_STORED))
    sources = [directory, directory / "checksums.txt", directory.as_uri(), directory.parent]
    source = [*sources, tmp_path / "a.whl", tmp_path / "a.zip"][LAYOUTS.index(layout)]
    fetched = cli("get", source, "--sha256", sample.pin).directory
    assert read_tree(fetched) == sample.tree
    assert not (fetched / "a.cubin").samefile(directory / "a.cubin")


def test_offline_makes_no_request(get, server, monkeypatch):
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "1")
    get().assert_fails("checksums.txt", "CUBIN_DISPATCH_OFFLINE")
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "maybe")
    get().assert_fails("CUBIN_DISPATCH_OFFLINE is 'maybe'")
    assert not server.requests


@pytest.mark.parametrize("prefix", ["/root/v1/fmha", "/root"])
def test_url_may_be_a_mirror_or_the_bundle_itself(cli, server, sample, tmp_path, prefix):
    server.publish(sample, prefix)
    manifest = sample.manifest(tmp_path / "m.json", path="v1/fmha")
    assert read_tree(cli("get", manifest, "--from", f"{server.url}/root/").directory) == sample.tree
    assert len(server.requests) <= len(sample.tree) + 2


@pytest.mark.slow
def test_sources_are_tried_in_order(cli, new_server, tmp_path, monkeypatch):
    """Source n has files 0 to n, so it should be asked for file n and all later ones."""
    sample = Sample.numbered(6)

    def part(last):
        return Sample({f"k{n}.cubin": content(n) for n in range(last + 1)}, sample.listing)

    part(0).write(tmp_path / "other-cache/v1/bundles" / sample.pin)
    part(1).write(tmp_path / "site/flashinfer_cubin/cubins/v1/fmha")
    (tmp_path / "site/flashinfer_cubin/__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "site")
    first, second, publisher, overridden = (new_server() for _ in range(4))
    for last, server in enumerate((first, second, publisher), 2):
        server.publish(part(last), "/v1/fmha")
    write_wheel(sample, tmp_path / "wheelhouse")
    monkeypatch.setenv(
        "CUBIN_DISPATCH_MIRRORS", f"{first.url}, {second.url},{tmp_path}/other-cache"
    )
    monkeypatch.setenv("FLASHINFER_CUBINS_REPOSITORY", publisher.url)
    manifest = sample.manifest(
        tmp_path / "m.json", path="v1/fmha", repository=overridden.url, wheel="made-up-cubins==1.0"
    )
    assert read_tree(cli("get", manifest).directory) == sample.tree
    for last, server in enumerate((first, second, publisher), 2):
        asked = set(server.take_names()) - {"checksums.txt"}
        assert asked == {f"k{n}.cubin" for n in range(last, 6)}
    assert not overridden.requests


def write_wheel(sample, directory):
    metadata = {
        "made_up_cubins-1.0.dist-info/METADATA": "Metadata-Version: 2.1\n"
        "Name: made-up-cubins\nVersion: 1.0\n",
        "made_up_cubins-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n",
    }
    directory.mkdir()
    (directory / "made_up_cubins-1.0-py3-none-any.whl").write_bytes(sample.zipped(extra=metadata))


@pytest.mark.slow
def test_pips_wheel_is_kept_and_replaced_when_damaged(cli, sample, cache, tmp_path, monkeypatch):
    manifest = sample.manifest(tmp_path / "m.json", wheel="made-up-cubins==1.0")
    cli("get", manifest).assert_fails("pip download made-up-cubins==1.0", "No matching")
    write_wheel(sample, tmp_path / "wheelhouse")
    assert "with pip" in cli("get", manifest, "--match", "a*").err
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "1")
    assert cli("get", manifest, "--match", "b*").status == 0
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "0")
    (wheel,) = cache.rglob("*.whl")
    os.truncate(wheel, 100)
    assert read_tree(cli("get", manifest).directory) == sample.tree


def test_from_replaces_the_publishers_server_and_pip(cli, sample, server, tmp_path, monkeypatch):
    monkeypatch.delenv("FLASHINFER_CUBINS_REPOSITORY")
    server.publish(sample, "/v1")
    manifest = sample.manifest(tmp_path / "m.json", path="v1", repository=server.url, wheel="x==1")
    result = cli("get", manifest, "--from", tmp_path / "empty")
    result.assert_fails("empty")
    assert "pip" not in result.err
    assert not server.requests
    assert read_tree(cli("get", manifest).directory) == sample.tree


def test_wheel_url_is_read_by_range(cli, server):
    sample = Sample({f"k{n}.cubin": content(n, 50_000) for n in range(40)})
    server.files["/a.whl"] = sample.zipped()
    result = cli("get", f"{server.url}/a.whl", "--sha256", sample.pin, "--match", "k7.cubin")
    assert (result.directory / "k7.cubin").read_bytes() == sample.files["k7.cubin"]
    assert server.sent_bytes < 70_000


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("--match sm_90*d64*", "sm_90a_bf16_d64 sm_90a_fp16_d64"),
        ("--match combine.cubin --match *103*bf*64*", "combine sm_103a_bf16_d64"),
        ("--arch sm_90 --dtype bf16", "combine sm_90a_bf16_d128 sm_90a_bf16_d64"),
        ("--arch 100 --dtype float16 --head-dim 96", "sm_100f_fp16_d128"),
        ("--arch 10.3 --dtype BF16 --head-dim 64", "sm_100f_bf16_d64 sm_103a_bf16_d64"),
        ("--arch sm100 --head-dim 64 --head-dim 128 --match *bf16*d64*", "sm_100f_bf16_d64"),
    ],
)
def test_filters_fetch_the_matching_files_and_the_index(cli, server, filters, expected):
    sample = Sample.indexed()
    directory = cli(
        "get", server.publish(sample), "--sha256", sample.pin, *filters.split()
    ).directory
    names = sorted([*(f"{each}.cubin" for each in expected.split()), "checksums.txt", "index.json"])
    assert sorted(read_tree(directory)) == server.take_names() == names
    assert cli("verify").status == 0


@pytest.mark.parametrize(
    ("filters", "phrase"),
    [
        ("--match nothing*", "'nothing*' matches none"),
        ("--match sm_90* --match typo", "'typo' matches none"),
        ("--arch sm_120", "sm_100f, sm_103a, sm_90a"),
        ("--arch hopper", "not an architecture"),
        ("--arch sm_90 --dtype e4m3", "bf16, fp16"),
        ("--head-dim 64 --head-dim 80", "64, 96, 128"),
    ],
)
def test_filter_that_matches_nothing_is_an_error(cli, server, filters, phrase):
    sample = Sample.indexed()
    cli("get", server.publish(sample), "--sha256", sample.pin, *filters.split()).assert_fails(
        phrase
    )
    assert not [name for name in server.take_names() if name.endswith(".cubin")]


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        ("", "either BUNDLE or --lock"),
        ("no-such-bundle", "trtllm-fmha"),
        ("http://127.0.0.1:9/x", "needs --sha256"),
        (". --sha256 abc", "64 hex digits"),
        (f"trtllm-fmha --sha256 {'1' * 64}", "is pinned to c2d9"),
        (f"ftp://127.0.0.1/x --sha256 {'1' * 64}", "not a valid http"),
        (f"http://127.0.0.1:port --sha256 {'1' * 64}", "not a valid http"),
        (f"/no/such/directory --sha256 {'1' * 64}", "/no/such/directory"),
        ("trtllm-fmha --jobs 0", "--jobs"),
        ("trtllm-fmha --timeout nan", "--timeout"),
        ("trtllm-fmha --lock x", "either BUNDLE or --lock"),
        ("--lock /no/such.lock", "/no/such.lock"),
    ],
)
def test_bad_arguments_are_named(cli, args, phrase):
    cli("get", *args.split()).assert_fails(phrase)


def test_index_filters_need_an_index(get):
    get("--arch", "sm_90").assert_fails("no kernel index", "--match")


def test_lock_recorded_by_several_ranks_fetches_just_their_files(
    cli, server, tmp_path, monkeypatch
):
    sample = Sample.numbered(20)
    manifest = sample.manifest(tmp_path / "m.json", sources=[server.publish(sample)])
    environment = {**os.environ, "CUBIN_DISPATCH_RECORD": str(tmp_path / "model.lock")}
    code = """
import os, sys
from cubin_dispatch._artifacts import open_bundle
open_bundle(sys.argv[1])._note_use(sys.argv[2])
os._exit(0)
"""
    names = [f"k{n}.cubin" for n in range(6)]
    ranks = [start_python(code, manifest, name, env=environment) for name in names]
    assert [finish(rank).status for rank in ranks] == [0] * 6
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", str(tmp_path / "image"))
    directory = cli("get", "--lock", tmp_path / "model.lock").directory
    assert sorted(read_tree(directory)) == ["checksums.txt", *names]
    monkeypatch.setenv("CUBIN_DISPATCH_OFFLINE", "1")
    assert open_bundle(manifest).read("k5.cubin") == sample.files["k5.cubin"]


def test_lock_of_another_release_is_fetched_with_a_warning(cli, server, sample, tmp_path):
    entry = {"name": "trtllm-fmha", "sha256": sample.pin, "files": ["a.cubin"]}
    (lock := tmp_path / "old.lock").write_text(json.dumps({"format": 1, "bundles": [entry]}))
    result = cli("get", "--lock", lock, "--from", server.publish(sample))
    assert (result.directory / "a.cubin").exists()
    assert "Record the lock file again" in result.err


@pytest.mark.parametrize("size", [(24, 80), (0, 0)])
def test_progress_bar_is_for_terminals_only(server, sample, get, size):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    command = ("get", server.url, "--sha256", sample.pin, "--match", "a*")
    assert len(finish(start_cli(*command, stderr=theirs)).out.splitlines()) == 1
    assert b"%|" in os.read(ours, 10_000)
    os.close(ours)
    os.close(theirs)
    assert "%|" not in get().err


def test_commands_need_no_compiler_torch_or_cuda(server, sample, tmp_path):
    code = """
import contextlib, sys
from cubin_dispatch._cli import main
url, pin, out = sys.argv[1:]
for args in (["get", url, "--sha256", pin], ["list"], ["verify"], ["export", out], ["gc"]):
    assert main(args) == 0
with contextlib.suppress(SystemExit):
    main(["--help"])
assert not {"torch", "cuda.bindings"} & set(sys.modules)
"""
    arguments = (server.publish(sample), sample.pin, tmp_path / "out")
    result = finish(start_python(code, *arguments, env={**os.environ, "PATH": ""}))
    assert result.status == 0, result.err
    assert "verify" in result.out


@pytest.mark.parametrize("max_links", [1, 100, 65_000])
def test_files_of_equal_content_cost_one_download_and_few_links(
    cli, server, monkeypatch, max_links
):
    sample = Sample(dict.fromkeys((f"k{n}" for n in range(300)), b"same"))
    link, attempts = os.link, []

    def limited_link(existing, path):
        attempts.append(path)
        if os.stat(existing).st_nlink >= max_links:
            raise OSError(errno.EMLINK, "Too many links")
        link(existing, path)

    monkeypatch.setattr(os, "link", limited_link)
    directory = cli("get", server.publish(sample), "--sha256", sample.pin).directory
    assert read_tree(directory) == sample.tree
    assert len(server.requests) == 2
    assert len(attempts) <= 10 * len(sample.files)


def test_a_twin_is_found_far_down_a_long_list(cli, server):
    sample = Sample(dict.fromkeys((f"k{n}" for n in range(300)), b"same"))
    for name in ("k299", "k298"):
        assert cli("get", server.publish(sample), "--sha256", sample.pin, "--match", name).directory
    assert server.take_names() == ["checksums.txt", "k299"]
