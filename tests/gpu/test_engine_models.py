"""Real models' attention layers, whole and as a tensor-parallel rank has them, as engines call."""

from functools import partial

import pytest

from tests.support.engine_calls import calls_of
from tests.support.engine_runner import Runner

LENGTHS = [1100, 17, 4500, 130]  # one is beyond every window
GEMMA_2_SOFT_CAP = 50.0


def ranks(model, splits, head_dim, **layer):
    return {
        f"{model}-{heads}/{kv_heads}": dict(
            heads=heads, kv_heads=kv_heads, head_dim=head_dim, **layer
        )
        for heads, kv_heads in splits
    }


GEMMA_2 = {
    **ranks("gemma-2-9b", [(16, 8)], 256, window=4096),
    **ranks("gemma-2-27b", [(32, 16), (16, 8)], 128, window=4096, scale=144**-0.5),
}
GQA_LAYERS = {
    **ranks("smollm2-135m", [(9, 3)], 64),
    **ranks("llama-3-8b", [(32, 8), (16, 4)], 128),
    **ranks("llama-3-70b", [(64, 8), (16, 2), (8, 1)], 128),
    **ranks("qwen2.5-7b", [(28, 4), (7, 1)], 128),
    **ranks("qwen3-30b", [(32, 4)], 128),
    **ranks("qwen3-235b", [(64, 4), (16, 1)], 128),
    **ranks("gpt-oss-full", [(64, 8), (16, 2), (8, 1)], 64, has_sinks=True),
    **ranks("gpt-oss-local", [(64, 8), (16, 2), (8, 1)], 64, has_sinks=True, window=128),
    **GEMMA_2,
    **ranks("gemma-3-4b-full", [(8, 4)], 256),
    **ranks("gemma-3-4b-local", [(8, 4)], 256, window=1024),
    **ranks("gemma-3-12b", [(16, 8)], 256, window=1024),
    **ranks("gemma-4-full", [(32, 4), (8, 1)], 512),
    **ranks("gemma-3-27b", [(32, 16), (16, 8)], 128, window=1024, scale=168**-0.5),
}


@pytest.mark.parametrize(
    "name", ["vllm-xqa", "vllm-context", "sglang-decode-verify", "sglang-fmha_v2"]
)
@pytest.mark.parametrize("layer", GQA_LAYERS)
def test_grouped_query_models(layer, name):
    Runner(name, **GQA_LAYERS[layer]).check(LENGTHS)


@pytest.mark.parametrize("layer", GEMMA_2)
def test_gemma_2s_soft_cap_which_only_fmha_v2_has_an_argument_for(layer):
    runner = Runner("sglang-fmha_v2", **GEMMA_2[layer])
    case = runner.case(LENGTHS)
    case.query *= 8  # so that the cap matters
    runner.load(case)
    call = partial(runner.bind(), logits_soft_cap_scale=GEMMA_2_SOFT_CAP)
    runner.compare(case, *runner.results_of(call), soft_cap=GEMMA_2_SOFT_CAP)


@pytest.mark.parametrize("name", calls_of("ragged", "mla", "sparse"))
@pytest.mark.parametrize("heads", [16, 128])
def test_deepseek_v3_and_v3_2(heads, name):
    kv_heads = {"kv_heads": heads, "pool_tokens": 6000} if name.endswith("ragged") else {}
    Runner(name, heads=heads, **kv_heads).check(LENGTHS)


def test_sparse_mla_with_sinks():
    Runner("vllm-sparse", heads=64, has_sinks=True, wants_lse=True).check(LENGTHS)
