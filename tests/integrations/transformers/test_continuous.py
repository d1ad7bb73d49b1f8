"""Continuous batching: which kernel serves it, and the interfaces that it refuses."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import continuous_api

from cubin_dispatch import UnsupportedProblemError
from cubin_dispatch._integrations.transformers.layer import attend_layer
from cubin_dispatch._integrations.transformers.release import RELEASE
from tests.integrations.transformers import model_suite
from tests.integrations.transformers.models import check, heads

OFFSETS = torch.tensor([0, 5], dtype=torch.int32)
STEP = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS, "max_length_q": 5}
STEP |= {"read_index": [], "write_index": []}


def generate(model):
    batching = transformers.ContinuousBatchingConfig(
        block_size=16, num_blocks=16, max_batch_tokens=48
    )
    generation = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    (result,) = model.generate_batch([[5] * 40], generation, batching, progress_bar=False).values()
    assert len(result.generated_tokens) == 2, result.error


def module(**config):
    return SimpleNamespace(layer_idx=0, config=SimpleNamespace(**config))


def test_the_kernels_serve_it_even_where_flash_attention_is_installed(bench, calls, monkeypatch):
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: True)
    bench.dtype = torch.bfloat16
    generate(bench.pair("gemma2")[0])
    kernels = [launch.kernel.split("_")[0] for (launch,), _ in calls[-8:]]
    assert kernels == ["prefill"] * 4 + ["decode"] * 4
    assert all(given.mask_bits is None for _, given in calls)
    if RELEASE < (5, 24):  # a full layer reads the whole pool, and no copy of its 41 tokens
        assert len(calls[-1][1].key) > 41


def test_other_models_are_left_to_transformers(bench, calls):
    generate(bench.pair("llama", attention="sdpa")[0])
    assert not calls


@pytest.mark.slow
def test_padded_steps(bench):
    """Graphs and compilation both pad a step with tokens and requests that do not exist."""
    uncompiled = transformers.CompileConfig(backend="eager", mode=None)
    with torch.compiler.set_stance("force_eager"):
        model_suite.test_continuous_batching(bench, "gemma2", varlen_compile_config=uncompiled)


@pytest.mark.parametrize(
    ("layer_types", "window"), [(None, 2), (["sliding_attention"], 2), (["full_attention"], 5)]
)
def test_a_window_that_is_not_passed_comes_from_the_configuration(calls, layer_types, window):
    tensors = heads(1)
    got = attend_layer(module(sliding_window=2, layer_types=layer_types), *tensors, **STEP)
    check(got, *tensors, torch.ones(5, 5, dtype=torch.bool).tril().triu(1 - window))


@pytest.mark.parametrize(
    ("layer_type", "change", "named"),
    [
        ("full_attention", {"cache": SimpleNamespace()}, "SimpleNamespace of unknown layout"),
        ("full_attention", {"cu_seq_lens_k": {"full_attention": OFFSETS}}, "neither updated"),
        ("full_attention", {"max_length_q": None}, "max_length_q"),
        ("full_attention", {"block_table": torch.zeros(1, 1)}, "block_table"),
        ("full_attention", {"attention_mask": torch.zeros(1, 1, 5, 5)}, "attention_mask"),
        ("full_attention", {"is_causal": False}, "is_causal"),
        ("chunked_attention", {}, "chunked_attention"),
    ],
)
def test_an_unknown_interface_is_refused_by_name(calls, layer_type, change, named):
    with pytest.raises(UnsupportedProblemError, match=named):
        attend_layer(module(layer_types=[layer_type]), *heads(1), **(STEP | change))
    assert not calls
