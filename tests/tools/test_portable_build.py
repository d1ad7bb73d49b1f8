"""What can be known without a GPU about the portable cubins, for each GPU that they are for."""

import re

import pytest

from cubin_dispatch._artifacts import Bundle, open_bundle
from cubin_dispatch._core.cubin import find_kernel, runs_on
from cubin_dispatch._runtime.limits import _SHARED_KIB
from cubin_dispatch.selectors import families
from cubin_dispatch.selectors._portable import abi
from cubin_dispatch.selectors._portable.index import PortableIndex
from tests.support.ptx import instructions_of, undefined_registers
from tools.bundle import build, stand_in
from tools.bundle.variants.portable import PORTABLE_VARIANTS, TARGETS

GPUS = {gpu: kib for gpus in TARGETS.values() for gpu, kib in gpus.items()}
SM_REGISTERS, HOPPER_SHARED_BYTES, RESERVED_BYTES = 64 << 10, 228 << 10, 1 << 10

# The first architecture with each instruction, from the "Target ISA notes" of the PTX manual. The
# first pattern that matches counts, and an instruction that none matches must be looked up.
FIRST_ARCH = {
    r".*\.(f32x2|v8|v4\.[bsuf]64)\b.*": 100,
    r".*(cluster|bulk|bf16x2\b(?<!cvt\.rn\.bf16x2)).*": 90,
    r"griddepcontrol\.wait": 90,
    r"cvt\.rn\.satfinite\.e(4m3|5m2)x2\.f32": 89,
    r"cp\.async\.(cg\.shared\.global|commit_group|wait_group|wait_all)": 80,
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(f16\.f16|bf16\.bf16)\.f32": 80,
    r"cvt\.rn\.b?f16x2\.f32|redux\.sync\.(min|max|add)\.[su]32": 80,
    r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16": 75,
    r"(shfl|vote)\.sync\..*|bar\.(warp\.)?sync|brkpt|ret|bra(\.uni)?": 70,
    r"(ld|st)\.(param|global|shared|volatile)\..*|cvta\..*": 70,
    r"cvt(\.(r[nzmp]i?|ftz|sat|[suf]\d+))+": 70,
    r"(mov|selp|setp|add|sub|mul|mad|fma|div|rem|neg|abs|min|max|rcp|ex2|lg2)\..*": 70,
    r"(and|or|xor|not|shl|shr|shf|prmt|bfe|bfi|bfind|brev|clz|popc|copysign)\..*": 70,
}


def first_arch_of(instruction):
    return next((arch for x, arch in FIRST_ARCH.items() if re.fullmatch(x, instruction)), None)


def test_the_table_of_instructions_tells_newer_ones_apart():
    ptx = "{ @p cp.async.bulk.global [a], [b], 16;\n{ tcgen05.fence; }\n@!%p1 bra $L1; // mma"
    assert {x: first_arch_of(x) for x in instructions_of(ptx)} == {
        "cp.async.bulk.global": 90,
        "tcgen05.fence": None,
        "bra": 70,
    }


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_target_uses_only_instructions_that_it_and_hopper_have(target):
    """Hopper must have them too, since it stands in. The build itself fails on a spill."""
    variants = [variant for variant in PORTABLE_VARIANTS if variant.arch == target]
    used = set().union(*(instructions_of(build.ptx_of(x, print)) for x in variants))
    newest = min(90, *TARGETS[target])
    assert {x for x in used if (first_arch_of(x) or 1000) > newest} == set()
    assert any(x.startswith("mma.sync") for x in used)


def test_a_register_that_one_path_skips_counts_as_undefined():
    ptx = "{ mov.u32 %r1, 0; setp.eq.u32 %p1, %r1, 0; @%p1 bra $L; mov.u32 %r2, 1; $L: "
    assert undefined_registers(ptx + "add.u32 %r3, %r1, %r2; ret; }") == {"%r2"}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_no_register_is_read_before_it_is_written(target):
    """NVRTC has dropped the zeros of an initializer, which shows only as a rare fault."""
    variants = [variant for variant in PORTABLE_VARIANTS if variant.arch == target]
    assert [x.name for x in variants if undefined_registers(build.ptx_of(x, print))] == []


def test_the_family_is_built_for_the_gpus_that_it_is_offered_on():
    assert families()[abi.BUNDLE].archs == tuple(f"sm_{gpu}" for gpu in sorted(GPUS))


@pytest.mark.parametrize("gpu", GPUS)
def test_every_cubin_runs_on_its_gpu_with_as_many_ctas_as_the_index_says(gpu):
    bundle = open_bundle(abi.BUNDLE)
    rows = [row for row in bundle.kernels() if row.fields["gpu"] == gpu]
    assert len({row.key for row in rows}) == len(rows) == len(PORTABLE_VARIANTS) // len(TARGETS)
    for row in rows:
        declared = find_kernel(bundle.read(row.file), row.file, row.name)
        ctas, registers = row.fields.get("ctas_per_sm", 1), -(-declared.registers // 8) * 8
        assert runs_on(declared.arch, gpu) and declared.static_shared_bytes == 0
        assert row.threads == declared.max_threads and ctas >= 1
        assert ctas * row.threads * registers <= SM_REGISTERS
        assert row.shared_bytes <= _SHARED_KIB[gpu] << 10
        assert ctas * (row.shared_bytes + RESERVED_BYTES) <= GPUS[gpu] << 10


def test_the_attention_kernels_read_every_field_of_their_params():
    sources = build.sources_of("portable/attention/kernel.cu")
    read = set(re.findall(r"\bp\.(\w+)", "".join(sources.values())))
    assert not {name for name, _ in abi.AttentionParams._fields_ if "padding" not in name} - read


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [89, 120])
def test_the_test_bundle_holds_hopper_to_its_gpus_limits(gpu, tmp_path):
    variants = [x for x in PORTABLE_VARIANTS if x.kernel.name == "attention_bf16_d64_q16"]
    bundle = Bundle(stand_in.build_stand_in(gpu, 20, tmp_path, print, variants))
    (row,) = bundle.kernels()
    assert find_kernel(bundle.read(row.file), row.file, row.name).arch == "sm_90"
    assert HOPPER_SHARED_BYTES // (row.shared_bytes + RESERVED_BYTES) == row.fields["ctas_per_sm"]
    assert bundle.name == abi.BUNDLE and PortableIndex(bundle, 90).most_sms == 20
