"""Which of Hopper's kernels gets a problem, and that none ignores a part of it."""

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import UnsupportedProblemError
from cubin_dispatch._core.problem import AttentionProblem, Device, DType, Operand, Scale
from cubin_dispatch._torch import plan
from cubin_dispatch.selectors._features import HINTS
from cubin_dispatch.selectors._hopper import decode, mla, prefill
from cubin_dispatch.selectors._registry import families_for
from tests.support import sized_calls
from tests.support.calls import (
    E4M3,
    dry_launch,
    fields_of,
    flashinfer_call,
    native_call,
    trtllm_decode,
)
from tests.support.sized_calls import Model, Step
from tests.support.wrapper_cases import Batch


def kernel_of(work):
    with cubin_dispatch.dry_run() as launches:
        work()
    return "+".join(launch.kernel.split("_")[0] for launch in launches)


@pytest.mark.parametrize(
    ("batch", "q_len", "kernel"),
    [
        (16, 4, "decode"),
        (17, 4, "decode+prefill"),
        (500, 1, "decode+prefill"),
        (1, 5, "prefill"),
        (17, 5, "prefill"),
    ],
)
def test_every_paged_prefill_entry_point_follows_one_rule(batch, q_len, kernel):
    step = Step(batch, q_len, batch * q_len, width=65)
    for entry_point in (sized_calls.prefill, sized_calls.trtllm_context):
        assert kernel_of(lambda x=entry_point: sized_calls.call(x, Model(), step)) == kernel
    case = Batch("paged", [(q_len, 600)] * batch, device="cpu")
    assert kernel_of(lambda: case.planned().run(*case.tensors)) == kernel


@pytest.mark.parametrize(
    ("entry_point", "model", "width"),
    [
        (sized_calls.prefill, Model(batch_invariant=True), 65),
        (sized_calls.prefill, Model(), 32),
        (sized_calls.ragged, Model(), 65),
        (sized_calls.single, Model(), 65),
    ],
    ids=["batch invariance", "few keys", "no pages", "no indexes"],
)
def test_a_short_query_stays_with_the_prefill_kernel(entry_point, model, width):
    step = Step(batch=1, q_len=1, tokens=1, width=width, max_kv_len=4096)
    assert kernel_of(lambda: sized_calls.call(entry_point, model, step)) == "prefill"


def test_nothing_stands_by_for_a_batch_that_cannot_share():
    model, step = Model(page_size=1024), Step(500, q_len=4, tokens=2000, width=1)
    assert kernel_of(lambda: sized_calls.call(sized_calls.prefill, model, step)) == "decode"


def test_a_launch_that_stands_by_reads_the_verdict_and_keeps_clear_of_the_records():
    with cubin_dispatch.dry_run() as launches:
        sized_calls.call(sized_calls.trtllm_context, Model(), Step(17, 1, 17, width=65))
    first, second = launches
    assert first.pdl and second.pdl and second.params.stands_by == 1
    assert first.params.verdict == second.params.scratch
    assert first.params.scratch == second.params.scratch + prefill.RECORDS_START


@pytest.mark.parametrize(("spare", "kernel"), [(2 << 20, "decode+prefill"), (1 << 20, "prefill")])
def test_a_launch_stands_by_only_if_the_workspace_holds_both(spare, kernel, monkeypatch):
    monkeypatch.setattr(sized_calls, "WORKSPACE", sized_calls.WORKSPACE[: (8 << 20) + spare + 128])
    step = Step(17, 4, 68, width=65)
    assert kernel_of(lambda: sized_calls.call(sized_calls.trtllm_context, Model(), step)) == kernel


def test_a_batch_with_more_tiles_than_decode_can_count_goes_to_prefill():
    def meta(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    query, cache = (meta(*x, dtype=torch.bfloat16) for x in ((4096, 8, 64), (4, 2, 1024, 2, 64)))
    call = (query, cache, meta(4096, 1 << 18), meta(4096), meta(4097), 1)
    assert kernel_of(lambda: cubin_dispatch.prefill(*call)) == "prefill"


def test_a_workspace_that_only_prefill_fits_in_is_still_enough(monkeypatch):
    monkeypatch.setattr(sized_calls, "WORKSPACE", torch.empty((8 << 20) + 32, dtype=torch.uint8))
    step = Step(width=65)
    assert (
        kernel_of(lambda: sized_calls.call(sized_calls.trtllm_context, Model(), step)) == "prefill"
    )


@pytest.mark.parametrize(("size", "kernel"), [(16 << 20, "decode"), (256, "prefill")])
def test_any_workspace_is_enough_for_a_decode_step_with_alibi(size, kernel):
    case = Batch("decode", [(1, 40)] * 3, device="cpu")
    with cubin_dispatch.dry_run():
        wrapper = case.planned(pos_encoding_mode="ALIBI")
        wrapper.reset_workspace_buffer(torch.empty(size, dtype=torch.uint8), torch.empty(0))
    assert kernel_of(lambda: wrapper.run(*case.tensors)) == kernel


@pytest.mark.parametrize(
    ("requests", "options", "kernel"),
    [
        (8, {}, "decode"),
        (8, {"shared_prefixes": True}, "decode+prefill"),
        (8, {"shared_prefixes": True, "pdl": False}, "prefill"),
        (1, {"shared_prefixes": True}, "decode"),
        (8, {"shared_prefixes": True, "window_left": 99}, "decode"),
        (8, {"shared_prefixes": True, "batch_invariant": True}, "decode"),
    ],
)
def test_decode_needs_the_prefill_kernel_to_share_prefixes(requests, options, kernel):
    query, cache = (
        torch.empty(shape, dtype=torch.bfloat16) for shape in ((requests, 8, 64), (4, 2, 16, 2, 64))
    )
    table = torch.empty(requests, 100, dtype=torch.int32)
    call = (query, cache, table, table[:, 0].contiguous())
    assert kernel_of(lambda: cubin_dispatch.decode(*call, **options)) == kernel
    plan = lambda: cubin_dispatch.plan_decode(*call, **options).run(query, cache)  # noqa: E731
    assert kernel_of(plan) == kernel
    with pytest.raises(cubin_dispatch.InvalidArgumentError, match="shared_prefixes"):
        kernel_of(lambda: cubin_dispatch.decode(*call, shared_prefixes="yes"))


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"q_len": 4}, "decode"),
        ({"q_len": 5}, "prefill"),
        ({"q_len": 1, "heads": 34}, "prefill"),
        ({"q_len": 5, "kv_dtype": E4M3, "window_left": 9}, "prefill"),
        ({"q_len": 5, "head_dim": 512}, "prefill"),
        ({"q_len": 5, "dtype": E4M3}, "decode"),
        ({"q_len": 5, "batch_invariant": True}, "decode"),
        ({"q_len": 5, "draft_mask": torch.empty(20, 2, dtype=torch.int16)}, "decode"),
        ({"q_len": 5, "batch": 0}, ""),
    ],
)
def test_a_decode_with_many_rows_goes_to_prefill_where_that_changes_nothing_else(options, kernel):
    call = native_call(table_width=100, **options)
    assert kernel_of(lambda: cubin_dispatch.decode(**call)) == kernel


def test_a_decode_with_many_rows_still_takes_a_query_that_is_aligned_to_pairs():
    call = native_call(q_len=5)
    odd_strides = torch.empty(20, 8, 130, dtype=torch.bfloat16)[..., :128]
    assert dry_launch(call | {"query": odd_strides}).kernel.startswith("decode")

    padded = torch.empty(20, 8, 136, dtype=torch.bfloat16)
    in_place, copied = (dry_launch(call | {"query": padded[..., i : i + 128]}) for i in (8, 2))
    assert copied.kernel == in_place.kernel and copied.kernel.startswith("prefill")
    assert copied.tensor_maps["q_map"]["strides"] == in_place.tensor_maps["q_map"]["strides"]
    addresses = [fields_of(launch.params)["q_map"] for launch in (in_place, copied)]
    assert addresses[0] == padded.data_ptr() + 16 and addresses[1] % 16 == 0


@pytest.mark.parametrize(
    ("table_width", "short_by", "kernel"),
    [(100, 0, "prefill"), (100, 1, "decode"), (32, 1, "prefill")],
)
def test_a_decode_keeps_its_kernel_if_prefill_would_be_short_of_room(table_width, short_by, kernel):
    call = flashinfer_call(tokens=20, q_len_per_req=5, table_width=table_width, max_seq_len=1600)
    with cubin_dispatch.dry_run():
        size = cubin_dispatch.support(trtllm_decode, **call).workspace_bytes
    call["workspace_buffer"] = torch.empty(size - short_by, dtype=torch.uint8)
    assert kernel_of(lambda: trtllm_decode(**call)) == kernel


def _tensor(*shape, dtype=DType.INT32):
    return Operand("its_name", "other", dtype, shape, (8,) * (len(shape) - 1) + (1,))


# A value other than the default, for each field of an AttentionProblem that has one.
FEATURES = {
    "lse": _tensor(4, 8, dtype=DType.FP32), "natural_log_lse": True, "q_offsets": _tensor(5),
    "kv_offsets": _tensor(5), "page_offsets": _tensor(5), "sparse_rows": _tensor(4, 64),
    "top_k_lens": _tensor(4), "window_cache": _tensor(1, 1, 64, 576), "sinks": _tensor(8),
    "causal": False, "draft_mask": _tensor(4, 2), "mask_bits": _tensor(1, 1, 16),
    "mask_offsets": _tensor(4), "prefix_lens": _tensor(4), "item_positions": _tensor(4, 9),
    "window_left": 5, "soft_cap": 30.0, "chunk_size": 64, "alibi": True,
    "window_right": 3, "alibi_slopes": _tensor(8), "key_ranges": _tensor(4, 2),
    "softmax_stats": _tensor(4, 8, 2), "input_scales": (Scale(_tensor(1)), None, None),
    "kv_scales": (_tensor(1), _tensor(1)), "out_scales": object(), "sage": object(), "pdl": False,
    "batch_invariant": True, "query_rotary": _tensor(4, 8, 64, dtype=DType.BF16),
    "key_rotary": _tensor(1, 1, 64, 64, dtype=DType.BF16), "latent_scales": _tensor(1, 1, 64, 4),
}  # fmt: skip


def test_that_table_has_every_feature():
    assert (
        AttentionProblem._field_defaults.keys() - HINTS - {"returns_lse", "spelling"}
        == FEATURES.keys()
    )


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("selector", [decode, prefill, mla])
def test_a_feature_changes_the_launch_or_is_refused_by_name(selector, feature, monkeypatch):
    problems, select = [], plan.select
    monkeypatch.setattr(plan, "select", lambda *given: problems.append(given[0]) or select(*given))
    entry_point = getattr(sized_calls, selector.__name__.rpartition(".")[2])
    kernel_of(lambda: sized_calls.call(entry_point, Model(), Step()))
    (usual,), context = problems, (Device(90, 132), families_for(90)[0].open(90)._index)
    if feature == "window_right" and feature in selector.HONOURS:
        usual = usual._replace(causal=False)
    if feature in ("key_rotary", "latent_scales") and feature in selector.HONOURS:
        latent = usual.value._replace(dtype=DType.E4M3)
        usual = usual._replace(key=latent, value=latent)
    if feature == "natural_log_lse":
        usual = usual._replace(lse=FEATURES["lse"])
    changed = usual._replace(**{feature: FEATURES[feature]})
    if feature in selector.HONOURS:
        assert selector.select(changed, *context) != selector.select(usual, *context)
    else:
        names = f"cannot take ({feature}|its_name|kv_cache_sf|o_sf_scale|sage_attn)"
        with pytest.raises(UnsupportedProblemError, match=names):
            selector.select(changed, *context)
