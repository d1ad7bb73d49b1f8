"""Several processes on one cache, and processes that die."""

import contextlib
import os
import resource
import signal
import threading
import time

import pytest

from cubin_dispatch import CubinDispatchError
from cubin_dispatch._artifacts import garbage
from cubin_dispatch._artifacts.store import Store
from tests.artifacts import server as faults
from tests.artifacts.support import Sample, content, finish, read_tree, start_cli

BROKEN_LOCKS = {
    "do-nothing": "lambda *args: None",
    "enolck": "lambda *args: (_ for _ in ()).throw(OSError(errno.ENOLCK, 'No locks'))",
    "always-busy": "lambda *args: (_ for _ in ()).throw(OSError(errno.EAGAIN, 'Busy'))",
}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_eight_processes_download_each_file_once_then_nothing(server, cli):
    sample = Sample.numbered(200)
    server.always["*"] = faults.slow(0.2)
    command = ("get", server.publish(sample), "--sha256", sample.pin)
    for expected_names in (sorted(sample.tree), []):
        processes = [start_cli(*command) for _ in range(8)]
        (directory,) = {finish(process).directory for process in processes}
        assert read_tree(directory) == sample.tree
        assert server.take_names() == expected_names
    assert cli("verify").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", BROKEN_LOCKS)
def test_without_locks_a_reader_sees_no_file_or_the_whole_file(server, cache, kind):
    sample = Sample({"a.cubin": content(0, 1_000_000)})
    server.always["a.cubin"] = faults.drip(10, 0.05)
    prelude = f"import errno, fcntl\nfcntl.lockf = fcntl.flock = {BROKEN_LOCKS[kind]}"
    command = ("get", server.publish(sample), "--sha256", sample.pin, "--timeout", "1")
    processes = [start_cli(*command, prelude=prelude) for _ in range(8)]
    path = cache / "v1/bundles" / sample.pin / "a.cubin"
    seen = set()
    while any(process.poll() is None for process in processes):
        if path.exists():
            seen.add(path.read_bytes())
        time.sleep(0.002)
    assert {finish(process).directory for process in processes} == {path.parent}
    assert seen | {path.read_bytes()} == {sample.files["a.cubin"]}
    assert not list(cache.glob("v1/staging/*"))


def start_stalled_get(server, sample, cache):
    server.faults["b.cubin"].append(faults.cut_after(1000, then_stall=True))
    process = start_cli("get", server.url, "--sha256", sample.pin, "--match", "b*")
    wait_until(lambda: server.requests_for("b.cubin"))
    wait_until(lambda: [path for path in cache.glob("v1/staging/*") if path.stat().st_size])
    return process


def test_killed_download_leaves_no_final_file_and_is_resumed(get, cli, server, sample, cache):
    process = start_stalled_get(server, sample, cache)
    assert cli("gc", "--json").json["removed"] == []  # it is still running
    process.kill()
    finish(process)
    assert not list(cache.rglob("b.cubin"))
    assert cli("verify").status == 0
    assert cli("gc", "--dry-run", "--json").json["freed_bytes"] == 1000
    assert read_tree(get().directory) == sample.tree
    assert server.requests_for("b.cubin")[-1].headers["Range"] == "bytes=1000-"
    assert not list(cache.glob("v1/staging/*"))


def test_stopped_process_does_not_block_the_others(get, server, sample, cache):
    process = start_stalled_get(server, sample, cache)
    process.send_signal(signal.SIGSTOP)
    try:
        start = time.monotonic()
        assert read_tree(get("--timeout", "0.5").directory) == sample.tree
        assert time.monotonic() - start < 5
    finally:
        process.kill()
        finish(process)


@pytest.mark.slow
def test_download_that_advances_is_waited_for(get, server, sample):
    server.always["b.cubin"] = faults.drip(20, 0.1)
    process = start_cli("get", server.url, "--sha256", sample.pin)
    wait_until(lambda: server.requests_for("b.cubin"))
    assert read_tree(get("--timeout", "0.7").directory) == sample.tree
    assert finish(process).status == 0
    assert len(server.requests_for("b.cubin")) == 1


def test_ctrl_c_ends_a_stalled_get_at_once(get, server, sample):
    server.always["*"], server.always["checksums.txt"] = faults.silent, faults.serve
    prelude = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start_cli("get", server.url, "--sha256", sample.pin, prelude=prelude)
    wait_until(lambda: len(server.requests) == len(sample.tree))
    start = time.monotonic()
    process.send_signal(signal.SIGINT)
    finish(process).assert_fails("interrupted")
    assert time.monotonic() - start < 5


def test_full_disk_publishes_nothing_partial(cli, server, cache):
    sample = Sample({"small.cubin": b"1", "large.cubin": content(0, 100_000)})
    command = ("get", server.publish(sample), "--sha256", sample.pin)
    prelude = f"import resource\nresource.setrlimit({resource.RLIMIT_FSIZE}, (50_000, 50_000))"
    finish(start_cli(*command, prelude=prelude)).assert_fails("large.cubin", "File too large")
    assert not list(cache.rglob("large.cubin")) + list(cache.glob("v1/staging/*"))
    assert read_tree(cli(*command).directory) == sample.tree


def test_get_works_where_no_thread_can_start(cli, sample, tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    result = cli("get", sample.write(tmp_path / "source"), "--sha256", sample.pin)
    assert read_tree(result.directory) == sample.tree


def remove_everything():
    store = Store()
    garbage.remove_garbage(garbage.bundles_as_garbage(store, store.manifests()))


@pytest.mark.parametrize("is_endless", [False, True])
def test_get_makes_up_for_a_gc_or_says_that_it_cannot(cli, server, sample, tmp_path, is_endless):
    def serve_after_gc(handler, body):
        remove_everything()
        faults.serve(handler, body)

    server.faults["b.cubin"].append(serve_after_gc)
    if is_endless:
        server.always = dict.fromkeys(sample.files, serve_after_gc)
    manifest = sample.manifest(tmp_path / "m.json", sources=[server.publish(sample)])
    result = cli("get", manifest, "--jobs", "1")
    if is_endless:
        result.assert_fails("keep vanishing", "cubin-fetch gc")
    else:
        assert read_tree(result.directory) == sample.tree
        assert cli("verify", "sample").status == 0


@pytest.mark.parametrize(("arrivals", "status"), [(1, 0), (99, 1)])
def test_gc_sweeps_again_for_files_that_arrive(get, cli, sample, monkeypatch, arrivals, status):
    directory, rmdir, names = get().directory, os.rmdir, iter(range(arrivals))

    def rmdir_too_late(*args, **kwargs):
        with contextlib.suppress(StopIteration):
            (directory / str(next(names))).touch()
        rmdir(*args, **kwargs)

    monkeypatch.setattr(os, "rmdir", rmdir_too_late)
    result = cli("gc", sample.pin)
    assert result.status == directory.exists() == ("keeps adding" in result.err) == status


@pytest.mark.slow
def test_gc_racing_with_get_ends_only_in_our_own_messages(cli, tmp_path):
    sample = Sample({f"d{n % 7}/k{n}": content(n % 150, 100) for n in range(300)})
    command = ("get", sample.write(tmp_path / "source"), "--sha256", sample.pin)
    for _ in range(5):
        process = start_cli(*command)
        while process.poll() is None:
            try:
                remove_everything()
            except CubinDispatchError as error:
                assert "keeps adding" in str(error)
            time.sleep(0.005)
        result = finish(process)
        assert result.status == 0 or "keep vanishing" in result.err
    assert read_tree(cli(*command).directory) == sample.tree
    assert cli("verify").status == 0
