"""The context-parallel example, started by torchrun as its page says, over loopback."""

import json
import os
import subprocess
import sys

import pytest
import torch

import cubin_dispatch
from cubin_dispatch._artifacts import open_bundle
from cubin_dispatch._ops.reference import attend, gather_tokens, relative_error
from tests.artifacts.server import Server, slow
from tests.artifacts.support import ROOT, Sample, read_tree
from tests.support.cases import BF16, TOLERANCE, same_bits
from tools.examples import context_parallel as example

# With two ranks, the second has no key of the first three requests and one of the fourth.
LENGTHS = [0, 5, 16, 17, 700, 5000]


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def server():
    with Server() as server:
        yield server


def torchrun(ranks, directory, **variables):
    """What the ranks printed, and each one's result. They all use this process's GPU."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", example.__file__]
    command += [f"--save={directory}", "--lengths", *map(str, LENGTHS)]
    variables |= {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET_PLUGIN": "none",
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", str(ROOT))]),
    }
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **options) as process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            process.terminate()  # torchrun then stops its ranks, which a kill would leave behind
    assert process.returncode == 0, output
    print(output)
    return output, [torch.load(directory / f"{rank}.pt", "cuda") for rank in range(ranks)]


def check_against_one_rank_and_float64(out, lse):
    query, whole, sinks = example.random_step(LENGTHS)
    query, pages, table, kv_lens, sinks = (x.cuda() for x in (query, *whole, sinks))
    alone = cubin_dispatch.decode(query, pages, table, kv_lens, sinks=sinks, return_lse=True)
    for request, length in enumerate(LENGTHS):
        row = slice(request, request + 1)
        k, v = (gather_tokens(pool, table[request], length) for pool in pages.unbind(1))
        exact = attend(query[row], k, v, scale=example.HEAD_DIM**-0.5, sinks=sinks)
        for want_out, want_lse in (exact, [x[row].double() for x in alone]):
            assert relative_error(out[row], want_out) <= 1.5 * TOLERANCE[BF16], length
            torch.testing.assert_close(lse[row].double(), want_lse, atol=2e-4, rtol=1e-5)


def own_build():
    """hopper-fmha under other file names, so that the package has none of its files."""
    bundle = open_bundle("hopper-fmha")
    index = json.loads(bundle.read("index.json"))
    files = {f"own-{name}": bundle.read(name) for name in bundle.files if name != "index.json"}
    for row in index["kernels"]:
        row["file"] = f"own-{row['file']}"
    return Sample({**files, "index.json": json.dumps(index).encode()})


@pytest.mark.archs(90)
def test_two_ranks_on_one_gpu_fill_one_cold_cache_and_merge_their_parts(tmp_path, cache, server):
    build = own_build()
    url = server.publish(build)
    server.always["*"] = slow(0.5)  # so that each rank needs a file while the other is fetching it
    output, (first, second) = torchrun(
        2,
        tmp_path,
        CUBIN_DISPATCH_CACHE=str(cache),
        CUBIN_DISPATCH_OFFLINE="0",
        CUBIN_DISPATCH_MANIFESTS=build.manifest(
            tmp_path / "manifest.json", name="hopper-fmha", sources=[url]
        ),
    )
    assert "rank 1 of 2, gloo on cuda:0: [0, 0, 0, 1, 348, 2496] keys" in output
    assert all(map(same_bits, first, second))
    check_against_one_rank_and_float64(*first)

    fetched = server.take_names()
    assert [name.split("_")[0] for name in fetched] == [
        *("checksums.txt", "index.json", "own-decode", "own-merge")
    ]
    assert read_tree(cache / "v1/bundles" / build.pin) == {x: build.tree[x] for x in fetched}


def test_a_rank_with_its_own_gpu_uses_nccl_and_the_packages_kernels_need_no_cache(tmp_path, cache):
    output, (result,) = torchrun(1, tmp_path, CUBIN_DISPATCH_CACHE=str(cache))
    assert "rank 0 of 1, nccl" in output
    check_against_one_rank_and_float64(*result)
    assert not list(cache.iterdir())
