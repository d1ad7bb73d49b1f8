"""Which portable kernels a call gets, how they are laid out, and what is refused."""

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError, explain
from cubin_dispatch.selectors._portable.abi import AttentionParams
from tests.selectors.hopper.limits import assert_within_driver_limits
from tests.support import fake_driver
from tests.support.calls import BF16, E4M3, FP16, INT32, fields_of, native_call, padded
from tests.support.wrapper_names_cases import Latent

FAMILY = "CUBIN_DISPATCH_FAMILY"
ARCHS = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_100", "sm_103", "sm_120", "sm_121")


def launches_of(call, function=cubin_dispatch.decode, arch="sm_89", sm_count=58):
    with cubin_dispatch.dry_run(arch, sm_count) as launches:
        function(**call)
    return launches


def prefill_call(tokens, max_q_len, **options):
    call = native_call(tokens=tokens, **options)
    offsets = torch.empty(len(call["kv_lens"]) + 1, dtype=INT32)
    return {**call, "q_offsets": offsets, "max_q_len": max_q_len}


def attention_of(launches):
    return [launch for launch in launches if launch.kernel != "combine"]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("sm_count", [20, 188])
def test_every_gpu_gets_launches_that_it_takes(arch, sm_count, monkeypatch):
    """A dry run also checks shared memory, and refuses what needs sm_90."""
    monkeypatch.setenv(FAMILY, "portable-fmha")
    questions = [
        {"phase": "mla", "heads": heads, "kv_dtype": kv_dtype}
        for heads in (16, 128)
        for kv_dtype in ("bf16", "e4m3")
    ] + [
        {"phase": phase, "head_dim": width, "dtype": dtype, "kv_dtype": kv_dtype}
        for phase in ("decode", "prefill", "ragged")
        for width in (64, 96, 256)
        for dtype, kv_dtype in (("bf16", "bf16"), ("fp16", "e5m2"))
    ]
    for question in questions:
        (call,) = explain(arch, sm_count=sm_count, **question).calls
        assert call.family == "portable-fmha" and call.launches, call.refusal
        for launch in call.launches:
            assert_within_driver_limits(launch)
            assert not launch.pdl and launch.shared_bytes <= 99 << 10


@pytest.mark.parametrize(
    ("arch", "target"), [("sm_80", "sm_80"), ("sm_89", "sm_80"), ("sm_121", "sm_120f")]
)
def test_a_gpu_gets_the_cubin_of_its_target(arch, target):
    (launch,) = launches_of(native_call(), arch=arch)
    assert launch.file == f"attention_bf16_d128_q16_{target}.cubin"


@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        (native_call(head_dim=72, dtype=FP16), "attention_fp16_d128_q16"),
        (native_call(head_dim=256, kv_dtype=E4M3), "attention_fp8_d256_q16"),
        (native_call(q_len=8), "attention_bf16_d128_q16"),
        (native_call(q_len=9), "attention_bf16_d128_q128"),
        (native_call(q_len=9, batch_invariant=True), "attention_bf16_d128_q16"),
    ],
)
def test_the_tile_goes_by_the_query_rows(call, kernel):
    assert [launch.kernel for launch in launches_of(call)] == [kernel]


def test_a_mixed_batch_gives_each_request_to_exactly_one_launch():
    full, thin = attention_of(launches_of(prefill_call(303, 300), cubin_dispatch.prefill))
    assert (full.kernel[-4:], thin.kernel[-3:]) == ("q128", "q16")
    assert thin.params.least_q_len == 0 and thin.params.most_q_len + 1 == full.params.least_q_len
    assert full.params.most_q_len == full.params.max_q_len == 1 << 30


def test_an_invariant_prefill_has_one_tile_and_no_cuts():
    for tokens, longest in ((4, 1), (303, 300)):
        call = prefill_call(tokens, longest, table_width=4096, batch_invariant=True)
        (launch,) = launches_of(call, cubin_dispatch.prefill)
        assert launch.kernel.endswith("q128") and launch.params.num_records == 0


def test_invariant_chunks_do_not_depend_on_the_batch_or_the_gpu():
    seen = set()
    for batch, sm_count in ((1, 20), (64, 142)):
        call = native_call(batch=batch, table_width=4096, batch_invariant=True)
        params = launches_of(call, sm_count=sm_count)[0].params
        assert params.num_records == batch * 8 * params.most_chunks
        seen.add((params.chunk_tiles, params.most_chunks))
    assert len(seen) == 1


@pytest.mark.parametrize("sm_count", [20, 142])
def test_long_contexts_are_split_for_the_devices_own_sms(sm_count):
    attend, combine = launches_of(native_call(batch=1, table_width=4096), sm_count=sm_count)
    assert attend.grid[0] == attend.params.resident_ctas == 2 * sm_count
    assert combine.kernel == "combine" and fields_of(combine.params) == fields_of(attend.params)


@pytest.mark.parametrize("size", [64, 20_000, 1 << 20])
def test_records_never_outgrow_a_callers_workspace(size):
    call = native_call(table_width=4096)
    workspace = torch.empty(size + (8 << 20), dtype=torch.uint8)
    with cubin_dispatch.dry_run("sm_89", 58) as launches:
        cubin_dispatch.flashinfer.decode.trtllm_batch_decode_with_kv_cache(
            call["query"], call["kv_cache"], workspace, call["page_table"], call["kv_lens"], 65536,
            kv_layout="NHD",
        )  # fmt: skip
    params = launches[0].params
    end = params.scratch + 16 + params.num_records * (16 + 4 * 128)
    assert not params.num_records or end <= workspace.data_ptr() + len(workspace)


def test_the_scales_make_up_for_e4m3s_widening_alone():
    for kv_dtype, unit in ((E4M3, 256), (torch.float8_e5m2, 1)):
        (launch,) = launches_of(native_call(kv_dtype=kv_dtype, k_scale=0.5))
        assert (launch.params.k_scale, launch.params.v_scale) == (0.5 * unit, unit)


@pytest.mark.parametrize(("kv_dtype", "unit"), [(E4M3, 256), (torch.float8_e5m2, 1)])
def test_the_params_widen_every_8_bit_value_exactly(kv_dtype, unit):
    """As widen_two does with them, for every pair of neighbours."""
    params = launches_of(native_call(kv_dtype=kv_dtype))[0].params
    values = torch.cartesian_prod(*[torch.arange(-128, 128, dtype=torch.int8)] * 2)
    extended = values.to(torch.int16).view(torch.int32).long()
    pair = extended * params.widening_factor & params.widening_mask
    pair |= (pair + params.widening_carry) & 0x40004000
    got, want = pair.to(torch.int32).view(FP16).float() * unit, values.view(kv_dtype).float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("option", "field"),
    [
        ({"window_left": 7}, "window_left"),
        ({"causal": False}, "window_right"),
        ({"soft_cap": 30.0}, "soft_cap"),
        ({"alibi": True}, "alibi"),
        ({"chunk_size": 64}, "chunk_mask"),
        ({"sinks": torch.empty(8)}, "sinks"),
        ({"key_ranges": torch.empty(40, 2, dtype=INT32)}, "key_ranges"),
        ({"out_dtype": E4M3}, "out_dtype"),
        ({"return_lse": True}, "lse"),
    ],
)
def test_an_option_reaches_the_params_of_every_launch(option, field):
    plain, changed = (
        launches_of(prefill_call(40, 37, table_width=512, **x), cubin_dispatch.prefill)
        for x in ({}, option)
    )
    assert len(attention_of(changed)) == 2
    assert all(getattr(x.params, field) != getattr(plain[0].params, field) for x in changed)


@pytest.mark.parametrize(
    ("options", "has_plain_tiles"),
    [
        ({}, True),
        ({"page_size": 24, "head_dim": 72, "window_left": 500}, True),
        ({"page_size": 12}, False),
        ({"head_dim": 64, "page_size": 8}, False),
        ({"head_dim": 24}, False),
        ({"pages": 0}, False),
        ({"soft_cap": 30.0}, False),
        ({"alibi": True}, False),
        ({"q_scale": torch.empty(8)}, False),
    ],
)
def test_the_loop_for_plain_tiles_gets_only_what_it_can_take(options, has_plain_tiles):
    launch = launches_of(prefill_call(400, 100, **options), cubin_dispatch.prefill)[0]
    assert launch.params.has_plain_tiles == has_plain_tiles


def mla_call(dtype=BF16, **options):
    call = native_call(kv_heads=1, head_dim=576, dtype=dtype, q_len=1, **options)
    return {**call, "kv_cache": call["kv_cache"][0][:, :, 0], "softmax_scale": 0.1}


def in_parts(call, latent_dim, *names):
    def parts(rows):
        return rows[..., :latent_dim].clone(), rows[..., latent_dim:].clone()

    return {**call, **{name: parts(call[name]) for name in names}, "latent_dim": latent_dim}


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3])
@pytest.mark.parametrize("apart", [(), ("query",), ("kv_cache",), ("query", "kv_cache")])
def test_each_part_of_an_mla_row_is_read_where_it_lies(apart, kv_dtype):
    call = mla_call(kv_dtype=kv_dtype)
    call |= {name: call[name][..., :320] for name in ("query", "kv_cache")}
    call = in_parts(call, 256, *apart)
    params = launches_of(call, cubin_dispatch.mla_decode)[0].params
    widths = (256, 64) if apart else (320, 0)
    assert (params.head_dim_qk, params.rotary_dim, params.head_dim_v) == (*widths, 256)
    query, cache = (
        call[name] if name in apart else call[name].split(widths, -1)
        for name in ("query", "kv_cache")
    )
    assert (params.query, params.key) == (query[0].data_ptr(), cache[0].data_ptr())
    if apart:
        assert (params.q_rotary, params.value) == (query[1].data_ptr(), cache[1].data_ptr())
        assert (params.q_rotary_token_stride, params.q_rotary_head_stride) == query[1].stride()[:2]
        assert params.v_token_bytes == cache[1].stride(1) * kv_dtype.itemsize


@pytest.mark.parametrize(
    ("function", "call", "words"),
    [
        ("decode", native_call(dtype=E4M3), "query is e4m3"),
        ("decode", native_call(kv_dtype=FP16), "is fp16 but query is bf16"),
        ("decode", native_call(head_dim=264), "head_dim 264.*up to 256"),
        ("decode", native_call(head_dim=72, kv_dtype=E4M3), "multiple of 16"),
        ("decode", native_call(soft_cap=1e5), "soft_cap"),
        ("decode", native_call(query=torch.empty(4, 8, 129, dtype=BF16)[..., :128]), "even"),
        ("mla_decode", mla_call(top_k=5), "sparse MLA.*top_k"),
        ("mla_decode", mla_call(E4M3), "query is e4m3"),
        (
            "mla_decode",
            mla_call() | {"kv_cache": torch.empty(9, 16, 656, dtype=E4M3)},
            "fp8_ds_mla",
        ),
        ("mla_decode", in_parts(mla_call(), 448, "query"), r"query\[1\] has 128 columns"),
        ("mla_decode", in_parts(mla_call(), 448, "kv_cache"), r"kv_cache\[1\] has 128 columns"),
    ],
)
def test_anything_else_is_refused_by_name(function, call, words):
    with pytest.raises(UnsupportedProblemError, match=words) as refusal:
        launches_of(call, getattr(cubin_dispatch, function))
    assert "portable-fmha" in str(refusal.value)


def test_strided_rows_are_read_in_place():
    call = native_call()
    query = padded(call["query"], 2)
    (launch,) = launches_of({**call, "query": query})
    assert (launch.params.query, launch.params.q_head_stride) == (query.data_ptr(), 144)


def test_merging_needs_no_overlap():
    out, lse = torch.empty(5, 8, 64, dtype=FP16), torch.empty(5, 8)
    call = {"out": out, "lse": lse, "other_out": out.clone(), "other_lse": lse.clone()}
    (launch,) = launches_of(call, cubin_dispatch.merge, "sm_80")
    assert launch.file == "merge_fp16_sm_80.cubin" and not launch.pdl


def test_a_resized_plan_launches_what_a_new_one_would(driver):
    driver.capability = (8, 9)
    calls = [
        prefill_call(tokens, longest, batch=batch, table_width=width)
        for tokens, longest, batch, width in
        ((40, 37, 4, 512), (41, 38, 4, 600), (9, 1, 9, 8), (900, 450, 2, 64), (50, 40, 7, 512))
    ]  # fmt: skip

    def launched(call):
        driver.launches.clear()
        cubin_dispatch.prefill(**call, out=call["query"])
        return [
            (
                x.grid,
                fields_of(AttentionParams.from_buffer_copy(x.raw_params), without=("scratch",)),
            )
            for x in driver.launches
        ]

    for call, resized in list(zip(calls, map(launched, calls), strict=True)):
        fake_driver.forget_everything()
        assert launched(call) == resized


def test_on_blackwell_it_takes_what_nvidias_kernels_refuse(trtllm_bundle):
    (plain,), (capped,) = (explain("sm_100", soft_cap=cap).calls for cap in (None, 30.0))
    assert (plain.family, plain.passed_over) == ("trtllm-fmha", {})
    assert capped.family == "portable-fmha" and "soft_cap" in capped.passed_over["trtllm-fmha"]


@pytest.mark.parametrize(("q_len", "kernel"), [(1, "fmhaSm100"), (3, "mla_bf16")])
def test_on_blackwell_it_takes_the_wrappers_non_causal_drafts(trtllm_bundle, q_len, kernel):
    case = Latent([(q_len, 300)] * 2, device="cpu")
    with cubin_dispatch.dry_run("sm_100"):
        served = cubin_dispatch.support(case.planned(causal=False).run, *case.parts)
    assert served.kernels[0].startswith(kernel)


def test_on_blackwell_a_failed_download_does_not_choose_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", str(tmp_path))
    fake_driver.forget_everything()
    with pytest.raises(cubin_dispatch.FetchError):
        launches_of(native_call(), arch="sm_103")


@pytest.mark.parametrize(
    ("family", "arch", "error", "words"),
    [
        ("portable", "sm_89", InvalidArgumentError, "hopper-fmha, trtllm-fmha or portable-fmha"),
        ("hopper-fmha", "sm_89", UnsupportedProblemError, f"{FAMILY} names hopper-fmha"),
        ("portable-fmha", "sm_90", UnsupportedProblemError, "--stand-in"),
    ],
)
def test_a_family_that_cannot_serve_is_never_replaced(monkeypatch, family, arch, error, words):
    monkeypatch.setenv(FAMILY, family)
    with pytest.raises(error, match=words):
        launches_of(native_call(), arch=arch)
