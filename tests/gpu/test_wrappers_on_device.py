"""What only a GPU can show of the wrappers: waiting, repeatability, and the shared workspace."""

import cProfile
import math
import pstats

import pytest
import torch

from cubin_dispatch import flashinfer, support
from tests.support.cases import packed_bits, same_bits
from tests.support.wrapper_cases import WRAPPERS, Batch, graph_buffers, replace_data, workspace

every_wrapper = pytest.mark.parametrize("kind", WRAPPERS)


def batch_of(kind, lens, **options):
    return Batch(kind, [(1 if kind == "decode" else min(n, 50), n) for n in lens], **options)


def returns_at_once(call):
    call()
    torch.cuda.synchronize()
    torch.cuda._sleep(400_000_000)
    call()
    return not torch.cuda.current_stream().query()


@every_wrapper
def test_neither_run_nor_a_plan_from_the_host_waits(kind):
    case = batch_of(kind, [300, 17])
    wrapper, arguments, scale = case.planned(), case.plan_arguments(), torch.ones(1, device="cuda")
    assert returns_at_once(lambda: wrapper.run(*case.tensors, k_scale=scale, return_lse=True))
    assert returns_at_once(lambda: wrapper.plan(**arguments))


def test_a_decode_plan_from_the_gpu_does_not_wait():
    case = batch_of("decode", [300, 17])
    wrapper, arguments = case.wrapper(), case.plan_arguments("cuda")
    assert returns_at_once(lambda: wrapper.plan(**arguments))


@pytest.mark.parametrize("damage", ["indices", "last_page_len"])
def test_what_a_decode_plan_cannot_check_gives_nan(damage):
    case = batch_of("decode", [300, 17])
    wrapper, given = case.planned(), case.indices()[damage]
    damaged = given[:-1] if damage == "indices" else given + 16 * torch.arange(2, device="cuda")
    wrapper.plan(**case.plan_arguments("cuda") | {damage: damaged})
    out, _ = case.results(wrapper)
    assert out[0].isfinite().all() and out[1].isnan().all()


@every_wrapper
@pytest.mark.parametrize("asking", [{"fixed_split_size": 2048}, {"disable_split_kv": True}])
def test_fixed_splits_make_bits_independent_of_the_batch(kind, asking):
    case = batch_of(kind, [4096, *range(100, 6400, 100)])
    together, _ = case.results(case.planned(**asking))
    case.compare(together)
    first = {
        name: x if "indices" in name else x[: 2 if "indptr" in name else 1]
        for name, x in case.indices().items()
    }
    rows = case.rows(0)
    alone = case.planned(**first, **asking).run(case.query[rows], *case.tensors[1:])
    assert same_bits(alone, together[rows])


@pytest.mark.archs(90)
def test_wrappers_share_one_dirty_workspace_and_spare_its_counters():
    shared = workspace("cuda").fill_(0xFF)
    shared[: 8 << 20] = 0
    for kind in ("decode", "paged", "ragged", "decode"):
        case = batch_of(kind, [8192, 40])
        (wrapper := WRAPPERS[kind](shared)).plan(**case.plan_arguments())
        assert same_bits(case.results(wrapper)[0], case.results(case.planned())[0])
    assert not shared[: 8 << 20].any()
    needed = support(wrapper.run, *case.tensors).workspace_bytes
    wrapper.reset_workspace_buffer(shared[:needed], None)
    case.compare(*case.results(wrapper))
    wrapper.reset_workspace_buffer(shared[: needed - 1], None)
    with pytest.raises(ValueError, match=f"float_workspace_buffer.*{needed}"):
        wrapper.run(*case.tensors)


@pytest.mark.parametrize("kind", ["paged", "decode"])
@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_vllms_cache_with_hostile_unused_slots(kind, filler):
    clean, case = (batch_of(kind, [1, 17, 40], filler=x) for x in (0.0, filler))
    cache = torch.cat((case.k, case.v), -1).transpose(1, 2).contiguous()
    (wrapper := case.wrapper(kv_layout="HND")).plan(**case.plan_arguments())
    assert same_bits(wrapper.run(case.query, cache.chunk(2, -1)), clean.results(clean.planned())[0])


def ancestors(parents):
    """The mask of a draft tree: a token sees itself and the path to the root."""
    mask = torch.eye(len(parents), dtype=torch.bool)
    for token, parent in enumerate(parents[1:], 1):
        mask[token] |= mask[parent]
    return mask


@pytest.mark.parametrize("tokens", [7, 26, 64])
def test_a_draft_tree_is_the_same_by_decodes_mask_and_by_a_custom_one(tokens):
    """Each token must come out as if its own path were the only continuation."""
    generator = torch.Generator().manual_seed(tokens)
    parents = (torch.rand(3, tokens, generator=generator) * torch.arange(tokens)).long().tolist()
    trees = [ancestors(tree) for tree in parents]
    case = Batch("paged", [(tokens, tokens + cached) for cached in (0, 45, 3000)])
    masks = [
        torch.nn.functional.pad(tree, (length - tokens, 0), value=True)
        for tree, length in zip(trees, case.lens, strict=True)
    ]
    by_decode = flashinfer.decode.trtllm_batch_decode_with_kv_cache(
        *case.tensors, None, case.page_table, case.kv_lens, 4096, 128**-0.5, kv_layout="NHD",
        q_len_per_req=tokens, mask=packed_bits(torch.stack(trees)).cuda(), return_lse=True,
    )  # fmt: skip
    case.compare(*by_decode, masks=masks)
    custom_mask = torch.cat([mask.flatten() for mask in masks])
    case.compare(*case.results(case.planned(custom_mask=custom_mask)), masks=masks)


@every_wrapper
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_run_follows_later_plans(kind, mode):
    first = batch_of(kind, [300, 300])
    wrapper = first.wrapper(**graph_buffers(kind, 2, "cuda"))
    torch.compiler.reset()
    run = torch.compile(wrapper.run, fullgraph=True, mode=mode)
    for seed, lens in enumerate(([300, 300], [17, 500], [0, 60], [99, 3])):
        case = batch_of(kind, lens, seed=seed)
        wrapper.plan(**case.plan_arguments())
        replace_data(first, case)
        case.compare(*run(*first.tensors, v_scale=2.0, return_lse=True), out_scale=2.0)


@pytest.mark.archs(90)
@every_wrapper
def test_host_work_does_not_grow_with_the_batch(kind):
    def calls_in_a_run(size):
        case = Batch(kind, [(1, 17)] * size)
        wrapper, (out, _), tensors = case.planned(), case.poisoned(), case.tensors
        for _ in range(3):
            with cProfile.Profile() as profile:
                wrapper.run(*tensors, k_scale=1.0, v_scale=1.0, out=out)
        return pstats.Stats(profile).total_calls

    assert calls_in_a_run(1024) == calls_in_a_run(2)
