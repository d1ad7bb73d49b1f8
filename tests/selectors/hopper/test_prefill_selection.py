"""Whatever the tuning, a selected prefill launch is one that the driver and the kernel can take."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cubin_dispatch import (
    UnsupportedProblemError,
    dry_run,
    flashinfer,
    prefill,
    prefill_ragged,
    support,
)
from cubin_dispatch.selectors._hopper import abi as hopper
from tests.selectors.hopper.limits import assert_within_driver_limits
from tests.support.calls import BF16, E4M3, FP16, INT32, dry_launch
from tests.support.prefill_cases import DTYPE_PAIRS, E5M2


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def prefill_call(
    *,
    batch=3,
    tokens=500,
    group=4,
    kv_heads=2,
    widths=(128, 128),
    page_size=16,
    pages=100,
    dtypes=(BF16, BF16),
    **options,
):
    """A function and its arguments. Without a page size, `pages` counts tokens."""
    rows = (pages, page_size) if page_size else (pages,)
    key, value = (empty(*rows, kv_heads, width, dtype=dtypes[1]) for width in widths)
    call = {
        "query": empty(tokens, group * kv_heads, widths[0], dtype=dtypes[0]),
        "q_offsets": empty(batch + 1, dtype=INT32),
        "max_q_len": tokens,
        "out_dtype": BF16,
        **options,
    }
    if page_size is None:
        return prefill_ragged, {"key": key, "value": value, "kv_offsets": call["q_offsets"]} | call
    table, kv_lens = empty(batch, 64, dtype=INT32), empty(batch, dtype=INT32)
    return prefill, {"kv_cache": (key, value), "page_table": table, "kv_lens": kv_lens} | call


widths = (st.integers(1, 16) | st.integers(1, 32)).map((16).__mul__)
masks = st.one_of(
    st.fixed_dictionaries({"causal": st.booleans(), "window_left": st.integers(-1, 1 << 40)}),
    st.fixed_dictionaries({"chunk_size": st.integers(0, 40).map((2).__pow__)}),
    st.just({"alibi": True}),
)
promised_shapes = st.fixed_dictionaries(
    {
        "batch": st.integers(1, 8) | st.integers(1, 100_000),
        "tokens": st.integers(1, 300) | st.integers(1, 1 << 18),
        "max_q_len": st.integers(0, 300) | st.integers(1, 1 << 20),
        "group": st.integers(1, 8) | st.integers(1, 140),
        "kv_heads": st.integers(1, 32),
        "widths": st.tuples(widths, widths),
        "page_size": st.none() | st.integers(0, 10).map((2).__pow__),
        "pages": st.integers(0, 1 << 20),
        "dtypes": st.sampled_from(DTYPE_PAIRS),
        "out_dtype": st.sampled_from([BF16, FP16, E4M3]),
    }
)


@settings(max_examples=300)
@given(promised_shapes, masks, st.integers(1, 200))
def test_every_promised_shape_gets_a_valid_launch(shape, mask, sm_count):
    function, call = prefill_call(**shape, **mask)
    assume(sm_count > 1 or max(shape["widths"]) <= 256)
    launch = dry_launch(call, function, sm_count=sm_count)
    assert_within_driver_limits(launch)
    if launch.kernel.startswith("decode"):  # test_routing.py says when
        return
    assert launch.grid[0] <= sm_count  # CTAs are persistent

    key, params = hopper.KEY.unpack(launch.key), launch.params
    assert 16 * key["head_dim_by_16"] >= shape["widths"][0]
    assert 16 * key["value_dim_by_16"] >= shape["widths"][1]
    assert shape["group"] % params.heads_per_tile == 0
    assert 0 < params.heads_per_tile * params.tokens_per_tile <= 8 * key["tile_q_by_8"]
    with dry_run(sm_count=sm_count):
        assert support(function, **call).kernels == (launch.kernel,)


@pytest.mark.parametrize(("max_q_len", "kernel"), [(4, "decode"), (5, "prefill")])
def test_a_wide_head_goes_to_decode_only_if_one_cta_holds_its_rows(max_q_len, kernel):
    function, call = prefill_call(widths=(512, 512), tokens=12, max_q_len=max_q_len)
    assert dry_launch(call, function).kernel.startswith(kernel)


@pytest.mark.parametrize("page_size", [None, 1, 128])
@pytest.mark.parametrize("tokens", [40, 5000])
def test_a_wide_head_always_gets_two_ctas_that_load_whole_tiles(tokens, page_size):
    function, call = prefill_call(widths=(512, 512), tokens=tokens, page_size=page_size)
    launch = dry_launch(call, function)
    assert launch.cluster == (2, 1, 1) and not launch.params.pairs_heads
    assert launch.params.box_tokens == (0 if page_size == 1 else 64)
    with pytest.raises(UnsupportedProblemError, match="two SMs for the head_dim"):
        dry_launch(call, function, sm_count=1)


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"widths": (528, 128)}, "head_dim is 528.*512"),
        ({"widths": (128, 576)}, "head_dim is 576.*512"),
        ({"widths": (72, 72), "dtypes": (BF16, E5M2)}, "head_dim 72.*80"),
        ({"dtypes": (BF16, FP16)}, "dtype of query is bf16"),
        ({"dtypes": (E4M3, BF16)}, "dtype of query is e4m3"),
        ({"dtypes": (E5M2, BF16)}, "dtype of query is e5m2"),
        ({"dtypes": (torch.float32, torch.float32)}, "fp32"),
        ({"out_dtype": E5M2}, "out_dtype"),
        ({"query": empty(500, 8, 132, dtype=BF16)[..., :128]}, "query has.*strides"),
        ({"soft_cap": 1e9}, "soft_cap"),
        ({"tokens": 1 << 31}, "query|max_q_len"),
    ],
)
def test_what_no_kernel_does_is_refused_and_support_agrees(changes, message, page_size):
    function, call = prefill_call(**changes, page_size=page_size)
    with dry_run() as launches, pytest.raises(UnsupportedProblemError, match=message) as refusal:
        function(**call)
    assert not launches
    with dry_run():
        assert support(function, **call).reason == str(refusal.value)


@pytest.mark.parametrize("changes", [{"tokens": 0}, {"batch": 0}])
def test_an_empty_batch_launches_nothing(changes):
    function, call = prefill_call(**changes)
    with dry_run() as launches:
        assert function(**call).shape == (len(call["query"]), 8, 128)
    assert not launches


def params_of(**changes):
    function, call = prefill_call(**changes)
    return dry_launch(call, function).params


@pytest.mark.parametrize(
    ("changes", "splits", "shares"),
    [
        ({}, True, True),
        ({"causal": False, "soft_cap": 30.0}, True, True),
        ({"batch": 1}, True, False),
        ({"window_left": 700}, True, False),
        ({"chunk_size": 1024}, True, False),
        ({"alibi": True}, True, False),
        ({"page_table": empty(3, 2, 64, dtype=INT32)}, True, False),
        ({"page_size": None, "pages": 5000}, True, False),
        ({"page_size": 8}, False, False),
        ({"batch_invariant": True}, False, False),
    ],
)
def test_which_calls_may_split_keys_and_share_prefixes(changes, splits, shares):
    params = params_of(**changes)
    assert (params.num_records > 0, bool(params.finds_prefixes and params.q_token_bytes)) == (
        splits,
        shares,
    )


def test_an_invariant_call_still_looks_for_shared_keys_to_keep_in_l2():
    assert params_of(batch_invariant=True).finds_prefixes


@pytest.mark.parametrize("changes", [{"window_left": 700}, {"chunk_size": 1024}, {"causal": False}])
def test_layers_that_alternate_with_causal_ones_have_a_schedule_of_their_own(changes):
    assert (params_of().schedule, params_of(**changes).schedule) == (0, 1)


@given(st.integers(32, 1 << 20) | st.integers(32, 64 << 20), st.integers(1, 16), widths)
def test_the_records_fit_whatever_workspace_is_given(size, group, width):
    _, call = prefill_call(group=group, widths=(width, width))
    workspace, offsets = empty((8 << 20) + size, dtype=torch.uint8), call["q_offsets"]
    with dry_run() as launches:
        flashinfer.prefill.trtllm_batch_context_with_kv_cache(
            call["query"], call["kv_cache"], workspace, call["page_table"], call["kv_lens"], 500,
            1024, 1.0, 1.0, 3, offsets, offsets, kv_layout="NHD",
        )  # fmt: skip
    params, columns = launches[0].params, 16 * hopper.KEY.unpack(launches[0].key)["value_dim_by_16"]
    assert params.num_records > 0 or (size < 1 << 20 and not params.q_token_bytes)
    if params.num_records:
        records_bytes = params.num_records * 2 * group * (4 * columns + 8)
        assert params.scratch + (33 << 10) + records_bytes <= len(workspace)


@pytest.mark.parametrize("group", [4, 5, 7, 12, 48])
@pytest.mark.parametrize("max_q_len", [128, 2000])
def test_decode_rows_beside_a_chunk_read_their_keys_once_or_twice(group, max_q_len):
    params = params_of(group=group, batch=40, tokens=max_q_len + 39, max_q_len=max_q_len)
    assert params.head_tiles_per_kv_head == (2 if group == 48 else 1)


@pytest.mark.parametrize(
    ("tokens", "max_q_len", "page_size", "ctas", "pairs_heads"),
    [
        (8192, 8185, 16, 2, 1),
        (8192, 8185, None, 1, 0),
        (519, 512, 16, 1, 0),
        (8192, 1024, None, 2, 0),
        (512, 64, 16, 2, 1),
        (768, 96, 16, 1, 0),
    ],
)
def test_no_cta_of_a_pair_is_likely_to_idle(tokens, max_q_len, page_size, ctas, pairs_heads):
    function, call = prefill_call(batch=8, tokens=tokens, max_q_len=max_q_len, page_size=page_size)
    launch = dry_launch(call, function)
    assert (launch.cluster[0], launch.params.pairs_heads) == (ctas, pairs_heads)
