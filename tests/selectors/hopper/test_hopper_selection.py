"""Whatever the tuning, a selected launch is one that the driver and the kernel can take."""

import itertools
import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cubin_dispatch import UnsupportedProblemError, decode, dry_run, support
from cubin_dispatch._artifacts import Bundle, open_bundle
from cubin_dispatch.selectors._hopper import abi as hopper
from cubin_dispatch.selectors._registry import Family
from tests.selectors.hopper.limits import assert_within_driver_limits
from tests.support.calls import (
    BF16,
    E4M3,
    FP16,
    dry_launch,
    flashinfer_call,
    native_call,
    on_the_decode_kernel,
    trtllm_decode,
)
from tests.support.fake_driver import H200_MEMORY

DTYPE_PAIRS = [(BF16, BF16), (FP16, FP16), (BF16, E4M3), (FP16, E4M3), (E4M3, E4M3)]


@st.composite
def promised_shapes(draw):
    kv_heads = draw(st.integers(1, 64))
    dtype, kv_dtype = draw(st.sampled_from(DTYPE_PAIRS))
    return {
        "batch": draw(st.integers(1, 8) | st.integers(1, 4096)),
        "kv_heads": kv_heads,
        "heads": kv_heads * draw(st.integers(1, 8) | st.integers(1, 128)),
        "head_dim": 16 * draw(st.integers(1, 32)),
        "page_size": 1 << draw(st.integers(0, 10)),
        "pages": draw(st.integers(0, 1 << 20)),
        "table_width": draw(st.integers(0, 8192)),
        "dtype": dtype,
        "kv_dtype": kv_dtype,
        "window_left": draw(st.integers(-1, 1 << 40)),
        "device": "meta",
    }


@settings(max_examples=300)
@given(promised_shapes(), st.integers(1, 16), st.integers(1, 200), st.booleans())
def test_every_promised_shape_gets_a_valid_launch(shape, q_len, sm_count, is_hnd):
    call = flashinfer_call(**shape, tokens=shape["batch"] * q_len, q_len_per_req=q_len)
    if is_hnd:
        call |= {"kv_cache": [x.transpose(1, 2) for x in call["kv_cache"]], "kv_layout": "HND"}
    assert_within_driver_limits(dry_launch(call, trtllm_decode, sm_count=sm_count))
    with on_the_decode_kernel():
        launch = dry_launch(call, trtllm_decode, sm_count=sm_count)
        with dry_run(sm_count=sm_count):
            answer = support(trtllm_decode, **call)
    assert_within_driver_limits(launch)
    key, params = hopper.KEY.unpack(launch.key), launch.params
    assert 16 * key["head_dim_by_16"] >= shape["head_dim"]

    assert answer.kernels == (launch.kernel,)
    # A meta workspace starts at address 0, and a grid row of one CTA has nothing to hand over.
    records = math.prod(launch.grid) if launch.grid[0] > 1 else 0
    assert 8 << 20 <= params.scratch <= answer.workspace_bytes - records * params.record_bytes


SIZES = st.sampled_from([0, 1, 2, 3, 16, 24, 128, 272, 70_000])


@settings(max_examples=200)
@given(
    st.fixed_dictionaries(
        {},
        optional=dict.fromkeys(["batch", "heads", "kv_heads", "head_dim", "q_len"], SIZES)
        | {"page_size": SIZES | st.just(1 << 20), "kv_dtype": st.sampled_from([FP16, E4M3])},
    )
)
def test_support_agrees_with_the_call_on_any_shape(shape):
    try:
        call = native_call(**shape, device="meta")
    except RuntimeError:  # more bytes than torch can count
        return
    with dry_run() as launches:
        answer, reason = support(decode, **call), None
        try:
            decode(**call)
        except ValueError as refusal:
            reason = str(refusal)
    assert answer.reason == reason
    assert answer.kernels == tuple(launch.kernel for launch in launches)
    for launch in launches:
        assert_within_driver_limits(launch)


@pytest.fixture
def keep_only(monkeypatch):
    """Hides the rows of the index for which a function of the row and its key is false."""
    index, read = json.loads(open_bundle("hopper-fmha").read("index.json")), Bundle.read

    def keep(is_kept):
        rows = [row for row in index["kernels"] if is_kept(row, hopper.KEY.unpack(row["key"]))]
        edited = json.dumps(index | {"kernels": rows}).encode()
        monkeypatch.setattr(
            Bundle, "read", lambda self, name: edited if name == "index.json" else read(self, name)
        )
        Family.open.cache_clear()

    yield keep
    Family.open.cache_clear()


def test_another_tile_stands_in_for_a_missing_one(keep_only):
    sweep = itertools.product([16, 32, 64, 128], [(64, 64), (32, 4)], [1, 4, 5, 8, 16])
    for page_size, (heads, kv_heads), q_len in sweep:
        call = native_call(page_size=page_size, heads=heads, kv_heads=kv_heads, q_len=q_len)
        keep_only(lambda row, key: True)
        preferred = dry_launch(call)
        keep_only(lambda row, key, gone=preferred.kernel: row["name"] != gone)
        launch = dry_launch(call)
        assert launch.kernel != preferred.kernel
        assert_within_driver_limits(launch)


@pytest.mark.parametrize(
    ("is_kept", "options", "words"),
    [
        (lambda row, key: True, {"head_dim": 520}, "head_dim is 520.*up to 512"),
        (lambda row, key: key["head_dim_by_16"] == 4, {}, "head_dim is 128.*up to 64"),
        (lambda row, key: key["kv_dtype"] != 0, {}, r"kv_cache\[0\] is bf16.*fp16, e4m3 or e5m2"),
        (lambda row, key: key["mask"] == 0, {"window_left": 3}, "mask is window.*be causal"),
        (lambda row, key: False, {}, "sm_90.*no GPU"),
    ],
)
def test_a_gap_is_blamed_on_the_argument_with_the_values_on_offer(
    keep_only, is_kept, options, words
):
    keep_only(is_kept)
    with pytest.raises(UnsupportedProblemError, match=words):
        dry_launch(native_call(**options))


@pytest.mark.parametrize("q_len", [1, 8])
def test_a_cta_takes_one_wide_head_and_one_tile_of_rows(q_len):
    call = native_call(batch=200, heads=32, kv_heads=4, head_dim=320, q_len=q_len)
    with on_the_decode_kernel():
        launch = dry_launch(call)
    assert launch.kernel.startswith("decode_bf16_d512")
    assert launch.params.heads_per_cta_log2 == launch.params.row_tiles_per_cta_log2 == 0
    assert launch.grid[1:] == (4, -(-8 * q_len // 16))


@pytest.mark.parametrize(
    ("options", "ctas"),
    [
        ({"batch": 791}, 1),
        ({"batch": 792}, 2),
        ({"batch": 792, "batch_invariant": True}, 1),
        ({"batch": 792, "head_dim": 256}, 1),
        ({"batch": 98, "kv_dtype": E4M3}, 1),
        ({"batch": 99, "kv_dtype": E4M3}, 2),
        ({"batch": 99, "head_dim": 64}, 2),
        ({"batch": 99, "q_len": 4}, 2),
    ],
)
def test_a_large_batch_gets_two_ctas_on_an_h200s_sm(options, ctas, driver):
    driver.memory = H200_MEMORY
    decode(**native_call(table_width=100, **options))
    (launch,) = driver.launches
    assert math.prod(launch.grid) == 132 * ctas
    assert ctas * (launch.shared_bytes + 1024) <= 228 << 10


def test_one_cta_keeps_up_with_an_h100s_memory(driver):
    call = native_call(table_width=100, batch=792, kv_dtype=E4M3)
    decode(**call)
    assert math.prod(driver.launches[0].grid) == math.prod(dry_launch(call).grid) == 132


def test_a_workspace_for_one_cta_on_an_sm_is_enough_for_a_large_batch(driver):
    driver.memory = H200_MEMORY
    small, large = (flashinfer_call(batch=batch, table_width=100) for batch in (4, 800))
    size = support(trtllm_decode, **small).workspace_bytes
    assert support(trtllm_decode, **large).workspace_bytes > size
    trtllm_decode(**large | {"workspace_buffer": torch.empty(size, dtype=torch.uint8)})
    assert math.prod(driver.launches[0].grid) == 132


@pytest.mark.parametrize("heads", [20, 24, 28, 64])
def test_any_group_size_is_taken(heads):
    assert dry_launch(native_call(heads=heads, kv_heads=4)).params.group_size == heads // 4


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match=r"10 heads.*4 KV heads"):
        dry_launch(native_call(heads=10, kv_heads=4))
