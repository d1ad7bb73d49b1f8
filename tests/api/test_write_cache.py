"""What a cache write launches, and what it refuses."""

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer, write_cache, write_mla_cache
from tests.support.cache_writes import COMPILED, FORMS, SPECS, assert_written, check_compiled
from tests.support.calls import (
    assert_refused,
    dry_launch,
    fields_of,
    misaligned,
)
from tests.support.compile_cases import compiled, counting_graphs, opcheck
from tests.support.emulator import emulating
from tools.bundle import build
from tools.bundle.variants.write_cache import WriteCacheVariant
from tools.cases.cache_writes import CacheWrite, WriteSpec, bits
from tools.cases.spec import BF16, E4M3, E5M2

append_kv, append_mla = flashinfer.append_paged_kv_cache, flashinfer.append_paged_mla_kv_cache


def zeros(*shape, dtype=BF16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def indices(count, dtype=torch.int32):
    return zeros(count, dtype=dtype)


def arguments(function, tokens=5):
    k, v, latent, rotary = (zeros(tokens, *x) for x in ((2, 64), (2, 64), (512,), (64,)))
    cache, slots = zeros(6, 2, 16, 2, 64, dtype=E4M3), indices(tokens, torch.int64)
    by_request = {
        "batch_indices": indices(tokens), "positions": indices(tokens), "kv_indices": indices(4),
        "kv_indptr": indices(4), "kv_last_page_len": indices(3),
    }  # fmt: skip
    return {
        write_cache: {"key": k, "value": v, "kv_cache": cache, "slots": slots},
        write_mla_cache: {
            "latent": latent, "rotary": rotary, "kv_cache": zeros(6, 16, 576), "slots": slots,
        },
        append_kv: {"append_key": k, "append_value": v, "paged_kv_cache": cache, **by_request},
        append_mla: {
            "append_ckv": latent, "append_kpe": rotary, "ckv_cache": zeros(6, 16, 512),
            "kpe_cache": zeros(6, 16, 64), **by_request,
        },
    }[function]  # fmt: skip


@pytest.mark.parametrize("name", SPECS)
def test_only_the_named_rows_change(name):
    with emulating():
        assert_written(SPECS[name], "cpu")


@pytest.mark.parametrize(("buffer", "page"), [(0, 0), (1, 3), (1, -1)])
def test_a_case_notices_one_wrong_bit_in_or_around_the_cache(buffer, page):
    case = CacheWrite(WriteSpec())
    buffers = [x.clone() for x in case.blank]
    with emulating():
        case.call(*buffers)
    bits(buffers[buffer])[page, 0, 0, 0] ^= 1
    assert case.fault(*buffers).startswith(f"buffer {buffer} has 1 wrong")


def test_layouts_and_scales_reach_the_params():
    qkv, cache = zeros(40, 12, 64), zeros(6, 2, 2, 16, 64, dtype=E5M2)
    call = {"key": qkv[:, 8:10], "value": qkv[:, 10:], "kv_cache": cache, "slots": indices(40)}
    scales = {"k_scale": 0.5, "v_scale": torch.ones(2)}
    launch = dry_launch(call | scales | {"kv_layout": "HND"}, write_cache)
    p = launch.params
    assert (launch.kernel, launch.grid, p.k_blocks, launch.pdl) == (
        "write_cache",
        (6, 1, 1),
        3,
        True,
    )
    assert (p.k_source, p.v_source) == (qkv[0, 8].data_ptr(), qkv[0, 10].data_ptr())
    assert (p.k_pool, p.v_pool) == (cache.data_ptr(), cache[0, 1].data_ptr())
    assert (p.v_source_token_bytes, p.v_source_head_bytes, p.v_row_chunks) == (1536, 128, 8)
    assert (p.v_page_bytes, p.v_head_bytes, p.v_token_bytes) == (4096, 1024, 64)
    assert (p.k_scale, p.k_scale_tensor, p.k_converts) == (0.5, 0, 1)
    assert (p.v_scale_tensor, p.v_scale_stride) == (scales["v_scale"].data_ptr(), 1)
    assert (p.num_tokens, p.num_heads, p.num_pages, p.tokens_per_page) == (40, 2, 6, 16)
    assert (p.positions, p.requests) == (call["slots"].data_ptr(), 0)


def test_a_page_table_reaches_the_params_with_its_bounds():
    call = arguments(append_kv)
    p = dry_launch(call, append_kv).params
    names = ("batch_indices", "positions", "kv_indices", "kv_indptr")
    assert [p.requests, p.positions, p.page_table, p.page_offsets] == [
        call[name].data_ptr() for name in names
    ]
    assert (p.num_requests, p.table_width) == (3, 4)


def test_one_latent_pool_is_written_like_its_two_slices():
    call = arguments(write_mla_cache) | {"pdl": False}
    slices = {"kv_cache": call["kv_cache"].split((512, 64), -1)}
    whole, parts = (dry_launch(x, write_mla_cache) for x in (call, call | slices))
    assert fields_of(whole.params) == fields_of(parts.params)
    assert not (whole.params.k_converts or whole.pdl)


def test_a_whole_latent_row_needs_no_rotary_part():
    call = arguments(write_mla_cache, tokens=8) | {"latent": zeros(8, 576), "rotary": None}
    launch = dry_launch(call, write_mla_cache)
    assert (launch.grid[0], launch.params.k_blocks, launch.params.k_row_chunks) == (3, 3, 72)


@pytest.mark.parametrize("function", [write_cache, write_mla_cache, append_kv, append_mla])
def test_support_names_the_kernel_and_no_tokens_launch_nothing(function):
    meta = {name: x.to("meta") for name, x in arguments(function).items()}
    with cubin_dispatch.dry_run() as launches:
        answer = cubin_dispatch.support(function, **meta)
        assert function(**arguments(function, tokens=0)) is None
    assert answer == cubin_dispatch.Support(None, 0, ("write_cache",)) and not launches


def test_blackwell_launches_its_own_build(trtllm_bundle):
    call = arguments(append_kv)
    hopper, blackwell = (dry_launch(call, append_kv, arch=x) for x in ("sm_90", "sm_100"))
    assert blackwell.file == "write_cache_sm_100f.cubin" and blackwell.grid == hopper.grid
    assert bytes(blackwell.params) == bytes(hopper.params)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_120"])
def test_the_kernel_builds_for_other_gpus(arch):
    assert b"write_cache" in build._cubin_of(WriteCacheVariant("write_cache", arch, 0), {}, print)


_FP8_TOKENS = {"key": zeros(5, 2, 64, dtype=E4M3), "value": zeros(5, 2, 64, dtype=E4M3)}
MISTAKES = {
    write_cache: [
        {"key": None},
        {"key": zeros(5, 128)},
        {"key": zeros(5, 4, 64)},
        {"key": zeros(5, 2, 64, dtype=torch.float32)},
        {"key": zeros(5, 2, 64, dtype=E5M2)},
        {"key": zeros(5, 2, 128)[..., ::2]},
        {"key": zeros(5, 2, 68)[..., :64]},
        {"key": zeros(5, 2, 4), "value": zeros(5, 2, 4), "kv_cache": zeros(6, 2, 16, 2, 4)},
        {"value": None},
        {"value": zeros(4, 2, 64)},
        {"value": misaligned(zeros(5, 2, 64))},
        {"kv_cache": None},
        {"kv_cache": zeros(6, 16, 2, 64)},
        {"kv_cache": zeros(6, 1, 16, 2, 64)},
        {"kv_cache": zeros(6, 2, 16, 2, 64, dtype=torch.uint8)},
        {"kv_cache": zeros(6, 2, 16, 2, 64, device="meta")},
        {"kv_cache": zeros(1, 2, 16, 2, 64).expand(6, -1, -1, -1, -1)},
        {"kv_cache": misaligned(zeros(6, 2, 16, 2, 64))},
        {"kv_cache": (zeros(6, 16, 2, 64), zeros(5, 16, 2, 64))},
        {"kv_cache": (zeros(6, 16, 2, 64), None)},
        {"slots": indices(4)},
        {"slots": indices(10)[::2]},
        {"slots": indices(5, torch.int16)},
        {"slots": [0, 1, 2, 3, 4]},
        {"kv_layout": "NDH"},
        {"k_scale": torch.ones(3)},
        {"k_scale": float("nan")},
        {"v_scale": zeros(1)},
        {"v_scale": 0.5, **_FP8_TOKENS},
        {"pdl": "no"},
    ],
    write_mla_cache: [
        {"latent": zeros(5, 1, 512)},
        {"latent": zeros(5, 0), "rotary": zeros(5, 576)},
        {"rotary": zeros(4, 64)},
        {"rotary": None, "kv_cache": (zeros(6, 16, 512), zeros(6, 16, 64))},
        {"kv_cache": zeros(6, 16, 512)},
        {"kv_cache": zeros(6, 0, 576)},
        {"kv_cache": zeros(6, 16, 576).as_strided((6, 16, 576), (8192, 512, 1))},
        {"kv_cache": (zeros(6, 16, 512), zeros(6, 8, 64))},
        {"kv_scale": torch.ones(2)},
    ],
    append_kv: [
        {"append_key": zeros(5, 2, 32)},
        {"append_value": zeros(5, 2, 32)},
        {"batch_indices": None},
        {"batch_indices": indices(3)},
        {"positions": zeros(5)},
        {"paged_kv_cache": zeros(6, 3, 16, 2, 64)},
        {"kv_indices": zeros(2, 2, dtype=torch.int32)},
        {"kv_indptr": indices(3)},
        {"kv_last_page_len": indices(4)},
        {"kv_layout": "nhd"},
    ],
    append_mla: [
        {"append_ckv": zeros(5, 256)},
        {"append_kpe": None},
        {"ckv_cache": None},
        {"kpe_cache": None},
        {"kpe_cache": zeros(5, 16, 64)},
    ],
}


@pytest.mark.parametrize(
    ("function", "changes"), [(f, x) for f, mistakes in MISTAKES.items() for x in mistakes]
)
def test_a_bad_argument_is_named(function, changes):
    assert_refused(function, arguments(function) | changes, rf"\b{next(iter(changes))}\b")


@pytest.mark.parametrize(
    ("tokens", "pages", "name"), [(1 << 27, 6, "key"), (5, 1 << 27, "kv_cache")]
)
def test_counts_beyond_32_bits_are_refused(tokens, pages, name):
    new, slots = (
        zeros(tokens, 2, 64, device="meta"),
        zeros(tokens, dtype=torch.int32, device="meta"),
    )
    cache = zeros(pages, 2, 16, 2, 64, device="meta")
    call = {"key": new, "value": new, "kv_cache": cache, "slots": slots}
    assert_refused(write_cache, call, rf"{name} has \d+ .* fewer than 2 \*\* 31")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("form", "split"), COMPILED)
def test_inductor_writes_the_cache_in_place(form, split, dynamic):
    with emulating():
        check_compiled(form, split, "cpu", dynamic=dynamic)


def test_a_compiler_that_copies_the_cache_gets_its_copy_written():
    case = CacheWrite(WriteSpec())
    buffers = [x.clone() for x in case.blank]
    with emulating():
        compiled(case.write, backend="aot_eager")(case.cache_in(*buffers))
    assert case.fault(*buffers) is None


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_opcheck(form):
    case = CacheWrite(WriteSpec(form))
    cache = case.cache_in(*case.blank)
    with emulating():
        opcheck(lambda: case.write(cache))


@pytest.mark.slow
def test_a_saved_program_still_writes_both_pools(tmp_path):
    case = CacheWrite(WriteSpec(scales="numbers"))

    class Write(torch.nn.Module):
        def forward(self, k_pool, v_pool):
            case.write((k_pool, v_pool))
            return k_pool.sum()

    buffers, path = [x.clone() for x in case.blank], tmp_path / "write.pt2"
    example = tuple(x.clone() for x in case.cache_in(*buffers))
    torch.export.save(torch.export.export(Write(), example, strict=True), path)
    with emulating():
        torch.export.load(path).module()(*case.cache_in(*buffers))
    assert case.fault(*buffers) is None


def test_one_graph_serves_any_number_of_tokens():
    function, graphs = counting_graphs(write_cache, dynamic=True)
    with cubin_dispatch.dry_run() as launches:
        for tokens in (7, 100, 33):
            function(**arguments(write_cache, tokens))
    assert [x.params.num_tokens for x in launches] == [7, 100, 33] and len(graphs) == 1


@pytest.mark.parametrize("name", ["ckv_cache", "kpe_cache"])
def test_a_compiled_call_without_a_cache_is_refused_and_not_dropped(name):
    with cubin_dispatch.dry_run(), pytest.raises(ValueError, match=name):
        compiled(append_mla, fullgraph=False)(**arguments(append_mla) | {name: None})
