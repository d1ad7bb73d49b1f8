"""`get` from servers that misbehave."""

import email.utils
import gzip
import os
import struct
import time
import zipfile

import pytest
from urllib3.util import connection

from cubin_dispatch._artifacts.sources import base
from cubin_dispatch._artifacts.sources.download import Download
from cubin_dispatch._core import settings
from tests.artifacts import server as faults
from tests.artifacts.support import Sample, content, finish, read_tree, sha256, start_cli

PASSING_FAULTS = {
    "403-503": [faults.status(403), faults.status(503)],
    "500-502-429": [faults.status(500), faults.status(502), faults.status(429)],
    "odd-retry-after": [faults.status(429, Retry_After="soon")],
    "stall": [faults.silent],
    "stall-in-body": [faults.cut_after(1000, then_stall=True)],
    "hang-up": [lambda handler, body: setattr(handler, "close_connection", True)],
    "not-http": [lambda handler, body: handler.wfile.write(b"nonsense\r\n")],
    "wrong-bytes": [faults.instead(b"<html>"), faults.instead(b"")],
    "503-503-wrong": [faults.status(503), faults.status(503), faults.instead(b"")],
    "cut-then-range-ignored": [faults.cut_after(100), faults.ignore_range],
    "cut-then-416": [faults.cut_after(100), faults.status(416)],
    "cut-then-other-range": [
        faults.cut_after(100),
        lambda handler, body: handler.reply(206, body[7:], {"Content-Range": "bytes 7-9/*"}),
    ],
    "bad-start-then-resumed": [lambda handler, body: faults.cut_after(100)(handler, body[::-1])],
    "gzip": [faults.compressed],
    "gzip-members": [
        lambda handler, body: handler.reply(
            200, gzip.compress(body[:9]) + gzip.compress(body[9:]), {"Content-Encoding": "gzip"}
        )
    ],
    "gzip-damaged": [faults.instead(b"not gzip", Content_Encoding="gzip")],
    "gzip-cut": [
        lambda handler, body: handler.reply(
            200, gzip.compress(body), {"Content-Encoding": "gzip"}, sent_bytes=150
        )
    ],
    "chunked": [
        lambda handler, body: handler.wfile.write(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
            % (len(body), body)
        )
    ],
    "redirects": [
        faults.status(302, Location="/other/../b.cubin"),
        faults.status(308, Location=""),
    ],
}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=[pytest.mark.slow] * (x == "gzip-cut")) for x in PASSING_FAULTS],
)
def test_passing_faults_are_survived(get, server, sample, kind):
    server.faults["b.cubin"] += PASSING_FAULTS[kind]
    timeout = "0.5" if kind.startswith("stall") else "15"
    assert read_tree(get("--timeout", timeout).directory) == sample.tree
    assert not server.faults["b.cubin"]


@pytest.mark.parametrize(
    ("fault", "phrase", "num_requests"),
    [
        (faults.status(403), "HTTP 403", 5),
        (faults.status(503), "HTTP 503", 5),
        (faults.status(404), "HTTP 404", 1),
        (faults.status(401), "HTTP 401", 1),
        (faults.status(429, Retry_After="86400"), "come back in 86400 s", 1),
        (faults.status(302, Location="/b.cubin"), "redirects", 11),
        (faults.status(302, Location="file:///b.cubin"), "not an http", 1),
        (faults.silent, "0.3 s of silence", 5),
        (faults.instead(b"<html>"), sha256(b"<html>"), 3),
        (lambda handler, body: handler.reply(200, body, sent_bytes=0) or 1 / 0, "cut short", 5),
    ],
)
def test_lasting_faults_fail_and_keep_the_other_files(
    get, server, sample, cache, fault, phrase, num_requests
):
    assert get("--match", "[ac].cubin").status == 0
    server.always["b.cubin"] = fault
    timeout = "0.3" if fault is faults.silent else "15"
    get("--timeout", timeout).assert_fails(f"{server.url}/b.cubin", phrase)
    assert len(server.requests_for("b.cubin")) == num_requests
    assert not list(cache.rglob("b.cubin")) + list(cache.glob("v1/staging/*"))
    server.always.clear()
    server.take_names()
    assert read_tree(get().directory) == sample.tree
    assert server.take_names() == ["b.cubin"]


def test_one_bad_file_does_not_stop_the_rest(get, server, cache):
    server.fail("a.cubin", status=403)
    get("--jobs", "1").assert_fails("a.cubin")
    assert sorted(path.name for path in cache.rglob("*.cubin")) == ["b.cubin", "c.cubin"]


def test_404_fails_at_once_or_goes_to_the_next_source(cli, get, server, new_server, sample):
    del server.files["/b.cubin"]
    start = time.monotonic()
    get().assert_fails("b.cubin", "404")
    assert time.monotonic() - start < 3
    spare = new_server().publish(sample)
    result = cli("get", sample.pin, "--from", server.url, "--from", spare)
    assert read_tree(result.directory) == sample.tree


def test_backoff_grows_and_is_jittered(get, server, monkeypatch):
    pauses = []
    monkeypatch.setattr(base.time, "sleep", pauses.append)
    server.fail("a.cubin")
    get()
    get()
    assert len(set(pauses)) == 8
    assert pauses[3] > 2 * pauses[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured_and_reported(get, server, as_date):
    def refuse(handler, body):
        when = email.utils.formatdate(time.time() + 2, usegmt=True) if as_date else "1"
        faults.status(429, Retry_After=when)(handler, body)

    server.faults["checksums.txt"].append(refuse)
    result = get()
    first, second = server.requests_for("checksums.txt")
    assert second.time - first.time >= 1
    assert result.status == 0
    assert "429 Too Many Requests; waiting" in result.err


def test_cut_downloads_resume_for_as_long_as_they_advance(get, server, sample):
    server.always["b.cubin"] = faults.cut_after(300)
    assert read_tree(get().directory) == sample.tree
    ranges = [request.headers["Range"] for request in server.requests_for("b.cubin")]
    assert ranges == [None, *(f"bytes={start}-" for start in range(300, 3000, 300))]


@pytest.mark.parametrize("num_dropped", [1, 1000])
def test_dropped_connections_are_retried(get, server, monkeypatch, num_dropped):
    timeouts = []
    connect = connection.create_connection

    def drop_some(address, timeout, **options):
        timeouts.append(timeout)
        if 1 < len(timeouts) <= 1 + num_dropped:
            raise TimeoutError
        return connect(address, timeout, **options)

    monkeypatch.setattr(connection, "create_connection", drop_some)
    server.always["checksums.txt"] = lambda handler, body: handler.reply(
        200, body, {"Connection": "close"}
    )
    result = get("--match", "a*")
    assert timeouts[:3] == [settings.DEFAULT_TIMEOUT_SECONDS] * 3
    assert len(timeouts) < 30
    assert ("timed out" in result.err) == bool(result.status) == (num_dropped > 1)


def test_endless_bodies_cost_the_limit_only_once(cli, server, monkeypatch):
    sample, written = Sample.numbered(8), []
    server.always = {"checksums.txt": faults.serve, "*": faults.endless()}
    monkeypatch.setenv("CUBIN_DISPATCH_MAX_FILE_BYTES", "50000000")
    monkeypatch.setattr(Download, "restart", lambda download: written.append(download.size))
    cli("get", server.publish(sample), "--sha256", sample.pin).assert_fails("limit")
    assert sum(size > 10_000_000 for size in written) == 1


def test_timeout_counts_silence_not_duration(get, server):
    server.always["b.cubin"] = faults.drip(12, 0.1)
    assert get("--timeout", "0.7").status == 0
    assert len(server.requests_for("b.cubin")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dead", "overloaded", "empty"])
def test_bad_mirror_is_not_tried_for_every_file(cli, new_server, fault):
    sample = Sample.numbered(300)
    bad, good = new_server(), new_server()
    bad.publish(sample)
    bad.always = {"checksums.txt": faults.serve, "*": faults.status(503)}
    if fault == "dead":
        bad.stop()
    elif fault == "empty":
        bad.always["*"] = faults.status(404)
    command = ("get", bad.url, "--sha256", sample.pin, "--jobs", "4")
    cli(*command).assert_fails({"dead": "refused", "overloaded": "503", "empty": "404"}[fault])
    assert len(bad.take_names()) < 100
    result = cli("get", good.publish(sample), *command[2:], "--from", bad.url)
    assert read_tree(result.directory) == sample.tree
    assert len(bad.requests) < (100 if fault == "overloaded" else 305)


def test_wheel_url_survives_faults_and_a_server_without_ranges(cli, server, sample, cache):
    server.files["/a.whl"] = sample.zipped()
    command = ("get", f"{server.url}/a.whl", "--sha256", sample.pin, "--jobs", "1")
    server.faults["a.whl"] += [faults.status(503), *[faults.serve] * 5, faults.cut_after(40)]
    server.faults["a.whl"] += [faults.serve, faults.status(500)]
    assert cli(*command, "--match", "a*").status == 0
    server.take_names()
    server.faults.clear()
    server.always["a.whl"] = faults.ignore_range
    assert read_tree(cli(*command).directory) == sample.tree
    assert len(server.requests) == 1


@pytest.mark.parametrize("name", ["../evil", "/tmp/evil", "a/../../evil", "..\\evil", "C:evil"])
def test_name_that_leaves_the_bundle_fails_the_whole_get(cli, server, cache, name):
    sample = Sample({"good.cubin": b"1", name: b"2"})
    result = cli("get", server.publish(sample), "--sha256", sample.pin, "--match", "good*")
    result.assert_fails("line 2", "not a path inside the bundle")
    assert server.take_names() == ["checksums.txt"]
    assert not list(cache.glob("v1/bundles/*"))


EMPTY_GZIP_MEMBERS = gzip.compress(b"") * 1000
OVERSIZED = {
    "declared": faults.instead(bytes(300_000)),
    "endless": faults.endless(),
    "gzip-bomb": faults.endless(gzip.compress(bytes(1 << 24)), Content_Encoding="gzip"),
    "gzip-of-nothing": faults.endless(EMPTY_GZIP_MEMBERS, Content_Encoding="gzip"),
}


@pytest.mark.parametrize("kind", OVERSIZED)
@pytest.mark.parametrize("name", ["checksums.txt", "index.json", "combine.cubin"])
def test_oversized_bodies_are_refused_without_a_retry(cli, server, cache, monkeypatch, kind, name):
    limit = {"checksums.txt": 100_000, "index.json": 150_000, "combine.cubin": 200_000}
    monkeypatch.setattr(settings, "MAX_LIST_BYTES", limit["checksums.txt"])
    monkeypatch.setattr(settings, "MAX_INDEX_BYTES", limit["index.json"])
    monkeypatch.setenv("CUBIN_DISPATCH_MAX_FILE_BYTES", str(limit["combine.cubin"]))
    sample = Sample.indexed()
    server.always[name] = OVERSIZED[kind]
    cause = "holds no data" if kind == "gzip-of-nothing" else f"limit of {limit[name]:,} bytes"
    result = cli("get", server.publish(sample), "--sha256", sample.pin, "--match", "combine*")
    result.assert_fails(name, cause)
    assert len([request for request in server.requests if request.path == f"/{name}"]) == 1
    assert not list(cache.glob("v1/staging/*"))


@pytest.mark.parametrize("is_honest", [True, False])
def test_zip_bomb_is_refused(cli, tmp_path, monkeypatch, is_honest):
    monkeypatch.setenv("CUBIN_DISPATCH_MAX_FILE_BYTES", "1000000")
    size = 20_000_000
    sample = Sample({"bomb.cubin": bytes(size)})
    archive = sample.zipped(method=zipfile.ZIP_DEFLATED)
    if not is_honest:
        archive = archive.replace(struct.pack("<I", size), struct.pack("<I", 1000))
    (tmp_path / "bomb.whl").write_bytes(archive)
    result = cli("get", tmp_path / "bomb.whl", "--sha256", sample.pin)
    result.assert_fails("bomb.cubin", "limit" if is_honest else "larger than the archive declares")


def test_source_that_is_a_pipe_is_refused(cli, sample, tmp_path):
    directory = sample.write(tmp_path / "source")
    (directory / "a.cubin").unlink()
    os.mkfifo(directory / "a.cubin")
    cli("get", directory, "--sha256", sample.pin).assert_fails("a.cubin", "not a regular file")


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["plain", "gzip"])
def test_large_file_is_streamed(server, transport):
    block = content(0, 1000) * 1000
    sample = Sample({"large.cubin": block * 300})
    if transport == "gzip":
        packed = gzip.compress(block, 1) * 300
        server.always["large.cubin"] = faults.instead(packed, Content_Encoding="gzip")
    report_peak = """
import atexit
atexit.register(lambda: sys.stderr.write(open("/proc/self/status").read()))
"""
    command = ("get", server.publish(sample), "--sha256", sample.pin)
    result = finish(start_cli(*command, prelude=report_peak))
    assert (result.directory / "large.cubin").stat().st_size == 300_000_000
    assert int(result.err.split("VmHWM:")[1].split()[0]) < 150_000  # kB
    (result.directory / "large.cubin").unlink()
