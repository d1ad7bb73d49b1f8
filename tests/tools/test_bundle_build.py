"""The build, run with the real compiler on tiny kernels."""

import ctypes
import hashlib
import json
import re
import shutil
import sys
from types import SimpleNamespace

import pytest

from cubin_dispatch._core.struct_layout import TensorMapBytes
from cubin_dispatch.selectors._hopper.abi import PARAMS, DecodeParams
from tools.bundle import build, nvrtc
from tools.bundle.__main__ import main
from tools.bundle.params_header import params_header, types_header
from tools.bundle.variants import VARIANTS

ENTRY = 'extern "C" __global__ void '


def compile_source(source, *options):
    return nvrtc.compile_program("k.cu", {"k.cu": source}, [*build.OPTIONS, *options])[0]


def compile_with_header(header):
    main = f'#include "params.cuh"\n{ENTRY}k(test::Params p) {{}}'
    sources = {"k.cu": main, "params.cuh": header, "generated/types.cuh": types_header()}
    return nvrtc.compile_program("k.cu", sources, build.OPTIONS)[0]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("  int32_t batch_size;", "  int32_t batch_size, extra;", "max_q_len has moved"),
        ("int32_t max_q_len;", "int64_t max_q_len;", "num_pages has moved"),
        ("};\nstatic_assert", "char extra[64]; };\nstatic_assert", "multiple of 64"),
    ],
)
def test_the_generated_header_stops_a_drifted_struct(old, new, complaint):
    header = params_header("test", DecodeParams)
    assert compile_with_header(header).startswith(b"\x7fELF") and old in header
    with pytest.raises(nvrtc.BuildError, match=complaint):
        compile_with_header(header.replace(old, new))


def test_a_tensor_map_that_ctypes_misplaces_fails_the_build():
    class Unpadded(ctypes.Structure):
        _fields_ = (("count", ctypes.c_int64), ("k_map", TensorMapBytes))

    with pytest.raises(nvrtc.BuildError, match="k_map has moved"):
        compile_with_header(params_header("test", Unpadded))


@pytest.mark.parametrize("phase", PARAMS)
def test_a_kernel_reads_every_field_of_its_params(phase):
    name = phase.name.lower()
    mains = [*build.KERNELS.glob(f"hopper/{name}/*.cu"), *build.KERNELS.glob(f"any_arch/{name}.cu")]
    sources = (build.sources_of(str(main.relative_to(build.KERNELS))) for main in mains)
    text = "".join("".join(each.values()) for each in sources)
    text = text.replace("x##", "k") + text.replace("x##", "v")  # a macro reads K's and V's
    read = set(re.findall(r"\bp\.(\w+)", text))
    assert not {name for name, _ in PARAMS[phase]._fields_ if "padding" not in name} - read


@pytest.mark.parametrize(("folder", "may_include"), [("ptx", "ptx"), ("common", "ptx|common")])
def test_shared_headers_include_nothing_of_a_kernel(folder, may_include):
    text = "".join(path.read_text() for path in (build.KERNELS / folder).iterdir())
    included = re.findall(r'#include "(.*)"', text)
    allowed = rf"({may_include})/.*|generated/(types|wgmma)\.cuh"
    assert included and all(re.fullmatch(allowed, name) for name in included)


def test_a_spill_fails_the_build():
    source = f"""{ENTRY} k(volatile float* x) {{
        float held[64];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }}"""
    assert compile_source(source)
    with pytest.raises(nvrtc.BuildError, match="spills"):
        compile_source(source, "--maxrregcount=32")


def test_char_is_unsigned_on_every_host():
    assert compile_source(f"static_assert(char(-1) > 0); {ENTRY}k() {{}}").startswith(b"\x7fELF")


def test_a_warning_fails_the_build():
    with pytest.raises(nvrtc.BuildError, match="warned"):
        compile_source(ENTRY + "k() { int unused; }")


def test_a_missing_report_is_not_taken_for_a_clean_one():
    with pytest.raises(nvrtc.BuildError, match="did not report"):
        nvrtc.check_report("")


def test_no_two_variants_share_a_name_or_a_key():
    names = [variant.name for variant in VARIANTS]
    keys = [row["key"] for variant in VARIANTS for row in variant.index_rows()]
    assert len(set(names)) == len(names) and len(set(keys)) == len(keys)


def variant(name, value=1):
    return SimpleNamespace(name=name, source=f"{name}.cu", macros={"VALUE": value}, index_rows=list)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Two kernels, of which only `a` includes the header."""
    (tmp_path / "shared.cuh").write_text("constexpr int kExtra = 1;\n")
    (tmp_path / "a.cu").write_text(f'#include "shared.cuh"\n{ENTRY}a(int* x) {{ *x = kExtra; }}')
    (tmp_path / "b.cu").write_text(f"{ENTRY}b(int* x) {{ *x = VALUE; }}")
    (tmp_path / "kept.json").write_text('{"name": "kept", "sha256": "none"}')
    places = {"KERNELS": "", "EMBEDDED": "", "CACHE": "cache", "MANIFESTS": "", "CUBIN_PINS": ""}
    for name, place in places.items():
        monkeypatch.setattr(build, name, tmp_path / place)
    recipes = [build.Recipe("kept", "layout", [variant("a"), variant("b")])]
    monkeypatch.setattr(build, "RECIPES", recipes)
    monkeypatch.setattr("tools.bundle.__main__.RECIPES", recipes)
    return tmp_path


def rebuild():
    """The digest, and the variants that had to be compiled."""
    reports = []
    digest = build.build_bundle(build.RECIPES[0], reports.append)
    return digest, sorted(line.split(":")[0] for line in reports)


def test_the_cache_goes_by_content(project):
    first, compiled = rebuild()
    assert compiled == ["a", "b"]
    (project / "shared.cuh").touch()
    assert rebuild() == (first, [])
    (project / "shared.cuh").write_text("constexpr int kExtra = 2;\n")
    second, compiled = rebuild()
    assert second != first and compiled == ["a"]
    build.RECIPES[0].variants[1] = variant("b", value=2)
    assert rebuild()[1] == ["b"]
    (project / "shared.cuh").write_text("constexpr int kExtra = 1;\n")
    build.RECIPES[0].variants[1] = variant("b")
    assert rebuild() == (first, [])


def test_the_digest_vouches_for_exactly_the_files_of_the_bundle(project):
    rebuild()
    del build.RECIPES[0].variants[1]
    digest, _ = rebuild()
    found = {
        x.name: hashlib.sha256(x.read_bytes()).hexdigest() for x in (project / "kept").iterdir()
    }
    assert found.pop("checksums.txt") == digest and found.keys() == {"a.cubin", "index.json"}
    lines = ((project / "kept") / "checksums.txt").read_text().splitlines()
    assert {name: value for value, name in map(str.split, lines)} == found


@pytest.fixture
def run(monkeypatch):
    def command(*flags):
        monkeypatch.setattr(sys, "argv", ["bundle", *flags])
        main()

    return command


def test_a_stale_pin_fails_until_it_is_renewed(project, run):
    with pytest.raises(SystemExit, match="--pin"):
        run()
    run("--pin")
    run()
    assert json.loads((project / "kept.json").read_text()) == {
        "name": "kept",
        "sha256": rebuild()[0],
    }


def test_an_edit_that_keeps_the_bytes_still_needs_its_pin_renewed(project, run):
    run("--pin")
    digest, _ = rebuild()
    (project / "shared.cuh").write_text("constexpr int kExtra = 1;  // a comment\n")
    assert rebuild() == (digest, ["a"])
    with pytest.raises(SystemExit, match=r"kept\.txt.*--pin"):
        run()
    run("--pin")
    run()


def vary(monkeypatch, times):
    """The compiler gives other bytes for `b`, so many times in a row."""
    real, left = nvrtc.compile_program, iter(range(times))

    def compile_program(main, sources, options):
        cubin, ptx, log = real(main, sources, options)
        return cubin + b"other" * (main == "b.cu" and next(left, None) is not None), ptx, log

    monkeypatch.setattr(nvrtc, "compile_program", compile_program)


def test_a_clean_build_compiles_again_until_it_has_the_pinned_bytes(project, run, monkeypatch):
    run("--pin")
    digest, _ = rebuild()
    shutil.rmtree(project / "cache")
    vary(monkeypatch, times=2)
    assert rebuild() == (digest, ["a", "b", "b", "b"])
    assert rebuild() == (digest, [])


def test_other_bytes_in_the_cache_give_way_to_the_pinned_ones(project, run):
    run("--pin")
    digest, _ = rebuild()
    build._cached(variant("b")).write_bytes(b"other")
    assert rebuild() == (digest, ["b"])


def test_bytes_that_never_come_again_stop_the_build_by_name(project, run, monkeypatch):
    run("--pin")
    shutil.rmtree(project / "cache")
    monkeypatch.setattr(build, "ATTEMPTS", 3)
    vary(monkeypatch, times=3)
    with pytest.raises(SystemExit, match="b is unchanged, but 3 compilations"):
        run()
