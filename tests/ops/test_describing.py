"""What prefill and MLA calls become before any kernel family sees them."""

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError, flashinfer
from cubin_dispatch._core.problem import DType, Phase
from cubin_dispatch._torch import plan

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
CONTEXT = flashinfer.prefill.trtllm_batch_context_with_kv_cache
RAGGED = flashinfer.prefill.trtllm_ragged_attention_deepseek
MLA = flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


PREFILL = {
    "query": empty(40, 8, 128), "workspace_buffer": None, "seq_lens": ints(3), "max_q_len": 20,
    "max_kv_len": 64, "bmm1_scale": 0.1, "bmm2_scale": 1.0, "batch_size": 3,
    "cum_seq_lens_q": ints(4), "cum_seq_lens_kv": ints(4),
}  # fmt: skip
USUAL = {
    CONTEXT: {**PREFILL, "kv_cache": empty(9, 2, 2, 16, 128), "block_tables": ints(3, 4)},
    RAGGED: {
        **PREFILL, "key": empty(70, 2, 128), "value": empty(70, 2, 256)[..., 128:],
        "o_sf_scale": -1.0, "window_left": -1, "enable_pdl": None, "is_causal": False,
        "return_lse": True,
    },
    MLA: {
        "query": empty(3, 2, 16, 576), "kv_cache": empty(9, 64, 576), "workspace_buffer": None,
        "qk_nope_head_dim": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "block_tables": ints(3, 4), "seq_lens": ints(3), "max_seq_len": 256,
    },
}  # fmt: skip


class Described(Exception):
    pass


@pytest.fixture
def describe(monkeypatch):
    def stop(problem, device):
        raise Described(problem)

    def call(function, *args, **changes):
        with cubin_dispatch.dry_run(), pytest.raises(Described) as caught:
            function(*args, **{**USUAL.get(function, {}), **changes})
        return caught.value.args[0]

    monkeypatch.setattr(plan, "select", stop)
    return call


def test_paged_prefill_keeps_the_ambiguous_offsets_apart(describe):
    problem = describe(CONTEXT, batch_size=2, causal=False)
    assert (problem.phase, problem.batch_size, problem.causal) == (Phase.PREFILL, 2, False)
    assert problem.kv_offsets is None
    assert problem.paged_kv_offsets.name == "cum_seq_lens_kv"


def test_unpaged_tokens_are_one_page_with_their_own_strides(describe):
    problem = describe(RAGGED, query=empty(40, 8, 128, dtype=E4M3))
    assert problem.page_table is None
    assert (problem.key.shape, problem.key.strides) == ((1, 2, 70, 128), (0, 128, 256, 1))
    assert problem.value.strides == (0, 256, 512, 1)
    assert (problem.out.dtype, problem.lse.shape) == (DType.BF16, (40, 8))


def test_mla_folds_requests_into_tokens_and_takes_v_from_k(describe):
    problem = describe(MLA, lse=empty(3, 2, 16, dtype=torch.float32))
    assert (problem.query.shape, problem.out.shape) == ((6, 16, 576), (6, 16, 512))
    assert (problem.value.shape, problem.value.slot) == ((9, 1, 64, 512), problem.key.slot)
    assert (problem.lse.shape, problem.lse.strides) == ((6, 16), (16, 1))


def test_sparse_mla_has_rows_for_each_token(describe):
    ours = describe(
        cubin_dispatch.mla_decode, empty(6, 16, 576), empty(9, 64, 576), ints(6, 32), ints(3),
        softmax_scale=0.1, q_len=2, top_k=32, top_k_lens=ints(6),
    )  # fmt: skip
    theirs = describe(MLA, sparse_mla_top_k=32, block_tables=ints(3, 2, 32))
    assert ours.sparse_rows.shape == theirs.sparse_rows.shape == (6, 32)
    assert ours.batch_size == theirs.batch_size == 3
    assert ours.page_table is theirs.page_table is None


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        (CONTEXT, {"cum_seq_lens_q": ints(4), "batch_size": 4}),
        (CONTEXT, {"cum_seq_lens_q": None}),
        (CONTEXT, {"cum_seq_lens_kv": ints(2)}),
        (CONTEXT, {"max_q_len": -1}),
        (CONTEXT, {"max_kv_len": 1.5}),
        (CONTEXT, {"causal": "yes"}),
        (CONTEXT, {"window_right": 4}),
        (CONTEXT, {"variable_window_token_starts": ints(40)}),
        (CONTEXT, {"o_sf_scale": 1.0}),
        (CONTEXT, {"out_dtype": "nvfp4"}),
        (CONTEXT, {"kv_cache_sf": (empty(1), empty(1))}),
        (RAGGED, {"value": empty(69, 2, 128)}),
        (RAGGED, {"key": empty(70, 2, 64)}),
        (RAGGED, {"attention_sinks": empty(8, dtype=torch.float64)}),
        (RAGGED, {"num_elts_per_sage_attn_blk": (1, 1, 0, 1)}),
        (RAGGED, {"backend": "cute-dsl"}),
        (MLA, {"kv_lora_rank": 256}),
        (MLA, {"query": empty(6, 16, 576)}),
        (MLA, {"query": empty(3, 4, 16, 576)[:, :2]}),
        (MLA, {"out": empty(3, 16, 512)}),
        (MLA, {"lse": empty(6, 16)}),
        (MLA, {"sparse_mla_top_k_lens": ints(6)}),
        (MLA, {"block_tables": ints(3, 2, 8), "sparse_mla_top_k": 32}),
        (MLA, {"enable_dcp": True}),
    ],
)
def test_a_bad_argument_is_named(describe, function, changes):
    with pytest.raises((InvalidArgumentError, UnsupportedProblemError), match=next(iter(changes))):
        describe(function, **changes)


def test_hopper_refuses_nvfp4_output_by_name():
    with cubin_dispatch.dry_run(), pytest.raises(UnsupportedProblemError, match="o_sf_scale"):
        CONTEXT(**USUAL[CONTEXT], out_dtype="nvfp4", o_sf_scale=300.0)


def native_ragged(describe, **options):
    tensors = (empty(40, 8, 128), empty(70, 2, 128), empty(70, 2, 128), ints(4), ints(4))
    return describe(cubin_dispatch.prefill_ragged, *tensors, 20, **options)


def test_input_scales_are_numbers_or_tensors_of_one_or_of_every_head(describe):
    scales = {"q_scale": empty(8, dtype=torch.float32), "v_scale": empty(dtype=torch.float32)}
    problem = native_ragged(describe, k_scale=2, chunk_size=64, alibi=True, **scales)
    q, k, v = (scale.source for scale in problem.input_scales)
    assert (q.shape, k.name, v.shape) == ((8,), "k_scale", (1,))
    assert (problem.chunk_size, problem.alibi) == (64, True)


@pytest.mark.parametrize(
    "options",
    [
        {"q_scale": empty(2, dtype=torch.float32)},
        {"k_scale": empty(8, dtype=torch.float32)},
        {"v_scale": empty(2)},
        {"v_scale": "1"},
        {"chunk_size": 0},
        {"chunk_size": 48},
        {"chunk_size": 64, "causal": False},
        {"alibi": True, "causal": False},
        {"alibi": "yes"},
    ],
)
def test_a_bad_prefill_option_is_named(describe, options):
    with pytest.raises((InvalidArgumentError, UnsupportedProblemError), match=next(iter(options))):
        native_ragged(describe, **options)
