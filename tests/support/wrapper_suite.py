"""FlashInfer's wrappers against float64, for a file that gives `device` and `capture` fixtures."""

import math
from functools import partial

import pytest
import torch

from cubin_dispatch import flashinfer
from tests.support.cases import BF16, E4M3, FP16, int32, same_bits
from tests.support.prefill_calls import single, stacked
from tests.support.prefill_cases import DTYPE_PAIRS, E5M2
from tests.support.wrapper_cases import (
    PREFILLS,
    WRAPPERS,
    Batch,
    Blocks,
    flat,
    graph_buffers,
    packed_by_request,
    replace_data,
    workspace,
)

MIXED = [(70, 70), (1, 300), (0, 9), (33, 161), (3, 0), (130, 517)]
every_wrapper = pytest.mark.parametrize("kind", WRAPPERS)
both_prefills = pytest.mark.parametrize("kind", PREFILLS)


@pytest.fixture
def batch(device):
    def make(kind, requests=MIXED, q_len=1, **options):
        if kind == "decode":
            requests = [(q_len, kv_len) for _, kv_len in requests]
        return Batch(kind, requests, device=device, **options)

    return make


def head_scales(case):
    counts = {
        "q_scale": case.query.shape[1],
        "k_scale": case.k.shape[-2],
        "v_scale": case.k.shape[-2],
    }
    return {
        name: torch.linspace(0.5 + 0.1 * i, 1.25, count, device=case.device)
        for i, (name, count) in enumerate(counts.items())
    }


@every_wrapper
@pytest.mark.parametrize(("dtype", "kv_dtype"), DTYPE_PAIRS)
def test_every_dtype(batch, kind, dtype, kv_dtype):
    case = batch(kind, dtype=dtype, kv_dtype=kv_dtype)
    case.compare(*case.results(case.planned()))


@pytest.mark.parametrize("kind", ["paged", "decode"])
@pytest.mark.parametrize("page_size", [1, 5, 16, 48, 256])
@pytest.mark.parametrize("on_host", [True, False])
def test_any_page_size_with_indices_anywhere(batch, device, kind, page_size, on_host):
    case = batch(kind, page_size=page_size)
    case.compare(*case.results(case.planned("cpu" if on_host else device)))


@every_wrapper
@pytest.mark.parametrize(("heads", "head_dim"), [((28, 4), 64), ((9, 3), 80), ((4, 4), 256)])
def test_model_shapes_in_hnd(batch, kind, heads, head_dim):
    case = batch(kind, heads=heads[0], kv_heads=heads[1], head_dim=head_dim)
    wrapper = case.wrapper(kv_layout="HND")
    wrapper.plan(**case.plan_arguments())
    k, v = (pool.transpose(-3, -2).contiguous() for pool in (case.k, case.v))
    cache = (stacked((k, v), 1),) if case.paged else (k, v)
    case.compare(*wrapper.run_return_lse(case.query, *cache))


@both_prefills
def test_a_narrower_v_without_causality(batch, kind):
    case = batch(kind, head_dim=192, head_dim_v=128)
    case.compare(*case.results(case.planned(causal=False)), causal=False)


@every_wrapper
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"window_left": 0}, {"window_left": 0}),
        ({"window_left": 40, "sm_scale": 0.05}, {"window_left": 40, "softmax_scale": 0.05}),
        ({"logits_soft_cap": 1.5}, {"soft_cap": 1.5}),
        ({"pos_encoding_mode": "ALIBI"}, {"alibi": True}),
    ],
)
def test_options_by_plan_and_by_forward(batch, kind, theirs, ours):
    case = batch(kind)
    case.compare(*case.results(case.planned(**theirs)), **ours)
    wrapper = case.wrapper()
    wrapper.begin_forward(**case.plan_arguments() | {"window_left": 7, "logits_soft_cap": 9.0})
    causal = {} if kind == "decode" else {"causal": True}
    out, lse = wrapper.forward_return_lse(*case.tensors, **causal, **theirs)
    case.compare(out, lse, **ours)
    assert same_bits(wrapper.forward(*case.tensors, **causal, **theirs), out)
    wrapper.end_forward()


@pytest.mark.parametrize("kind", ["paged", "decode"])
def test_each_run_has_its_own_sinks_and_window(batch, device, kind):
    case, sinks = batch(kind), torch.linspace(-1, 3, 8, device=device)
    wrapper = case.planned(window_left=99)
    case.compare(*case.results(wrapper, sinks=sinks, window_left=5), sinks=sinks, window_left=5)
    case.compare(*case.results(wrapper), window_left=99)


@pytest.mark.parametrize(("page_size", "dtype"), [(1, BF16), (16, E4M3)])
def test_short_queries_over_a_long_cache(batch, device, capture, page_size, dtype):
    """As in verifying drafts, where the paged prefill wrapper takes decode's kernel."""
    first, case = (
        batch("paged", requests, page_size=page_size, dtype=dtype)
        for requests in ([(5, 1500)] * 4, [(5, 3000), (0, 40), (3, 2), (1, 700)])
    )
    wrapper, (out, lse) = first.wrapper(**graph_buffers("paged", 4, device)), first.poisoned()
    wrapper.plan(**first.plan_arguments(), uniform_q_len=5, window_left=999, logits_soft_cap=2.0)
    replay = capture(lambda: wrapper.run(*first.tensors, v_scale=2.0, out=out, lse=lse))
    wrapper.plan(**case.plan_arguments(), uniform_q_len=5, window_left=999, logits_soft_cap=2.0)
    replace_data(first, case)
    replay()
    case.compare(out, lse, window_left=999, soft_cap=2.0, v_scale=2.0)
    assert out[len(case.query) :].isnan().all()


@pytest.mark.parametrize("alibi", [False, True])
def test_decode_of_several_tokens_is_causal(batch, alibi):
    case = batch("decode", q_len=3)
    mode = {"pos_encoding_mode": "ALIBI" if alibi else "NONE"}
    case.compare(*case.results(case.planned(**mode)), alibi=alibi)
    case.compare(*case.results(case.planned(q_len_per_req=1, **mode), q_len_per_req=3), alibi=alibi)


@every_wrapper
@pytest.mark.parametrize(("dtype", "kv_dtype"), [(BF16, E4M3), (E4M3, E4M3), (E5M2, E5M2)])
def test_scales_by_name_by_position_and_by_head(batch, device, kind, dtype, kv_dtype):
    case = batch(kind, dtype=dtype, kv_dtype=kv_dtype)
    wrapper, by_head = case.planned(), head_scales(case)
    numbers = {"q_scale": 0.5, "k_scale": 1.5, "v_scale": 3.0}
    tensors = {name: torch.tensor([x], device=device) for name, x in numbers.items()}
    for scales in (numbers, tensors, by_head):
        case.compare(*case.results(wrapper, **scales), **scales)
        case.compare(*case.results(wrapper, *scales.values()), **scales)
    products = {name: by_head[name] * numbers[name] for name in numbers}
    case.compare(*case.results(wrapper, *by_head.values(), **numbers), **products)


def test_ragged_o_scale_divides_and_fp8_gives_bf16(batch):
    case = batch("ragged", dtype=E4M3)
    out = case.planned(o_data_type=None).run(*case.tensors, v_scale=3.0, o_scale=4.0)
    assert out.dtype == BF16
    case.compare(out, out_scale=0.75)


@every_wrapper
@pytest.mark.parametrize("return_lse", [False, True])
def test_no_scale_is_dropped_and_a_replay_reads_a_tensor_again(batch, capture, kind, return_lse):
    case = batch(kind, [(1, 2)], kv_heads=1, kv_dtype=E4M3)
    case.query.fill_(1)
    for name, second in (("k", 4.0), ("v", 2.0)):
        case.fill(name, case.slots[0][:1], 0.0)
        case.fill(name, case.slots[0][1:], second)
    wrapper, (out, _) = case.planned(sm_scale=1 / 128), case.poisoned()
    run = partial(wrapper.run, *case.tensors, k_scale=0.25, out=out, return_lse=return_lse)
    run(v_scale=0.5)
    assert (out - 0.7311).abs().max() < 5e-3
    v_scale = torch.full((1,), 0.5, device=case.device)
    replay = capture(lambda: run(v_scale=v_scale))
    v_scale.fill_(1)
    replay()
    assert (out - 1.4621).abs().max() < 1e-2


@every_wrapper
def test_lse_is_in_base_two_and_a_window_counts_earlier_keys(batch, kind):
    case = batch(kind, [(1, 8)])
    case.query.zero_()
    case.fill("v", case.slots[0], torch.arange(8.0, device=case.device).view(8, 1, 1))
    for window_left, mean, keys in ((-1, 3.5, 8), (3, 5.5, 4), (0, 7.0, 1)):
        out, lse = case.results(case.planned(window_left=window_left))
        assert (out == mean).all() and (lse - math.log2(keys)).abs().max() < 1e-5


@pytest.mark.parametrize("kind", ["paged", "decode"])
@pytest.mark.parametrize("on_host", [True, False])
def test_seq_lens_and_block_tables_win(batch, device, kind, on_host):
    case, on = batch(kind), "cpu" if on_host else device
    prefix = "paged_kv_" if kind == "paged" else ""
    arguments = case.plan_arguments(on)
    junk = {f"{prefix}last_page_len": torch.ones_like(arguments[f"{prefix}last_page_len"])}
    case.compare(*case.results(case.planned(on, seq_lens=case.kv_lens.to(on), **junk)))
    junk = {f"{prefix}indices": torch.zeros_like(arguments[f"{prefix}indices"])}
    case.compare(*case.results(case.planned(on, block_tables=case.page_table.to(on), **junk)))


@pytest.mark.parametrize("kind", ["paged", "decode"])
def test_offsets_that_do_not_start_at_zero_and_int64(batch, device, kind):
    case, prefix = batch(kind), "paged_kv_" if kind == "paged" else ""
    indices = {name: x.long() for name, x in case.indices().items()}
    indices[f"{prefix}indptr"] += 3
    indices[f"{prefix}indices"] = torch.nn.functional.pad(
        indices[f"{prefix}indices"], (3, 2), value=-1
    )
    case.compare(*case.results(case.planned(**indices)))


@every_wrapper
def test_one_wrapper_serves_batches_that_grow_and_shrink(batch, kind):
    wrapper, done = batch(kind).wrapper(), []
    for seed, requests in enumerate(([(2, 5)], [(1, 17)] * 300, MIXED, [(3, 3)])):
        case = batch(kind, requests, page_size=1, seed=seed, heads=2, kv_heads=1, head_dim=64)
        with torch.inference_mode(seed == 1):
            wrapper.plan(**case.plan_arguments())
        done.append((case, case.results(wrapper)))
    for case, results in done:
        case.compare(*results)


@both_prefills
@pytest.mark.parametrize("form", ["custom_mask", "packed_custom_mask"])
@pytest.mark.parametrize(("page_size", "dtype", "window_left"), [(1, FP16, 90), (16, BF16, None)])
def test_a_custom_mask_replaces_causality(batch, device, kind, form, page_size, dtype, window_left):
    case = batch(kind, page_size=page_size, dtype=dtype)
    masks = case.random_masks()
    given = {"custom_mask": flat, "packed_custom_mask": packed_by_request}[form](masks)
    on = device if page_size == 1 else "cpu"
    wrapper = case.planned(on, window_left=window_left or -1, **{form: given.to(on)})
    case.compare(*case.results(wrapper), masks=masks, window_left=window_left)
    wrapper.plan(**case.plan_arguments())
    case.compare(*case.results(wrapper))


@pytest.mark.parametrize("form", ["custom_mask", "packed_custom_mask"])
@pytest.mark.parametrize("shape", [(1, 1), (37, 203), (150, 64)])
def test_single_prefill_with_a_mask(batch, device, form, shape):
    case = batch("ragged", [shape])
    masks = case.random_masks()
    given = masks[0] if form == "custom_mask" else packed_by_request(masks)
    case.compare(
        *single(case, causal=True, return_lse=True, **{form: given.to(device)}), masks=masks
    )


def test_single_prefill_with_alibi(batch):
    case = batch("ragged", [(37, 203)])
    case.compare(*single(case, causal=True, return_lse=True, pos_encoding_mode="ALIBI"), alibi=True)


@both_prefills
@pytest.mark.parametrize("causal", [True, False])
def test_multi_item_scoring(batch, kind, causal):
    case = batch(kind, [(54, 54), (37, 54), (200, 420), (9, 9), (5, 5)])
    arguments, masks = case.scoring([17, 17, 130, 9, 0], row_len=300)
    unpadded = arguments["token_pos_in_items_ptr"][:-295]
    wrapper = case.planned(causal=causal, **arguments | {"token_pos_in_items_ptr": unpadded})
    case.compare(*case.results(wrapper), masks=masks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "page_size", "extra"),
    [
        *((kind, 16, extra) for kind in PREFILLS for extra in (None, "mask", "items")),
        *(("paged", 1, None), ("decode", 1, None), ("decode", 16, None), ("decode", 16, "table")),
    ],
)
def test_replays_follow_later_plans(batch, device, capture, kind, page_size, extra):
    steps = [
        [(20, 900)] * 8,
        [(5, 5), (17, 17), (64, 64), (1, 1), (70, 300), (0, 0), (0, 0), (0, 0)],
        [(2, 0)] * 8 if extra != "items" else [(2, 2)] * 8,
        [(0, 0)] * 7 + [(160, 4000 if extra is None else 800)],
    ]
    first, replay = batch(kind, steps[0], page_size=page_size), None
    wrapper = first.wrapper(**graph_buffers(kind, 8, device, mask_bytes=20000 * (extra == "mask")))
    out, lse = first.poisoned()
    for seed, requests in enumerate(steps):
        case = batch(kind, requests, page_size=page_size, seed=seed)
        arguments, masks = {}, None
        if extra == "mask":
            masks = case.random_masks(seed)
            arguments = {"custom_mask": flat(masks).to(device)}
        elif extra == "items":
            arguments, masks = case.scoring([length // 3 for length in case.lens], 600 - seed)
        elif extra == "table":
            arguments = {"block_tables": case.page_table}
        wrapper.plan(**case.plan_arguments(device if seed % 2 else "cpu"), **arguments)
        replay = replay or capture(lambda: wrapper.run(*first.tensors, out=out, lse=lse))
        replace_data(first, case)
        out.fill_(math.nan), lse.fill_(math.nan)
        replay()
        case.compare(out, lse, masks=masks)
        assert out[len(case.query) :].isnan().all()


def test_sglang_fills_the_graphs_buffers_and_then_plans(batch, device, capture):
    first = batch("decode", [(1, 700)] * 3, page_size=1)
    buffers, (out, _) = graph_buffers("decode", 3, device), first.poisoned()
    wrapper = first.wrapper(use_tensor_cores=True, **buffers)
    wrapper.begin_forward(**first.plan_arguments(device))
    replay = capture(lambda: wrapper.run(*first.tensors, out=out))
    wrapper.begin_forward = partial(flashinfer.fast_decode_plan, wrapper)

    case = batch("decode", [(1, 1), (1, 1500), (1, 33)], page_size=1, seed=1)
    indptr, indices = buffers["paged_kv_indptr_buffer"], wrapper._paged_kv_indices_buf
    indptr.copy_(case.indices()["indptr"])
    indices[: sum(case.lens)] = case.indices()["indices"]
    wrapper.begin_forward(
        indptr, indices, int32([1, 1, 1], device), 8, 2, 128, 1, data_type=BF16, q_data_type=BF16,
        global_override_indptr_cpu=int32([0, 9, 9, 9], "cpu"),
    )  # fmt: skip
    replace_data(first, case)
    replay()
    case.compare(out)


def test_cached_and_new_keys_merge_as_in_sglang(batch, device):
    whole = batch("ragged", [(40, 136)])
    cached = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(device))
    new, rows = whole.wrapper(), whole.q_offsets
    pages = (int32([0, 96], device), torch.arange(96, dtype=torch.int32, device=device))
    cached.begin_forward(rows, *pages, int32([1], device), 8, 2, 128, 1, q_data_type=BF16)
    new.begin_forward(rows, rows, 8, 2, 128, q_data_type=BF16)
    parts = (
        *cached.forward_return_lse(whole.query, (whole.k[:, None], whole.v[:, None])),
        *new.forward_return_lse(whole.query, whole.k[96:136], whole.v[96:136], causal=True),
    )
    lse = torch.logaddexp2(parts[1], parts[3])
    out = sum(part * (s - lse).exp2()[..., None] for part, s in (parts[:2], parts[2:]))
    whole.compare(out.to(BF16), lse)


BLOCKS = [(64, 128, 1, 1), (70, 192, 16, 16), (50, 60, 7, 3), (300, 512, 128, 64)]


@pytest.mark.parametrize("sizes", BLOCKS)
@pytest.mark.parametrize("form", [None, "mask", "packed_mask"])
def test_block_sparse(device, sizes, form):
    case = Blocks(*sizes, device=device, dtype=FP16)
    mask, on = case.whole_mask(case.within if form else True), device if sizes[2] % 2 else "cpu"
    given = {"mask": case.within, "packed_mask": packed_by_request(case.by_row_of_blocks(mask))}
    wrapper = case.planned(on, **{form: given[form].to(on), "causal": True} if form else {})
    case.compare(*case.results(wrapper), masks=[mask])


def test_block_sparse_causality_counts_within_a_rows_blocks(device):
    case = Blocks(70, 192, 16, 16, device=device)
    mask = case.whole_mask()
    for rows in mask.split(16):
        seen = rows[:, rows[0]]
        rows[:, rows[0].clone()] = seen.tril(seen.shape[1] - len(rows))
    out = case.planned(causal=True).forward(*case.tensors, logits_soft_cap=2.0)
    case.compare(out, masks=[mask], soft_cap=2.0)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("sizes", BLOCKS[1::2])
def test_block_sparse_in_fp8(device, dtype, sizes):
    case = Blocks(*sizes, device=device, dtype=dtype)
    scales, arguments = head_scales(case), case.plan_arguments()
    del arguments["o_data_type"]
    (wrapper := case.wrapper()).plan(**arguments)
    out, lse = wrapper.run(*case.tensors, *scales.values(), return_lse=True)
    assert out.dtype == FP16
    case.compare(out, lse, masks=[case.whole_mask()], **scales)
