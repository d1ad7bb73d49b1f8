"""Faults that users of attention libraries have met, as they would show in MLA decode."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cubin_dispatch
from tests.gpu.graphs import captured
from tests.gpu.helpers import assert_all, through_trtllm
from tests.support.cases import BF16, E4M3, Case, int32, same_bits
from tests.support.mla_cases import SCALE, MlaCase, SparseMlaCase, uniform_case

dense_and_sparse = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
CYCLES_IN_50_MS = 100_000_000


def case_of(lens, sparse, **options):
    return SparseMlaCase(lens, 2048, **options) if sparse else MlaCase(lens, **options)


def test_workspace_contents_do_not_matter_and_counters_are_untouched():
    workspace = torch.full((32 << 20,), 0xFF, dtype=torch.uint8, device="cuda")
    workspace[: 8 << 20] = 0
    cases = MlaCase([8192]), SparseMlaCase([3000, 10], 2048, heads=128), MlaCase([8192], heads=128)
    decode = Case([8192])
    for case in cases * 2:
        out = case.through_trtllm(workspace)
        assert same_bits(out, case.through_trtllm(torch.zeros_like(workspace)))
        case.compare(out)
        decode.compare(through_trtllm(decode, workspace))
    assert not workspace[: 8 << 20].any()


@pytest.mark.archs(90)
@pytest.mark.parametrize("heads", [3, 128])
def test_the_size_asked_for_is_enough_and_one_byte_less_is_refused(heads):
    case = MlaCase([132 * 3 * 64], heads=heads)
    needed = cubin_dispatch.support(case.through_trtllm).workspace_bytes
    memory = torch.full((needed + 4096,), 0x5A, dtype=torch.uint8, device="cuda")[1:]
    case.compare(case.through_trtllm(memory[:needed]))
    assert (memory[needed:] == 0x5A).all()
    with pytest.raises(ValueError, match=f"workspace_buffer.*{needed}"):
        case.through_trtllm(memory[: needed - 1])


@dense_and_sparse
@pytest.mark.parametrize("heads", [16, 128])
def test_replays_follow_the_lengths_and_rows_without_keys_give_zero(heads, sparse):
    case = case_of([2000] * 8, sparse, heads=heads, table_width=131072 // 64)
    out, lse = case.poisoned()
    graph = captured(lambda: case.through_trtllm(out=out[:, None], lse=lse))
    for case.lens in ([5, 17, 64, 1, 300, 0, 0, 0], [0] * 8, [2000] * 8):
        case.kv_lens.copy_(int32(case.lens, "cuda"))
        out.fill_(math.nan)
        lse.fill_(math.nan)
        graph.replay()
        case.compare(out, lse)
        assert not out[case.kv_lens == 0].any()
        assert lse[case.kv_lens == 0].isneginf().all()


@pytest.mark.archs(90)
@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize("heads", [5, 16, 72, 128])
def test_replays_may_change_which_cta_merges_a_request(heads, dtype):
    """The last rank merges up to four segments, and the second layer more. They share flags."""
    case = MlaCase([4000] * 8, heads=heads, dtype=dtype)
    out, lse = case.poisoned(BF16)
    graph = captured(lambda: case.through_trtllm(out=out[:, None], lse=lse))
    even = [[64 * tiles - 3] * 8 for tiles in (5, 4, 6, 2, 3, 5)]
    for case.lens in (*even, [4000, 130, 200, 0, 260, 330, 70, 400], *even):
        case.kv_lens.copy_(int32(case.lens, "cuda"))
        out.fill_(math.nan)
        lse.fill_(math.nan)
        graph.replay()
        case.compare(out, lse)


@dense_and_sparse
@pytest.mark.parametrize(("dtype", "filler"), [(BF16, "nan"), (BF16, "inf"), (E4M3, "nan")])
def test_unused_memory_changes_nothing(dtype, filler, sparse):
    clean, dirty = (
        case_of([1, 17, 40], sparse, dtype=dtype, filler=value).run()
        for value in (0.0, float(filler))
    )
    assert dirty[0].isfinite().all()
    assert all(map(same_bits, clean, dirty))


@dense_and_sparse
def test_a_pool_of_8_8_gigabytes(sparse):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of free memory")
    case, pages = MlaCase([32], page_size=32), int32([0, 120_000, 239_999], "cuda")[:, None]
    pool = torch.empty(240_000, 32, 576, dtype=BF16, device="cuda")
    for page in pages.flatten().tolist():
        pool[page] = case.cache[int(case.page_table[0, 0])]
    table = pages * 32 + int32(range(32), "cuda") if sparse else pages
    out = cubin_dispatch.mla_decode(
        case.query.expand(3, -1, -1), pool, table, case.kv_lens.repeat(3), softmax_scale=SCALE,
        top_k=32 if sparse else None,
    )  # fmt: skip
    case.compare(out[:1])
    assert same_bits(out[1], out[0])
    assert same_bits(out[2], out[0])


@dense_and_sparse
def test_views_equal_packed_copies(sparse):
    case = case_of([700, 1, 33, 2000], sparse, heads=32)
    want_out, want_lse = case.run()
    query = torch.zeros(32, 4, 640, dtype=BF16, device="cuda").transpose(0, 1)[..., 64:]
    layers = torch.full((len(case.cache), 3, 64, 584), math.nan, dtype=BF16, device="cuda")
    table = torch.zeros(5, 2999, dtype=torch.int32, device="cuda")[1:, 1:]
    padded_out = torch.full((32, 6, 520), 7, dtype=BF16, device="cuda")
    out, lse = padded_out.transpose(0, 1)[1:5, :, 8:], torch.empty(32, 5, device="cuda").T[1:]
    cubin_dispatch.mla_decode(
        query.copy_(case.query), layers[:, 1, :, 8:].copy_(case.cache),
        table[:, : case.page_table.shape[1]].copy_(case.page_table),
        int32([9, *case.lens], "cuda")[1:], softmax_scale=SCALE, top_k=case.top_k, out=out, lse=lse,
    )  # fmt: skip
    assert same_bits(out, want_out)
    assert same_bits(lse, want_lse)
    out.fill_(7)
    assert (padded_out == 7).all()


@dense_and_sparse
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_lse_is_in_base_two_and_merges_parts(dtype, sparse):
    assert_all(uniform_case([1] * 8, dtype=dtype, sparse=sparse).run()[1], 3)
    parts = [uniform_case(values, dtype=dtype, sparse=sparse).run() for values in ([0], [4, 4, 4])]
    total = sum(lse.exp2() for _, lse in parts)
    assert_all(sum(out * (lse.exp2() / total)[..., None] for out, lse in parts), 3)


@dense_and_sparse
def test_no_entry_point_drops_a_scale(sparse):
    case, qk = uniform_case([0, 4], query=1.0, dtype=E4M3, sparse=sparse), 0.25 / 576
    for out in (
        case.run(softmax_scale=qk, out_scale=0.25)[0],
        case.through_trtllm(bmm1_scale=qk, bmm2_scale=0.25),
        case.through_trtllm(bmm1_scale=qk, bmm2_scale=0.25, return_lse=True)[0],
    ):
        assert_all(out, 0.7311)


def test_a_replay_reads_sinks_again():
    case, sinks = uniform_case([1, 1, 1]), torch.zeros(16, device="cuda")
    out = case.poisoned()[0][None]
    graph = captured(lambda: case.through_trtllm(out=out, sinks=sinks))
    for sink, expected in ((0, 0.75), (math.log(3), 0.5)):
        sinks.fill_(sink)
        graph.replay()
        assert_all(out, expected)


def test_a_replay_reads_scale_tensors_again():
    case = uniform_case([0, 4], query=1.0, dtype=E4M3)
    qk, v = torch.tensor([0.25 / 576], device="cuda"), torch.tensor([0.25], device="cuda")
    out = case.poisoned(BF16)[0][None]
    graph = captured(lambda: case.through_trtllm(bmm1_scale=qk, bmm2_scale=v, out=out))
    for tensor, value, expected in ((v, 0.25, 0.7311), (v, 0.5, 1.4621), (qk, 0, 1)):
        tensor.fill_(value)
        graph.replay()
        assert_all(out, expected)


@pytest.mark.parametrize("length", [253, 4096])
def test_bits_depend_on_neither_the_length_bound_nor_graphs(length):
    tight, loose = MlaCase([length]), MlaCase([length], table_width=131072 // 64)
    want = tight.through_trtllm(bound=length)
    out = torch.full_like(want, math.nan)
    captured(lambda: loose.through_trtllm(out=out)).replay()
    assert same_bits(loose.through_trtllm(), want)
    assert same_bits(out, want)


@dense_and_sparse
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_the_same_call_repeats_bit_for_bit(dtype, sparse):
    case = case_of([9000, *range(10, 1900, 30)], sparse, heads=128, dtype=dtype)
    first = case.run()
    assert all(all(map(same_bits, case.run(), first)) for _ in range(50))


def test_a_call_from_a_new_thread_runs_on_its_stream_and_does_not_wait():
    case = MlaCase([3000, 40], heads=128)
    want, _ = case.run()
    real_query, case.query = case.query, torch.zeros_like(case.query)
    out = torch.full_like(want, math.nan)
    workspace = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()

    def call():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda._sleep(10 * CYCLES_IN_50_MS)
            case.query.copy_(real_query)
            case.through_trtllm(workspace, out=out[:, None])
        was_pending = not side.query()
        side.synchronize()
        return was_pending

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call).result()
    assert same_bits(out, want)


def test_launches_on_streams_of_different_priority_do_not_block_each_other():
    cases = [MlaCase([20_000], heads=heads) for heads in (128, 16, 128)]
    wanted = [case.run()[0] for case in cases]
    streams = [torch.cuda.Stream(priority=-index) for index in range(len(cases))]
    graphs = []
    for case in cases:
        out = case.poisoned()[0][None]
        graph = captured(lambda c=case, o=out: [c.through_trtllm(out=o) for _ in range(10)])
        graphs.append((graph, out))
    torch.cuda.synchronize()
    for _ in range(10):
        for (graph, _), stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert all(same_bits(out[0], want) for (_, out), want in zip(graphs, wanted, strict=True))


def test_an_overlapped_launch_sees_all_that_the_previous_one_wrote():
    case = MlaCase([5000, 300], heads=128)

    def chain(pdl):
        queries = case.query.repeat(9, 1, 1, 1)
        queries[1:, ..., :512] = math.nan
        options = {"softmax_scale": SCALE, "out_scale": 4.0, "pdl": pdl}
        steps = [(queries[i], queries[i + 1, ..., :512]) for i in range(8)]
        captured(
            lambda: [
                cubin_dispatch.mla_decode(q, *case.args[1:], **options, out=o) for q, o in steps
            ]
        ).replay()
        return queries

    assert chain(pdl=True).isfinite().all()
    assert same_bits(chain(pdl=True), chain(pdl=False))
