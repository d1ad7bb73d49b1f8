"""The reader of cubins, against what their sources say."""

import contextlib
import ctypes
import functools
import json
import struct
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubin_dispatch import IntegrityError
from cubin_dispatch._artifacts import open_bundle
from cubin_dispatch._core.cubin import CubinError, find_kernel, read_cubin, runs_on
from cubin_dispatch.selectors._hopper.abi import params_type_of
from tests.support.cubins import compile_source
from tools.bundle.nvrtc import compile_program

SOURCE = """
struct Large { char bytes[5000]; };
__device__ __noinline__ int helper(int x) { return x * x; }
extern "C" __global__ void __launch_bounds__(256) mixed(float* p, char c, double d, short s) {
  __shared__ float tile[100];
  tile[threadIdx.x] = c + d + s;
  __syncthreads();
  *p = tile[helper(c)];
}
extern "C" __global__ void large(int* p, const __grid_constant__ Large x, int i) {
  *p = x.bytes[i];
}
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __cluster_dims__(2, 3, 1) clustered() {}
extern "C" __global__ void __launch_bounds__(128, 1, 4) bounded() {}
#endif
__global__ void mangled() {}
"""
COMPILERS = {
    "pinned": lambda arch: compile_program("k.cu", {"k.cu": SOURCE}, [f"-arch={arch}"])[0],
    "installed": lambda arch: compile_source(SOURCE, arch),
}


@functools.cache
def cubin_for(arch, compiler="installed"):
    return COMPILERS[compiler](arch)


@pytest.mark.parametrize("compiler", COMPILERS)  # CUDA 12 and, as a rule, 13
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_90a", "sm_100", "sm_100a", "sm_120f"])
def test_a_cubin_declares_what_its_source_says(arch, compiler):
    cubin = read_cubin(cubin_for(arch, compiler), "k.cubin")
    mixed, large, bare = (cubin.kernels.pop(x) for x in ("mixed", "large", "_Z7mangledv"))
    assert cubin.arch == mixed.arch == arch
    assert (mixed.offsets, mixed.sizes) == ((0, 8, 16, 24), (8, 1, 8, 2))
    assert (large.offsets, large.sizes) == ((0, 8, 5008), (8, 5000, 4))
    assert (mixed.max_threads, mixed.static_shared_bytes) == (256, 400)
    assert (bare.sizes, bare.max_threads, bare.static_shared_bytes) == ((), None, 0)
    assert 0 < bare.registers < mixed.registers <= 32
    clusters = {name: (x.cluster, x.max_cluster_blocks) for name, x in cubin.kernels.items()}
    expected = {"clustered": ((2, 3, 1), None), "bounded": (None, 4)}
    assert clusters == ({} if arch == "sm_80" else expected)


def test_every_shipped_cubin_agrees_with_its_index():
    bundle = open_bundle("hopper-fmha")
    for row in json.loads(bundle.read("index.json"))["kernels"]:
        kernel = find_kernel(bundle.read(row["file"]), row["file"], None)
        assert (kernel.name, kernel.arch) == (row["name"], row["arch"])
        assert kernel.sizes == (ctypes.sizeof(params_type_of(row["key"])),)
        assert kernel.max_threads in (None, row["threads"])


@pytest.mark.parametrize(
    ("arch", "gpus"),
    [("sm_80", [80, 86]), ("sm_86", [86]), ("sm_100a", [100]), ("sm_100f", [100, 103])],
)
def test_where_a_cubin_runs(arch, gpus):
    assert [gpu for gpu in (75, 80, 86, 90, 100, 103, 120) if runs_on(arch, gpu)] == gpus


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"\x50\xed\x55\xba\x01\x00\x10\x00" + cubin_for("sm_90"), "a fatbin.*cuobjdump"),
        (lambda: b"//\n// A comment\n.version 9.0\r\n.target sm_90\r\n", "PTX.*ptxas"),
        (lambda: Path(sys.executable).read_bytes(), "a host object.*--cubin"),
        (lambda: compile_source(SOURCE, "sm_90", "-rdc=true"), "relocatable.*nvlink"),
        (lambda: cubin_for("sm_90")[:3000], "cut short"),
        (lambda: b"\x1b[2J<html>", r"starts with b'\\x1b\[2J<html>'"),
    ],
)
def test_another_kind_of_file_is_named(make, cause):
    with pytest.raises(IntegrityError, match=f"k.cubin is .*{cause}"):
        read_cubin(make(), "k.cubin")


def test_a_cpp_kernel_is_found_by_its_name_unless_it_is_overloaded():
    assert find_kernel(cubin_for("sm_90"), "k.cubin", "mangled").name == "_Z7mangledv"
    overloaded = compile_source("__global__ void f(int) {} __global__ void f(float) {}")
    with pytest.raises(ValueError, match="'_Z1ff', '_Z1fi'"):
        find_kernel(overloaded, "k.cubin", "f")


@pytest.mark.parametrize("name", ["mangle", None])
def test_a_missing_kernel_gets_the_names_that_exist(name):
    with pytest.raises(ValueError, match="kernels: '_Z7mangledv', 'bounded'"):
        find_kernel(cubin_for("sm_90"), "k.cubin", name)


def test_sections_that_overlap_are_not_read_over_and_over():
    cubin = cubin_for("sm_90")
    table, count = struct.unpack_from("<40xQ12xH", cubin)
    headers = cubin[table : table + 64 * count]
    symbols = struct.pack("<2I16x2Q24x", 0, 2, len(cubin), 24 << 16)
    crafted = bytearray(cubin + bytes(24 << 16) + headers + symbols * 60_000)
    struct.pack_into("<Q", crafted, 40, len(cubin) + (24 << 16))
    struct.pack_into("<H", crafted, 60, count + 60_000)
    with pytest.raises(CubinError, match="malformed"):
        read_cubin(bytes(crafted), "k.cubin")


@given(st.binary(max_size=200), st.sampled_from([0, 6, 20]))
def test_bytes_that_are_no_cubin_are_refused(junk, sound_bytes):
    with pytest.raises(CubinError):
        find_kernel(cubin_for("sm_90")[:sound_bytes] + junk, "k.cubin", "mixed")


# Negative positions reach the section table, and the others the header, symbols and records.
@given(st.dictionaries(st.integers(-2500, 5000), st.integers(0, 255)), st.none() | st.integers(0))
def test_a_damaged_cubin_is_refused_or_has_parameters_that_can_be_staged(edits, length):
    damaged = bytearray(cubin_for("sm_90"))
    for position, byte in edits.items():
        damaged[position] = byte
    with contextlib.suppress(CubinError):
        for kernel in read_cubin(bytes(damaged[:length]), "k.cubin").kernels.values():
            spans = zip(kernel.offsets, kernel.sizes, strict=True)
            bounds = [x for offset, size in spans for x in (offset, offset + size)]
            assert bounds == sorted(bounds) and max(bounds, default=0) < 32 << 10
