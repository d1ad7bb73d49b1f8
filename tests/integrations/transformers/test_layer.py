"""The attention function by itself: what it refuses, and which kernel reads which memory."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, masking_utils

import cubin_dispatch
from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._integrations.transformers import CONTINUOUS_NAME, other_masks
from cubin_dispatch._integrations.transformers.layer import attend_layer
from cubin_dispatch._integrations.transformers.mask_builder import build_mask
from tests.integrations.transformers.models import check, heads
from tests.support.calls import counting_traces

CAUSAL = SimpleNamespace(is_causal=True)
shares_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def gpu(driver, monkeypatch):
    arange = torch.arange
    monkeypatch.setattr(torch, "arange", lambda end, device, **options: arange(end, **options))
    with torch.no_grad():
        yield driver


@pytest.mark.slow
@shares_fixtures
@given(st.data())
def test_masks_mean_what_they_mean_to_sdpa(calls, data):
    q_length, past, unused, dropped = (data.draw(st.integers(n, 9)) for n in (1, 0, 0, 0))
    window = data.draw(st.integers(1, 12))
    function = data.draw(
        st.sampled_from(
            [
                masking_utils.causal_mask_function,
                masking_utils.bidirectional_mask_function,
                masking_utils.sliding_window_causal_mask_function(window),
                masking_utils.sliding_window_bidirectional_mask_function(window),
                masking_utils.sliding_window_overlay(window),
                masking_utils.chunked_causal_mask_function(window, torch.tensor([0, 2])),
            ]
        )
    )
    torch.manual_seed(data.draw(st.integers(0, 99)))
    width = dropped + past + q_length + data.draw(st.integers(-1, 2))
    kept = data.draw(st.sampled_from([None, 0.6, 1.0]))
    q_offset = data.draw(st.sampled_from([int, torch.tensor]))(dropped + past)
    kv_length = past + q_length + unused
    if isinstance(q_offset, int):  # multi-token prediction runs ahead of its keys
        q_offset += data.draw(st.integers(0, 1))
    padding = kept and torch.rand(2, width) < kept
    described = (2, q_length, kv_length, q_offset, dropped, function, padding)

    tensors = heads(2, q_length, kv_length)
    for index in (1, 2):
        if data.draw(st.booleans()):
            tensors[index] = tensors[index].transpose(1, 2).contiguous().transpose(1, 2)
    visible = masking_utils.sdpa_mask(*described, allow_is_causal_skip=False)
    check(attend_layer(CAUSAL, *tensors, build_mask(*described)), *tensors, visible)


@pytest.mark.parametrize("window", [None, 1, 3, 7])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 9), (4, 9), (9, 9)])
def test_without_a_mask_the_arguments_decide(calls, q_len, kv_len, causal, window):
    tensors = heads(2, q_len, kv_len)
    behind = torch.arange(kv_len - q_len, kv_len)[:, None] - torch.arange(kv_len)
    visible = ((behind >= 0) | (not causal)) & (behind.abs() < (window or 99))
    module = SimpleNamespace(is_causal=not causal)
    got = attend_layer(module, *tensors, None, is_causal=causal, sliding_window=window)
    check(got, *tensors, visible)
    module.is_causal = causal
    check(attend_layer(module, *tensors, None, sliding_window=window), *tensors, visible)


@pytest.mark.parametrize(
    ("ids", "q_length"),
    [([0, 0, 1, 1, 1, 2], 6), ([0, 0, 1, 1, 0, 0], 6), ([0, 0, 0, 1, 1, 1], 4)],
    ids=["in order", "interrupted", "after cached tokens"],
)
@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
def test_a_token_sees_its_own_sequence_wherever_that_lies(calls, direction, ids, q_length):
    same_sequence = masking_utils.packed_sequence_mask_function(torch.tensor([ids] * 2))
    base = getattr(masking_utils, f"{direction}_mask_function")
    function = masking_utils.and_masks(base, same_sequence)
    described, tensors = (2, q_length, 6, 6 - q_length, 0, function), heads(2, q_length, 6)
    visible = masking_utils.sdpa_mask(*described, allow_is_causal_skip=False)
    check(attend_layer(CAUSAL, *tensors, build_mask(*described)), *tensors, visible)


@pytest.mark.skipif(
    not hasattr(masking_utils, "remap_positions_for_packed_sequence"), reason="added in 5.23"
)
@shares_fixtures
@given(st.data())
def test_a_mask_over_positions_means_what_it_means_to_sdpa(calls, data):
    steps = data.draw(st.lists(st.sampled_from([1, 1, 1, 2, 0, -3]), min_size=8, max_size=8))
    positions = (24 + torch.tensor([steps] * 2).cumsum(1)) % 8
    ids = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
    ids = data.draw(st.sampled_from([ids, ids // 2, ids % 2]))
    same_sequence = masking_utils.packed_sequence_mask_function(ids)
    inner = data.draw(
        st.sampled_from(
            [
                masking_utils.causal_mask_function,
                masking_utils.bidirectional_mask_function,
                masking_utils.sliding_window_causal_mask_function(2),
                masking_utils.chunked_causal_mask_function(3, torch.tensor([0, 1])),
                masking_utils.and_masks(masking_utils.causal_mask_function, same_sequence),
            ]
        )
    )
    function = masking_utils.remap_positions_for_packed_sequence(inner, positions)
    if data.draw(st.booleans()):
        function = masking_utils.and_masks(function, same_sequence)
    described, tensors = (2, 8, 8, 0, 0, function), heads(2, 8, 8)
    visible = masking_utils.sdpa_mask(*described, allow_is_causal_skip=False)
    check(attend_layer(CAUSAL, *tensors, build_mask(*described)), *tensors, visible)


def test_offsets_and_a_mask_both_hold(calls):
    tensors, visible = heads(1, 9, 9), torch.rand(1, 1, 9, 9) < 0.7
    offsets, ids = torch.tensor([0, 4, 9]), torch.tensor([0] * 4 + [1] * 5)
    got = attend_layer(CAUSAL, *tensors, visible, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    check(got, *tensors, visible & (ids[:, None] == ids))


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_decodes_from_the_cache_where_it_lies(bench, calls, cache, padding):
    model, _ = bench.pair("llama")
    past = model.generate(
        **bench.batch(padding, 40), max_new_tokens=2, cache_implementation=cache,
        return_dict_in_generate=True,
    ).past_key_values  # fmt: skip
    assert [launch.kernel.split("_")[0] for (launch,), _ in calls] == ["prefill"] * 4 + [
        "decode"
    ] * 4
    assert (calls[0][1].mask_bits is None) == (padding == "none")
    first, second = (operands for _, operands in calls[4:6])
    assert first.page_table is second.page_table
    assert second.key.data_ptr() == past.layers[1].keys.data_ptr()
    assert second.value.data_ptr() == past.layers[1].values.data_ptr()


@pytest.mark.parametrize("padding", [None, 0.7])
def test_a_growing_cache_resizes_its_plan(gpu, padding, monkeypatch):
    traces = counting_traces(monkeypatch)
    for kv_len in range(260, 280):
        kept = padding and torch.rand(2, kv_len) < padding
        mask = build_mask(2, 1, kv_len, kv_len - 1, attention_mask=kept)
        attend_layer(CAUSAL, *heads(2, 1, kv_len, torch.bfloat16), mask)
    assert len(gpu.launches) == 20 and len(traces) == 1


@pytest.mark.parametrize("q_len", [1, 3, 50])
def test_a_later_layer_launches_what_it_would_have_as_the_first(gpu, q_len):
    def launched(tensors, **options):
        out, _ = attend_layer(CAUSAL, *tensors, mask, **options)
        assert out.shape == (2, q_len, 4, 16) and gpu.launches[-1].params.out == out.data_ptr()
        params = gpu.launches[-1].params
        params.out = 0
        return bytes(params)

    def layer():
        query, key, value = heads(2, q_len, 60, torch.bfloat16)
        return query.transpose(1, 2).contiguous().transpose(1, 2), key, value

    mask = build_mask(2, q_len, 60, 60 - q_len)
    first, second = layer(), layer()
    launched(first)
    repeat, repeated = mask.repeat, launched(second)
    assert repeat is not None and mask.repeat is repeat
    mask.repeat = None
    assert launched(second) == repeated != launched(first)

    for change in ({"scaling": 0.5}, {"softcap": 9.0}, {"s_aux": torch.zeros(4)}):
        assert launched(second) != launched(second, **change)
    with pytest.raises(InvalidArgumentError, match="was built for"):
        attend_layer(CAUSAL, *heads(2, q_len, 61, torch.bfloat16), mask)
    with torch.enable_grad(), pytest.raises(UnsupportedProblemError, match="gradients"):
        attend_layer(CAUSAL, *(x.requires_grad_() for x in second), mask)


def test_windows_and_packing_need_no_dense_mask(bench, calls):
    model, _ = bench.pair("gemma2")
    ids = bench.batch("none", 40)["input_ids"]
    model(ids, position_ids=torch.arange(40).repeat(3, 1) % 25, use_cache=False)
    assert calls and all(given.mask_bits is given.page_table is None for _, given in calls)


@pytest.mark.parametrize("padding", ["none", "right"])
def test_a_window_to_both_sides_needs_no_dense_mask(bench, calls, padding):
    model, _ = bench.pair("modernbert", "AutoModel")
    model(**bench.batch(padding))
    local = calls[1][1]
    assert local.window_left == local.window_right == 4
    assert local.mask_bits is None if padding == "none" else local.mask_bits.shape[1] == 1


@pytest.mark.parametrize("kept", [None, 0.7])
@pytest.mark.parametrize("also", ["bidirectional_mask_function", "causal_mask_function", "packed"])
@pytest.mark.parametrize(
    ("q_length", "kv_length", "q_offset"), [(9, 9, 0), (9, 9, 1), (4, 9, 0), (4, 9, 5), (1, 1, 0)]
)
def test_a_window_to_both_sides_is_centred_on_its_token(
    calls, q_length, kv_length, q_offset, also, kept
):
    ids = torch.arange(max(q_offset + q_length, kv_length)).repeat(2, 1) // 5
    packed = masking_utils.packed_sequence_mask_function(ids)
    window = masking_utils.sliding_window_bidirectional_overlay(2)
    function = masking_utils.and_masks(window, getattr(masking_utils, also, packed))
    padding = kept and torch.rand(2, kv_length) < kept
    described = (2, q_length, kv_length, q_offset, 0, function, padding)
    tensors = heads(2, q_length, kv_length)
    visible = masking_utils.sdpa_mask(*described, allow_is_causal_skip=False)
    check(attend_layer(CAUSAL, *tensors, build_mask(*described)), *tensors, visible)


@pytest.mark.parametrize(("width", "padded"), [(72, 72), (20, 24)])
def test_only_a_head_dim_that_is_no_multiple_of_8_is_copied(calls, width, padded):
    tensors = [torch.randn(2, 5, 4, width).transpose(1, 2) for _ in range(3)]
    check(attend_layer(CAUSAL, *tensors, is_causal=False), *tensors, None)
    key = calls[0][1].key
    assert key.shape[-1] == padded and (key is tensors[1]) == (width == padded)


def test_a_callers_mask_is_packed_once_and_then_forgotten(bench, calls):
    model, _ = bench.pair("llama")
    model(bench.batch("none")["input_ids"], torch.ones(3, 1, 21, 21, dtype=torch.bool))
    assert calls[0][1].mask_bits is calls[1][1].mask_bits
    assert not other_masks._latest.masks


def test_a_mask_follows_its_layer_to_another_device():
    mask = build_mask(2, 1, 5, 4, attention_mask=torch.ones(2, 5, dtype=torch.bool))
    assert mask.to("cpu") is mask.contiguous() is mask
    moved = [x for x in vars(mask.to("meta")).values() if isinstance(x, torch.Tensor)]
    assert moved and all(tensor.is_meta for tensor in moved)


@pytest.mark.parametrize(
    "extra",
    [
        {"dropout": 0.1},
        {"output_attentions": True},
        {"indices": torch.zeros(2, 5, 3)},
        {"position_bias": torch.zeros(1, 4, 5, 5)},
        {"a_future_option": 0},
        {"cache": object()},
        {"cu_seq_lens_q": torch.tensor([0, 5, 10])},
        {"softcap": 1e9},
        {"s_aux": torch.zeros(3)},
        {"attention_mask": torch.randn(2, 1, 5, 5)},
        {"attention_mask": torch.full((2, 1, 5, 5), torch.nan)},
        {"attention_mask": torch.ones(2, 1, 5, 5, dtype=torch.long)},
        {"attention_mask": torch.ones(2, 4, 5, 5, dtype=torch.bool)},
        {"attention_mask": torch.ones(2, 1, 5, 6, dtype=torch.bool)},
        {"attention_mask": torch.ones(2, 5, dtype=torch.bool)},
        {"attention_mask": build_mask(2, 5, 6)},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_refusals_name_the_argument(extra):
    (name,) = extra
    refusal = pytest.raises((UnsupportedProblemError, InvalidArgumentError), match=name)
    with cubin_dispatch.dry_run() as launches, refusal:
        attend_layer(CAUSAL, *heads(dtype=torch.bfloat16), **extra)
    assert not launches


def test_the_mask_function_refuses_what_it_does_not_know():
    with pytest.raises(UnsupportedProblemError, match="a_future_option"):
        build_mask(2, 5, 5, a_future_option=0)


def test_an_ordinary_cache_may_be_passed_along(calls):
    tensors = heads()
    got = attend_layer(CAUSAL, *tensors, cache=DynamicCache())
    check(got, *tensors, torch.ones(5, 5, dtype=torch.bool).tril())


def test_float32_and_unknown_causality_are_refused():
    with pytest.raises(UnsupportedProblemError, match="float32"):
        attend_layer(CAUSAL, *heads())
    with pytest.raises(UnsupportedProblemError, match="is_causal"):
        attend_layer(SimpleNamespace(), *heads(dtype=torch.bfloat16))


def test_refusals_reach_the_models_caller(bench):
    model, _ = bench.pair("llama", attention_dropout=0.1)
    batch = bench.batch("left")
    with pytest.raises(UnsupportedProblemError, match="output_attentions"):
        model(**batch, output_attentions=True)
    with torch.enable_grad(), pytest.raises(UnsupportedProblemError, match="gradients"):
        model(**batch)
    with pytest.raises(UnsupportedProblemError, match="dropout"):
        model.train()(**batch)
    model.eval().set_attn_implementation(CONTINUOUS_NAME)
    with pytest.raises(UnsupportedProblemError, match="continuous batching alone"):
        model(**batch)


def test_a_model_with_attention_of_its_own_is_refused(bench):
    model, _ = bench.pair("bloom", vocab_size=96)
    with pytest.raises(UnsupportedProblemError, match="computes with its attention mask"):
        model(**bench.batch("none"))


def test_a_mask_gives_its_last_queries_and_no_other_part():
    mask = build_mask(2, 9, 20, q_offset=11)
    assert mask[:, :, -4:, :].shape == (2, 1, 4, 20) and mask[:, :, -0:, :] is mask
    for read in (lambda: mask[:, :, 4:, :], lambda: mask[:, :, -4:, :5], lambda: mask[0]):
        with pytest.raises(UnsupportedProblemError, match="it indexes it"):
            read()


def test_an_old_release_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(UnsupportedProblemError, match=r"4\.57\.1 is installed"):
        cubin_dispatch.register_transformers()
