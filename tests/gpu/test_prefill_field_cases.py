"""Faults that users of attention libraries have met, through every prefill entry point."""

import math
from itertools import accumulate

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.gpu.graphs import captured
from tests.gpu.helpers import allocations, assert_all, through_trtllm
from tests.support.cases import BF16, E4M3, FP16, Case, int32, same_bits
from tests.support.prefill_calls import (
    ENTRY_POINTS,
    FMHA_V2_FORMS,
    WITH_LSE,
    context,
    fmha_v2,
    native,
    single,
)
from tests.support.prefill_cases import PrefillCase

REQUESTS = [(5, 5), (0, 30), (200, 333), (1, 90), (3, 0), (140, 140)]

every_entry = pytest.mark.parametrize("entry", ENTRY_POINTS)
every_entry_with_lse = pytest.mark.parametrize("entry", WITH_LSE)


def case_for(entry, requests=REQUESTS, **options):
    return PrefillCase(requests, page_size=ENTRY_POINTS[entry][1], **options)


def bound(entry, case, **arguments):
    return ENTRY_POINTS[entry][0](case, **arguments)


def uniform_case(entry, values, *, keys=None, query=0.0, **options):
    """One query token over one request, in which every element of token t's V is values[t]."""
    case = case_for(entry, [(1, len(values))], **options)
    case.query.fill_(query)
    for name, numbers in (("k", keys or [0] * len(values)), ("v", values)):
        case.fill(name, case.slots[0], torch.tensor(numbers, device="cuda").float()[:, None, None])
    return case


@every_entry
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_every_entry_point_is_right_and_writes_in_place(entry, dtype):
    case, sinks = case_for(entry, dtype=dtype), torch.linspace(-1, 3, 8, device="cuda")
    out, _ = case.poisoned()
    assert bound(entry, case)(out=out) is out
    case.compare(out)
    bound(entry, case, scale=0.05, out_scale=2.0)(out=out, window_left=70, sinks=sinks)
    case.compare(out, softmax_scale=0.05, out_scale=2.0, window_left=70, sinks=sinks)


@every_entry_with_lse
def test_lse_is_returned_or_filled(entry):
    case = case_for(entry)
    case.compare(*bound(entry, case)(causal=False, return_lse=True), causal=False)
    _, lse = case.poisoned()
    case.compare(bound(entry, case)(lse=lse), lse)


@pytest.mark.parametrize("dtype", [FP16, E4M3])
def test_packed_qkv(dtype):
    case = PrefillCase([(150, 150), (0, 0), (7, 7)], kv_heads=8, page_size=None, dtype=dtype)
    case.compare(fmha_v2("PACKED_QKV", case)(out_dtype=FP16))


@pytest.mark.parametrize("form", ["SEPARATE_Q_K_V", "Q_PAGED_KV_HND"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"mask_mode": "PADDING"}, {"causal": False}),
        ({"mask_mode": "sliding_window", "window_left": 0}, {"window_left": 0}),
        ({"mask_mode": "chunked", "chunked_attention_size": 64}, {"chunk_size": 64}),
        ({"mask_mode": "padding", "pos_encoding_mode": "alibi"}, {"alibi": True}),
        ({"logits_soft_cap_scale": 3.0}, {"soft_cap": 3.0}),
        ({"skip_softmax_threshold_scale_factor": 100.0}, {}),
    ],
    ids=str,
)
def test_fmha_v2_masks(theirs, ours, form):
    case = case_for(form)
    case.compare(fmha_v2(form, case)(**theirs), **ours)


@pytest.mark.parametrize("soft_cap", [None, 3.0])
@pytest.mark.parametrize("form", ["PACKED_QKV", *FMHA_V2_FORMS])
def test_fmha_v2_statistics(form, soft_cap):
    """The largest q.k, or capped logit, over sqrt(head_dim); and the sum of exp(logit - most)."""
    case = PrefillCase([(300, 300)], kv_heads=8, page_size=FMHA_V2_FORMS.get(form))
    call = fmha_v2(form, case, scale=0.2)
    out, stats = call(save_softmax_stats=True, logits_soft_cap_scale=soft_cap)
    case.compare(out, softmax_scale=0.2, soft_cap=soft_cap)
    keys = case.k.double().flatten(0, -3)[case.slots[0]]
    products = torch.einsum("ihd,jhd->hij", case.query.double(), keys)
    logits = 0.2 * products
    if soft_cap:
        products = logits = soft_cap * torch.tanh(logits / soft_cap)
    unseen = torch.full((300, 300), -math.inf, device="cuda").triu(1)
    most, logits = (products + unseen).amax(-1) / 128**0.5, logits + unseen
    total = (logits - logits.amax(-1, keepdim=True)).exp().sum(-1)
    torch.testing.assert_close(stats[..., 0].double(), most.T, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(stats[..., 1].double(), total.T, atol=1e-3, rtol=2e-3)


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 700), (333, 333), (200, 90), (4, 0), (0, 9)])
def test_single_request(q_len, kv_len):
    case = PrefillCase([(q_len, kv_len)], page_size=None, head_dim=192, head_dim_v=128)
    case.compare(single(case), causal=False)
    case.compare(single(case, window_left=50), causal=False, window_left=50)
    want = single(case, causal=True, logits_soft_cap=4.0, sm_scale=0.1, return_lse=True)
    case.compare(*want, soft_cap=4.0, softmax_scale=0.1)
    heads_first = (x[:kv_len].transpose(0, 1).contiguous() for x in (case.k, case.v))
    got = flashinfer.single_prefill_with_kv_cache_return_lse(
        case.query, *heads_first, causal=True, kv_layout="HND", logits_soft_cap=4.0, sm_scale=0.1
    )
    assert all(map(torch.equal, got, want))


def test_single_request_in_fp8_with_every_scale():
    case = PrefillCase([(150, 260)], page_size=None, dtype=E4M3)
    q, k, v = (torch.linspace(0.5, 1.5, heads, device="cuda") for heads in (8, 2, 2))
    out = single(case, scale_q=q, scale_k=k, scale_v=v, k_scale=0.5, v_scale=3.0, o_dtype=FP16)
    case.compare(out, causal=False, q_scale=q, k_scale=0.5 * k, v_scale=3 * v)


@pytest.mark.parametrize("heads", [20, 24, 28, 64])
def test_each_query_head_reads_its_own_kv_head(heads):
    case = PrefillCase([(50, 50)], heads=heads, kv_heads=4)
    case.v[:] = torch.arange(4, device="cuda")[:, None]
    owners = torch.arange(heads, device="cuda") // (heads // 4)
    assert_all(case.run()[0] - owners[:, None], 0)


def test_decode_and_prefill_share_one_dirty_workspace():
    long, case = Case([8192]), case_for("context")
    workspace = torch.full((32 << 20,), 0xFF, dtype=torch.uint8, device="cuda")
    workspace[: 8 << 20] = 0
    want_decode, want_prefill = through_trtllm(long), context(case)()
    for round_ in range(3):
        assert same_bits(through_trtllm(long, workspace, out=long.poisoned()[0]), want_decode)
        for call in (context(case, workspace), fmha_v2("two pools", case, workspace)):
            assert same_bits(call(out=case.poisoned()[0]), want_prefill)
        if round_:
            workspace[8 << 20 :].random_(256)
    assert not workspace[: 8 << 20].any()


def test_the_size_asked_for_is_enough_and_so_is_less():
    case = case_for("context")
    needed = cubin_dispatch.support(context(case)).workspace_bytes
    memory = torch.full((needed + 4096,), 0x5A, dtype=torch.uint8, device="cuda")[1:]
    for size in (needed - 1, needed):
        case.compare(context(case, memory[:size])())
        assert (memory[size:] == 0x5A).all()


def set_lengths(case, q_lens, kv_lens):
    """In place. Unpaged requests then take other tokens."""
    case.q_lens, case.lens, case.starts = q_lens, kv_lens, [0, *accumulate(q_lens)]
    case.q_offsets.copy_(int32(case.starts, "cuda"))
    case.kv_lens.copy_(int32(kv_lens, "cuda"))
    case.kv_offsets.copy_(int32([0, *accumulate(kv_lens)], "cuda"))
    if not case.paged:
        case.slots = torch.arange(sum(kv_lens), device="cuda").split(kv_lens)


@pytest.mark.archs(90)
@every_entry
def test_a_graph_allocates_at_most_scratch_and_its_replays_follow_the_lengths(entry):
    case = case_for(entry, [(150, 400)] * 6)
    call = bound(entry, case, workspace=torch.empty(9 << 20, dtype=torch.uint8, device="cuda"))
    out, lse = case.poisoned()
    results = {"out": out, "lse": lse} if entry in WITH_LSE else {"out": out}
    counts = []
    graph = captured(lambda: counts.extend((allocations(), call(**results), allocations())[::2]))
    # That one has no workspace, and enough keys in all to split them.
    assert counts[1] - counts[0] == (entry == "prefill_ragged")
    for q_lens, kv_lens in (
        ([5, 17, 150, 1, 9, 0], [5, 17, 164, 300, 0, 0]),
        ([2] * 6, [0] * 6),
        ([150] * 6, [400] * 6),
    ):
        set_lengths(case, q_lens, kv_lens)
        for result in results.values():
            result.fill_(math.nan)
        graph.replay()
        case.compare(*results.values())
        assert out[sum(q_lens) :].isnan().all()


def test_graphs_captured_on_one_stream_replay_side_by_side():
    cases = [PrefillCase([(600, 600)] * 3, heads=32, seed=seed) for seed in range(2)]
    outs = [case.poisoned()[0] for case in cases]
    graphs = [
        captured(lambda case=case, out=out: [case.call(out=out) for _ in range(10)])
        for case, out in zip(cases, outs, strict=True)
    ]
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert all(same_bits(out, case.call()) for case, out in zip(cases, outs, strict=True))


@pytest.mark.parametrize("page_size", [None, 16])
def test_calls_in_a_row_each_use_their_own_addresses(page_size):
    """The host runs ahead of the GPU, and each call's query is the previous one's output."""
    cases = [PrefillCase([(300, 500)], page_size=page_size, seed=seed) for seed in range(6)]
    results = [cases[0].query]
    for case in cases:
        case.query = results[-1]
        results.append(case.call(out_scale=8.0))
    for case, out in zip(cases, results[1:], strict=True):
        case.compare(out, out_scale=8.0)


@pytest.mark.parametrize("page_size", [None, 4, 16, 256])
@pytest.mark.parametrize(("kv_dtype", "filler"), [(BF16, "nan"), (BF16, "inf"), (E4M3, "nan")])
def test_unused_memory_changes_nothing(kv_dtype, filler, page_size):
    requests = [(1, 1), (17, 17), (9, 40)]
    clean, dirty = (
        PrefillCase(requests, kv_dtype=kv_dtype, page_size=page_size, filler=value).run()
        for value in (0.0, float(filler))
    )
    assert dirty[0].isfinite().all()
    assert all(map(same_bits, clean, dirty))


@pytest.mark.parametrize("page_size", [4, 32])
def test_offsets_past_32_bits(page_size):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB of free memory")
    pages = 240_000 * 32 // page_size
    pool = torch.empty(pages, 2, page_size, 3, 96, dtype=BF16, device="cuda")
    ids = [0, pages // 2, pages - 1]
    case = PrefillCase([(1, page_size)], heads=6, kv_heads=3, head_dim=96, page_size=page_size)
    for page in ids:
        pool[page] = torch.stack((case.k, case.v), 1)[int(case.page_table[0, 0])]
    # The query and the output lie in the same pool, their rows as far apart.
    rows = pool.view(-1, 6, 96)[4 * page_size :]
    query, out = (rows[page_size + i :: (len(rows) - 4 * page_size) // 2][:3] for i in (0, 1))
    cubin_dispatch.prefill(
        query.copy_(case.query), pool, int32(ids, "cuda")[:, None], case.kv_lens.repeat(3),
        int32([0, 1, 2, 3], "cuda"), 1, out=out,
    )  # fmt: skip
    case.compare(out[:1])
    assert same_bits(out[1], out[0])
    assert same_bits(out[2], out[0])


def test_slices_of_a_fused_projection_are_not_copied():
    case = PrefillCase([(150, 150), (33, 33)], heads=32, kv_heads=8, page_size=None)
    want, _ = case.run()
    fused = torch.cat((case.query, case.k[:183], case.v[:183]), 1)
    case.query, case.k, case.v = fused.split((32, 8, 8), 1)
    for entry in ("prefill_ragged", "deepseek", "SEPARATE_Q_K_V"):
        call, (out, _) = bound(entry, case), case.poisoned()
        call(out=out)
        before = allocations()
        call(out=out)
        assert allocations() == before
        assert same_bits(out, want)


@every_entry_with_lse
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_lse_is_in_base_two_and_merges_parts(entry, dtype):
    def state(values):
        case = uniform_case(entry, values, dtype=dtype)
        return bound(entry, case)(out=case.poisoned()[0], return_lse=True)

    assert_all(state([1] * 8)[1], 3)
    out, lse = flashinfer.merge_state(*state([0]), *state([4, 4, 4]))
    assert_all(out, 3)
    assert_all(lse, 2)


@every_entry
def test_window_left_counts_keys_before_the_querys_own(entry):
    call = bound(entry, uniform_case(entry, list(range(8))))
    mode = {} if entry in WITH_LSE else {"mask_mode": "sliding_window"}
    for window_left, mean in ((3, 5.5), (0, 7), (-1, 3.5)):
        assert_all(call(window_left=window_left, **mode), mean)


@every_entry
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_a_replay_reads_scale_tensors_again_and_none_is_dropped(entry, dtype):
    case = uniform_case(entry, [0, 2], keys=[0, 4], query=1, dtype=dtype, kv_dtype=E4M3)
    out, _ = case.poisoned()
    assert_all(bound(entry, case, scale=0.25 / 128, out_scale=0.5)(out=out), 0.7311)
    qk, v = torch.tensor([0.25 / 128], device="cuda"), torch.tensor([0.5], device="cuda")
    call = bound(entry, case, scale=qk, out_scale=v)
    graph = captured(lambda: call(out=out))
    for tensor, value, expected in ((v, 1, 1.4621), (v, 0.5, 0.7311), (qk, 0, 0.5)):
        tensor.fill_(value)
        graph.replay()
        assert_all(out, expected)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_named_scales_hold_in_every_dtype(dtype):
    case = uniform_case("prefill_ragged", [0, 2], keys=[0, 4], query=1, dtype=dtype, kv_dtype=E4M3)
    theirs = {"sm_scale": 1 / 128, "o_dtype": BF16}
    for out in (
        native(case, scale=1 / 128)(k_scale=0.25, v_scale=0.5, out_dtype=BF16),
        single(case, k_scale=0.25, v_scale=0.5, **theirs),
        single(case, scale_q=0.5, scale_k=0.5, scale_v=0.5, return_lse=True, **theirs)[0],
    ):
        assert_all(out, 0.7311)


@every_entry
def test_a_replay_reads_sinks_again(entry):
    case, sinks = uniform_case(entry, [1, 1, 1]), torch.zeros(8, device="cuda")
    call, (out, _) = bound(entry, case), case.poisoned()
    graph = captured(lambda: call(out=out, sinks=sinks))
    for sink, expected in ((0, 0.75), (math.log(3), 0.5)):
        sinks.fill_(sink)
        graph.replay()
        assert_all(out, expected)


def test_bits_depend_on_neither_the_length_bound_nor_graphs():
    tight, loose = (PrefillCase([(253, 253)], table_width=width) for width in (0, 131072 // 16))
    call, (out, _) = context(loose), loose.poisoned()
    captured(lambda: call(out=out)).replay()
    assert same_bits(call(), tight.call())
    assert same_bits(out, tight.call())
