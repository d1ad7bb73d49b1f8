"""Kernel.launch under torch.compile, up to the launch. tests/gpu/test_kernel.py has results."""

import ctypes
import functools

import pytest
import torch

from cubin_dispatch import TensorMap, dry_run
from cubin_dispatch._torch.compile import launch_op
from tests.support.examples import run_program
from tests.support.own_kernels import run_documented_example

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def launches():
    torch.compiler.reset()
    with dry_run() as launches:
        yield launches
    torch.compiler.reset()


def traced_calls(function, *arguments):
    """The arguments of each launch in the graph."""
    calls = []

    def backend(graph, inputs):
        calls.extend(x.args for x in graph.graph.nodes if x.target is launch_op.launch)
        return graph.forward

    torch.compile(function, fullgraph=True, backend=backend)(*arguments)
    return calls


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_launches_each_size_in_place(kernel, launches, backend):
    axpy = kernel("axpy")

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def step(x, y):
        axpy.launch(x, y, 0.5, len(x), grid=(len(x) + 31) // 32, block=(32, 1), pdl=True)

    for n in (100, 300):
        with torch._dynamo.config.patch(error_on_recompile=n == 300):
            step(x := torch.ones(n), y := torch.ones(n))
        launch, params = launches[-1], launches[-1].params
        assert (launch.grid[0], launch.block, launch.pdl) == (-(-n // 32), (32, 1, 1), True)
        assert (params.x, params.a, params.n) == (x.data_ptr(), 0.5, n)
        assert backend != "inductor" or params.y == y.data_ptr()


def test_the_documented_example(launches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    names = run_documented_example("cpu")
    assert [launch.params.y for launch in launches] == [names[x].data_ptr() for x in "yz"]


def test_a_tensor_counts_as_written_unless_it_is_declared_const(kernel, launches):
    axpy, nested, bare = kernel("axpy"), kernel("axpy_struct"), kernel("axpy", signature=None)
    copy_tile, store_tile = kernel("copy_tile"), kernel("store_tile")

    def step(x, y, z):
        axpy.launch(x, y, 2, 64, grid=1)
        nested.launch((x, 2, y, 64), grid=1)
        bare.launch(x, y, 2.0, 64, grid=1)
        copy_tile.launch(TensorMap(x, [4, 8], swizzle=32, read_only=True), z, 128, grid=1)
        store_tile.launch((0, TensorMap(y, (4, 8)), 0), grid=1)

    tensors = torch.ones(8, 8), torch.ones(8, 8), torch.ones(128, dtype=torch.uint8)
    calls = traced_calls(step, *tensors)
    lists = [tuple("".join(x.name[2] for x in nodes) for nodes in call[1:3]) for call in calls]
    # What is written is also passed as read: see ops.to_write.
    assert lists == [("xy", "y"), ("xy", "y"), ("xy", "xy"), ("xz", "z"), ("y", "y")]
    step(*tensors)
    shown = [(x.kernel, bytes(x.params), x.tensor_maps) for x in launches]
    assert shown[:5] == shown[5:]
    assert all("cubin_dispatch" not in call[0] and "/" not in call[0] for call in calls)


def test_kernels_that_differ_only_in_their_defaults_are_told_apart(kernel, launches):
    step = torch.compile(lambda k, y: k.launch(y, grid=1), fullgraph=True, backend="aot_eager")
    for block in (32, 64, 32):
        step(kernel("recall", block=block), torch.ones(1))
    assert [launch.block[0] for launch in launches] == [32, 64, 32]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((torch.ones(1), 2, 7), {"stream": 0}, "stream_or_ctypes"),
        ((torch.ones(1), ctypes.c_float(2), 7), {}, "stream_or_ctypes"),
        ((None, 2, 7), {}, "writes_no_tensor"),
    ],
)
def test_a_launch_that_no_graph_can_hold_runs_eagerly(kernel, launches, arguments, options, cause):
    axpy = kernel("axpy")

    def step(x):
        axpy.launch(x, *arguments, grid=1, **options)

    with pytest.raises(Exception, match=cause):
        torch.compile(step, fullgraph=True, backend="aot_eager")(torch.ones(1))
    torch.compiler.reset()
    torch.compile(step, backend="aot_eager")(torch.ones(1))
    assert [launch.params.a for launch in launches] == [2.0]


def test_an_exported_program_runs_in_a_process_that_has_made_its_kernel(kernel, tmp_path):
    recall = kernel("recall")

    class Model(torch.nn.Module):
        def forward(self, x):
            recall.launch(y := x + 1, grid=3)
            return y

    torch.export.save(
        torch.export.export(Model(), (torch.ones(1),), strict=True), tmp_path / "m.pt2"
    )
    program = """
import sys, torch
from cubin_dispatch import Kernel, bundles, dry_run
model = torch.export.load(sys.argv[1] + "/m.pt2").module()
with dry_run() as launches:
    try:
        model(torch.ones(1))
    except ValueError as error:
        print("First make the cubin_dispatch.Kernel" in str(error))
    kept = Kernel(sys.argv[2], "own.cubin", "recall", block=1)
    model(torch.ones(1))
print(launches[0].kernel, launches[0].grid[0])
"""
    assert run_program(program, tmp_path, recall._bundle._manifest.sources[0]) == [
        "True",
        "recall",
        "3",
    ]
