"""Faults that users of attention libraries have met. The numbers follow from the definition."""

import math

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.gpu.graphs import captured
from tests.gpu.helpers import assert_all, through_trtllm
from tests.support.cases import BF16, E4M3, Case, int32, same_bits

trtllm_decode = flashinfer.decode.trtllm_batch_decode_with_kv_cache
xqa_decode = flashinfer.decode.xqa_batch_decode_with_kv_cache
SCALE = 128**-0.5


def uniform_case(values, *, keys=None, query=0.0, **options):
    """One request, in which every element of token t's V is values[t]."""
    case = Case([len(values)], **options)
    case.query = torch.full(case.query.shape, query, device="cuda").to(case.query.dtype)
    for name, numbers in (("k", keys or [0.0] * len(values)), ("v", values)):
        pool = getattr(case, name)
        tokens = pool.float().flatten(0, 1)
        tokens[case.slots[0]] = torch.tensor(numbers, device="cuda").float()[:, None, None]
        setattr(case, name, tokens.view(pool.shape).to(pool.dtype))
    return case


@pytest.mark.parametrize("heads", [20, 24, 28, 64])
def test_each_query_head_reads_its_own_kv_head(heads):
    case = Case([50], heads=heads, kv_heads=4)
    case.v[:] = torch.arange(4, device="cuda")[:, None]
    owners = torch.arange(heads, device="cuda") // (heads // 4)
    assert_all(case.run()[0] - owners[:, None], 0)


@pytest.mark.parametrize("q_len", [1, 4, 5, 8, 16])
@pytest.mark.parametrize("page_size", [16, 32, 64, 128])
@pytest.mark.parametrize(("heads", "kv_heads"), [(64, 64), (32, 4)])
@pytest.mark.usefixtures("either_kernel")
def test_what_is_supported_runs_and_is_right(heads, kv_heads, page_size, q_len):
    case = Case([20, 300], heads=heads, kv_heads=kv_heads, page_size=page_size, q_len=q_len)
    assert cubin_dispatch.support(cubin_dispatch.decode, *case.args, q_len=q_len)
    case.check()


def test_workspace_contents_do_not_matter_and_counters_are_untouched():
    long, other = Case([8192]), Case([3000, 10, 5000], heads=32, kv_heads=8, q_len=3, seed=1)
    workspace = torch.full((32 << 20,), 0xFF, dtype=torch.uint8, device="cuda")
    workspace[: 8 << 20] = 0
    counters = torch.zeros(1024, dtype=torch.int32, device="cuda")
    for round_, case in enumerate((long, other, long, long)):
        if round_ == 3:
            workspace[8 << 20 :].random_(256)
        out, _ = case.poisoned()
        options = {"q_len_per_req": case.q_lens[0], "multi_ctas_kv_counter_buffer": counters}
        assert through_trtllm(case, workspace, out=out, **options) is out
        assert same_bits(out, through_trtllm(case, torch.zeros_like(workspace), **options))
        case.compare(out)
    assert not workspace[: 8 << 20].any()
    assert not counters.any()


@pytest.mark.archs(90)
@pytest.mark.parametrize("misalignment", [0, 1])
def test_the_size_asked_for_is_enough_and_one_byte_less_is_refused(misalignment):
    case = Case([150_000])
    needed = cubin_dispatch.support(through_trtllm, case).workspace_bytes
    memory = torch.full((needed + 4096,), 0x5A, dtype=torch.uint8, device="cuda")[misalignment:]
    case.compare(through_trtllm(case, memory[:needed]))
    assert (memory[needed:] == 0x5A).all()
    with pytest.raises(ValueError, match=f"workspace_buffer.*{needed}"):
        through_trtllm(case, memory[: needed - 1])


def test_replays_follow_the_lengths_and_rows_without_keys_give_zero():
    case = Case([400] * 8, table_width=131072 // 16)
    out, lse = case.poisoned()
    graph = captured(lambda: through_trtllm(case, out=out, lse=lse))
    for case.lens in ([5, 17, 64, 1, 300, 0, 0, 0], [0] * 8, [400] * 8):
        case.kv_lens.copy_(int32(case.lens, "cuda"))
        out.fill_(math.nan)
        lse.fill_(math.nan)
        graph.replay()
        case.compare(out, lse)
        assert not out[case.kv_lens == 0].any()
        assert lse[case.kv_lens == 0].isneginf().all()


def test_an_empty_pool_and_table_give_zero():
    query, pool = Case([1]).query, torch.empty(0, 2, 16, 1, 128, dtype=BF16, device="cuda")
    out, lse = cubin_dispatch.decode(
        query, pool, int32([[]], "cuda"), int32([0], "cuda"), return_lse=True
    )
    assert not out.any()
    assert lse.isneginf().all()


@pytest.mark.parametrize("page_size", [4, 16, 256])
@pytest.mark.parametrize(("kv_dtype", "filler"), [(BF16, "nan"), (BF16, "inf"), (E4M3, "nan")])
def test_unused_memory_changes_nothing(kv_dtype, filler, page_size):
    clean, dirty = (
        Case([1, 17, 40], kv_dtype=kv_dtype, page_size=page_size, filler=value).run()
        for value in (0.0, float(filler))
    )
    assert dirty[0].isfinite().all()
    assert all(map(same_bits, clean, dirty))


@pytest.mark.parametrize("page_size", [4, 32])
def test_offsets_past_32_bits(page_size):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of free memory")
    pages = 240_000 * 32 // page_size
    pool = torch.empty(pages, 2, page_size, 3, 96, dtype=BF16, device="cuda")
    ids = [0, pages // 2, pages - 1]
    case = Case([page_size], heads=6, kv_heads=3, head_dim=96, page_size=page_size)
    for page in ids:
        pool[page] = torch.stack((case.k, case.v), 1)[int(case.page_table[0, 0])]
    out = cubin_dispatch.decode(
        case.query.expand(3, -1, -1), pool, int32(ids, "cuda")[:, None], case.kv_lens.repeat(3)
    )
    case.compare(out[:1])
    assert same_bits(out[1], out[0])
    assert same_bits(out[2], out[0])


def test_views_equal_packed_copies_and_nothing_is_copied():
    case = Case([700, 1, 33, 2000], heads=32, kv_heads=8)
    want_out, want_lse = case.run()
    fused = torch.zeros(4, 6144, dtype=BF16, device="cuda")
    query = fused[:, :4096].view(4, 32, 128).copy_(case.query)
    layers = torch.full((len(case.k), 3, 2, 16, 8, 128), math.nan, dtype=BF16, device="cuda")
    cache = layers[:, 1, 0].copy_(case.k), layers[:, 1, 1].copy_(case.v)
    table = torch.zeros(5, 999, dtype=torch.int32, device="cuda")[1:, 1:126].copy_(case.page_table)
    lens = int32([9, *case.lens, 9], "cuda")[1:]
    padded_out = torch.full((32, 6, 130), 7, dtype=BF16, device="cuda")
    out, lse = padded_out.transpose(0, 1)[1:5, :, 2:], torch.empty(32, 5, device="cuda").T[1:]

    cubin_dispatch.decode(query, cache, table, lens, out=out, lse=lse)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    cubin_dispatch.decode(query, cache, table, lens, out=out, lse=lse)
    assert torch.cuda.max_memory_allocated() == before
    assert same_bits(out, want_out)
    assert same_bits(lse, want_lse)
    out.fill_(7)
    assert (padded_out == 7).all()


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3])
def test_lse_is_in_base_two_and_merges_parts(kv_dtype):
    assert_all(uniform_case([1] * 8, kv_dtype=kv_dtype).run()[1], 3)
    parts = [uniform_case(values, kv_dtype=kv_dtype).run() for values in ([0], [4, 4, 4])]
    total = sum(lse.exp2() for _, lse in parts)
    assert_all(sum(out * (lse.exp2() / total)[..., None] for out, lse in parts), 3)


@pytest.mark.parametrize(("window_left", "mean"), [(3, 5.5), (0, 7), (-1, 3.5)])
def test_window_left_counts_keys_before_the_querys_own(window_left, mean):
    case = uniform_case(list(range(8)))
    assert_all(case.run(window_left=window_left)[0], mean)
    assert_all(through_trtllm(case, window_left=window_left), mean)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_no_entry_point_drops_a_scale(dtype):
    case = uniform_case([0, 2], keys=[0, 4], query=1, dtype=dtype, kv_dtype=E4M3)
    query, cache, table, lens = case.args
    qk, native = 0.25 / 128, {"out_scale": 0.5, "out_dtype": BF16}
    named = {"bmm2_scale": 0.5, "out_dtype": BF16}
    in_log2 = torch.tensor([qk / math.log(2)], device="cuda")
    for out in (
        cubin_dispatch.decode(*case.args, softmax_scale=qk, **native),
        cubin_dispatch.decode(*case.args, softmax_scale=qk, **native, return_lse=True)[0],
        cubin_dispatch.plan_decode(*case.args, softmax_scale=qk, **native).run(query, cache),
        through_trtllm(case, scale=qk, **named),
        through_trtllm(case, scale=qk, **named, return_lse=True)[0],
        through_trtllm(case, scale=9.0, **named, bmm1_scale_log2=in_log2),
        through_trtllm(case, scale=qk, **named, o_scale=2.0),
        xqa_decode(query, cache, None, table, lens, 2, qk, 0.5, out=case.poisoned(BF16)[0]),
    ):
        assert_all(out, 0.7311)


def test_a_replay_reads_sinks_again():
    case, sinks = uniform_case([1, 1, 1]), torch.zeros(8, device="cuda")
    out, _ = case.poisoned()
    graph = captured(lambda: through_trtllm(case, out=out, sinks=sinks))
    for sink, expected in ((0, 0.75), (math.log(3), 0.5)):
        sinks.fill_(sink)
        graph.replay()
        assert_all(out, expected)


def test_a_replay_reads_scale_tensors_again():
    case = uniform_case([0, 2], keys=[0, 4], query=1, kv_dtype=E4M3)
    qk, v = torch.tensor([0.25 / 128], device="cuda"), torch.tensor([0.5], device="cuda")
    out, _ = case.poisoned()
    graph = captured(lambda: through_trtllm(case, scale=qk, bmm2_scale=v, out=out))
    for tensor, value, expected in ((v, 0.5, 0.7311), (v, 1, 1.4621), (qk, 0, 1)):
        tensor.fill_(value)
        graph.replay()
        assert_all(out, expected)


@pytest.mark.parametrize("length", [253, 4096])
def test_bits_depend_on_neither_the_length_bound_nor_graphs(length):
    tight, loose = Case([length]), Case([length], table_width=131072 // 16)
    want = through_trtllm(tight, bound=length)
    out, _ = loose.poisoned()
    captured(lambda: through_trtllm(loose, out=out)).replay()
    assert same_bits(through_trtllm(loose), want)
    assert same_bits(out, want)


def test_the_same_call_repeats_bit_for_bit():
    case = Case([4096, *range(10, 1900, 30)], heads=32, kv_heads=8)
    first = case.run()
    assert all(all(map(same_bits, case.run(), first)) for _ in range(50))
