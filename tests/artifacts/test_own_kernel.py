import ctypes
import json

import pytest

import cubin_dispatch
from tests.artifacts.own_kernel import code_block, pack_kernel
from tests.artifacts.support import flip_bit


class Params(ctypes.Structure):
    _fields_ = (("words", ctypes.c_int64 * 3),)


@pytest.fixture
def manifest(tmp_path):
    return pack_kernel(tmp_path / "kernels", code_block("cuda"))


def load(manifest, name="axpy", params_type=Params, threads=32, **options):
    return cubin_dispatch.load_kernel(
        manifest, "axpy.cubin", name, params_type, threads=threads, **options
    )


def test_documented_example_in_a_dry_run(manifest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUBIN_DISPATCH_RECORD", "axpy.lock")
    names = {}
    with cubin_dispatch.dry_run() as launches:
        exec(code_block("python").replace('"cuda"', '"cpu"'), names)
    (launch,) = launches
    assert (launch.kernel, launch.grid, launch.block) == ("axpy", (4, 1, 1), (256, 1, 1))
    assert (launch.params.y, launch.params.a) == (names["y"].data_ptr(), 2.0)
    assert json.loads((tmp_path / "axpy.lock").read_text())["bundles"][0]["files"] == ["axpy.cubin"]


def test_drift_and_damage_are_refused(manifest):
    class Longer(Params):
        _fields_ = (("more", ctypes.c_int),)

    with pytest.raises(cubin_dispatch.IntegrityError, match=r"24 bytes.*32"):
        load(manifest, params_type=Longer)
    with pytest.raises(cubin_dispatch.IntegrityError, match="saxpy"):
        load(manifest, name="saxpy")
    flip_bit(manifest.parent / "axpy.cubin")
    with pytest.raises(cubin_dispatch.IntegrityError, match="SHA-256"):
        load(manifest)


def test_separate_arguments_of_the_same_total_size_are_refused(tmp_path):
    source = 'extern "C" __global__ void axpy(int* a, int* b, int* c) { *a = *b + *c; }'
    with pytest.raises(cubin_dispatch.IntegrityError, match="3 arguments"):
        load(pack_kernel(tmp_path / "kernels", source))


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": 2048}, {"shared_bytes": -1}, {"params_type": Params()}]
)
def test_bad_options_are_named(manifest, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load(manifest, **options)


@pytest.mark.parametrize("grid", [0, 2**31, 4.0, (), (1, 65536), (1, 1, 1, 1)])
def test_bad_launches_are_named(manifest, grid):
    launch = load(manifest)
    with cubin_dispatch.dry_run() as launches:
        with pytest.raises(ValueError, match="grid"):
            launch(Params(), grid)
        with pytest.raises(ValueError, match="params must be a Params"):
            launch(bytes(24), 1)
    assert not launches
