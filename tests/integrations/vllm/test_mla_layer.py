"""MLA layers against float64. The engine cannot run a sparse model's indexer on a CPU."""

import pytest
import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.model_executor.layers.linear import ColumnParallelLinear

from cubin_dispatch import UnsupportedProblemError, mla_decode
from cubin_dispatch._integrations.vllm import MlaBackend, latent
from cubin_dispatch._ops.reference import attend, relative_error
from tests.integrations.vllm import kernels
from tests.integrations.vllm.layers import NAME, Requests, configured, realistic

HEADS, SCALE, TOP_K = 2, 0.05, 128


@pytest.fixture(autouse=True)
def one_rank(model_of, tmp_path):
    torch.manual_seed(0)
    with configured(model_of("deepseek_v3")):
        parallel_state.init_distributed_environment(1, 0, f"file://{tmp_path}/ranks", 0, "gloo")
        parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def layer_of(config, **options):
    expand = ColumnParallelLinear(512, HEADS * 256, bias=False)
    expand.weight.normal_(0, 512**-0.5)
    layer = MLAAttention(
        HEADS, SCALE, 128, 64, 128, None, 512, expand, cache_config=config.cache_config,
        prefix=NAME, **options,
    )  # fmt: skip
    layer.process_weights_after_loading()
    layer._q_scale.fill_(0.02), layer._k_scale.fill_(0.05)
    return layer


def errors(layer, config, steps, lists=None, causal=True):
    """With `lists`, each token sees a random choice of the keys up to its own."""
    requests, cached = Requests(layer, config), [torch.empty(0, 576)] * 3
    for q_lens in steps:
        q, rows = realistic(sum(q_lens), HEADS, 192), realistic(sum(q_lens), 576)
        cached = list(map(torch.cat, zip(cached, rows.split(q_lens), strict=True)))
        expected, token = [], 0
        for queries, keys in zip(q.split(q_lens), cached, strict=True):
            mask = torch.ones(len(queries), len(keys), dtype=torch.bool)
            for row in range(len(queries)) if lists is not None else ():
                chosen = torch.randperm(len(keys) - len(queries) + row + 1)[:TOP_K]
                lists[token], mask[row] = -1, False
                lists[token, : len(chosen)], mask[row, chosen] = chosen, True
                token += 1
            expanded = keys[:, :512].double() @ layer.kv_b_proj.weight.double().T
            k, v = expanded.view(-1, HEADS, 256).chunk(2, -1)
            k = torch.cat((k, keys[:, None, 512:].expand(-1, HEADS, -1)), -1)
            expected.append(
                attend(queries, k, v, scale=SCALE, causal=causal, mask=mask)[0].flatten(1)
            )
        with requests.step(q_lens, causal=causal):
            out = layer(q, rows[:, :512], rows[:, None, 512:], (len(q), HEADS * 128))
        yield relative_error(out, torch.cat(expected))


def sparse_error(model_of, dtype, steps=([5, 120, 100], [1, 60, 3], [1, 1, 1])):
    options = {"block_size": 64, "kv_cache_dtype": dtype, "hf_overrides": {"index_topk": TOP_K}}
    with configured(model_of("deepseek_v3"), "CUBIN_DISPATCH_MLA_SPARSE", **options) as config:
        lists = torch.empty(256, TOP_K, dtype=torch.int32)
        layer = layer_of(config, use_sparse=True, topk_indices_buffer=lists)
        return max(errors(layer, config, steps, lists))


def test_a_context_that_takes_several_chunks_is_merged(model_of, monkeypatch):
    chunk_tokens = staticmethod(lambda config: 64)
    monkeypatch.setattr(
        MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", chunk_tokens
    )
    with configured(model_of("deepseek_v3"), "CUBIN_DISPATCH_MLA", block_size=64) as config:
        assert max(errors(layer_of(config), config, ([9, 150, 0], [1, 5, 4]))) < 8e-3
    assert kernels.launched == {"prefill_bf16_bf16_d192_v128", "mla_dense_bf16_d576"}


def test_drafts_of_uneven_lengths_are_decoded(model_of):
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    options = {"block_size": 32, "speculative_config": drafts}
    with configured(model_of("deepseek_v3"), "CUBIN_DISPATCH_MLA", **options) as config:
        assert max(errors(layer_of(config), config, ([4, 1, 2], [1, 4, 3]))) < 8e-3
    assert kernels.launched == {"mla_dense_bf16_d576"}


@pytest.mark.parametrize(
    ("dtype", "most", "kernel"),
    [
        ("auto", 8e-3, "mla_sparse_bf16_d576"),
        ("fp8", 4e-2, "mla_gather_e4m3_d576_widen16"),
        ("fp8_ds_mla", 4e-2, "mla_gather_e4m3_scaled_d576_widen16"),
    ],
)
def test_a_sparse_layer_sees_only_the_listed_keys(model_of, dtype, most, kernel):
    assert sparse_error(model_of, dtype) < most
    assert kernels.launched == {"prefill_bf16_bf16_d192_v128", kernel}


@pytest.mark.parametrize("arch", ["sm_100"], indirect=True)
@pytest.mark.parametrize(("dtype", "most"), [("auto", 8e-3), ("fp8", 6e-2)])
def test_a_sparse_layer_runs_on_nvidias_kernels(model_of, monkeypatch, arch, dtype, most):
    monkeypatch.setitem(globals(), "HEADS", 16)
    assert sparse_error(model_of, dtype) < most
    assert any("Sparse" in kernel for kernel in kernels.launched)


def test_the_query_keeps_its_16_bits_and_its_two_parts_over_an_fp8_cache(model_of, monkeypatch):
    queries = []

    def recording(query, *rest, **options):
        queries.append(query)
        return mla_decode(query, *rest, **options)

    options = {"block_size": 64, "kv_cache_dtype": "fp8"}
    with configured(model_of("deepseek_v3"), "CUBIN_DISPATCH_MLA", **options) as config:
        layer = layer_of(config)
        monkeypatch.setattr(latent, "mla_decode", recording)
        assert max(errors(layer, config, ([5, 70, 9], [1, 1, 1]))) < 4e-2
    assert [[(x.dtype, x.shape[-1]) for x in query] for query in queries] == [
        [(torch.bfloat16, 512), (torch.bfloat16, 64)]
    ]


@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [("fp8", "sparse_e4m3_d576"), ("fp8_ds_mla", "gather_e4m3_scaled_d576_widen64")],
)
def test_many_heads_get_an_8_bit_query_unless_rows_have_scales(
    model_of, monkeypatch, dtype, kernel
):
    monkeypatch.setitem(globals(), "HEADS", 32)
    assert sparse_error(model_of, dtype, ([5, 20, 9], [1, 1, 1])) < 6e-2
    assert f"mla_{kernel}" in kernels.launched


def test_a_block_of_drafts_may_see_all_of_itself(model_of):
    with configured(model_of("deepseek_v3"), "CUBIN_DISPATCH_MLA", block_size=64) as config:
        layer = layer_of(config, non_causal_multi_token_decode=True)
        assert max(errors(layer, config, ([4, 4, 4], [3, 3, 3]), causal=False)) < 8e-3
    assert kernels.launched == {"mla_dense_bf16_d576"}


def test_prefill_divides_a_fused_fp8_output_by_its_scale(model_of):
    with configured(model_of("deepseek_v3"), "CUBIN_DISPATCH_MLA") as config:
        requests, scale = Requests(layer_of(config), config), torch.tensor(0.02).float()
        q, k, v = (realistic(9, HEADS, width) for width in (192, 192, 128))
        out = torch.full_like(v, torch.nan).to(torch.float8_e4m3fn)
        requests.step([9, 0, 0])
        backend = requests.metadata.prefill.prefill_backend
        backend.run_prefill_new_tokens(q, k, v, False, out, scale)
    assert relative_error(out.float() * scale, attend(q, k, v, scale=SCALE)[0]) < 4e-2


def test_a_window_is_refused(model_of):
    """vLLM asks no questions of a back end that the model passes itself."""
    refused = pytest.raises(UnsupportedProblemError, match="sliding_window")
    with configured(model_of("deepseek_v3"), "CUBIN_DISPATCH_MLA") as config, refused:
        layer_of(config, attn_backend=MlaBackend, sliding_window=8)
