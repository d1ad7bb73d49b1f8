"""What vLLM finds, and what it is told before it loads a model."""

import importlib.metadata
import pickle
import subprocess
import sys

import pytest
import torch
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from cubin_dispatch import UnsupportedProblemError
from tests.integrations.vllm.layers import configured

DENSE, MLA, SPARSE = "CUBIN_DISPATCH", "CUBIN_DISPATCH_MLA", "CUBIN_DISPATCH_MLA_SPARSE"
LATENT = {"head_size": 576, "use_mla": True}
SCALED = {**LATENT, "use_sparse": True, "kv_cache_dtype": "fp8_ds_mla"}


def output_of(program, **options):
    return subprocess.check_output([sys.executable, "-c", program], **options).split(b"\n")[-2]


def reasons(model_of, backend, capability=(9, 0), heads=16, **asked):
    usual = {
        "head_size": 128,
        "dtype": torch.bfloat16,
        "kv_cache_dtype": "auto",
        "block_size": None,
    }
    asked = AttentionSelectorConfig(**usual | asked)._asdict()
    with configured(model_of("deepseek_v3"), backend, hf_overrides={"num_attention_heads": heads}):
        validate = AttentionBackendEnum[backend].get_class().validate_configuration
        return " ".join(validate(device_capability=DeviceCapability(*capability), **asked))


def test_installing_adds_names_and_loads_nothing_else():
    program = """
import sys, vllm.plugins
from vllm.v1.attention.backends import registry
before = set(registry.AttentionBackendEnum.__members__)
vllm.plugins.load_general_plugins()
ours = [x for x in sys.modules if x.startswith("cubin_dispatch._") and "._core" not in x]
added = registry.AttentionBackendEnum.__members__.keys() - before
print(*sorted(added), *ours, registry._ATTN_OVERRIDES)
"""
    packages = ["cubin_dispatch._integrations", "cubin_dispatch._integrations.vllm"]
    assert output_of(program).decode().split() == [DENSE, MLA, SPARSE, *packages, "{}"]


def test_our_own_functions_do_not_import_vllm():
    program = (
        "import sys, cubin_dispatch as x; x.decode, x.flashinfer; print('vllm' in sys.modules)"
    )
    assert output_of(program) == b"False"


def test_the_choice_reaches_a_process_that_has_loaded_no_plug_in():
    load_general_plugins()
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    assert output_of(program, input=pickle.dumps(AttentionBackendEnum[MLA])) == MLA.encode()


@pytest.mark.parametrize("release", ["0.35.0", "0.37.0rc1", "1.36.0"])
def test_another_release_is_refused_only_once_we_are_chosen(monkeypatch, release):
    from cubin_dispatch._integrations.vllm import register

    monkeypatch.setattr(importlib.metadata, "version", lambda name: release)
    register()
    with pytest.raises(UnsupportedProblemError, match=f"vLLM {release} is installed.* 0.36"):
        AttentionBackendEnum[DENSE].get_class()


def test_a_release_without_such_lists_starts_with_a_warning(monkeypatch, caplog):
    from cubin_dispatch._integrations.vllm import register

    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.mla.prefill.registry", None)
    register()
    assert "written for vLLM 0.36" in caplog.text


@pytest.mark.parametrize(
    ("backend", "asked"),
    [
        (DENSE, {"head_size": 80, "dtype": torch.float16, "block_size": 528}),
        (DENSE, {"has_sink": True, "has_sliding_window": True, "use_batch_invariant": True}),
        (DENSE, {"kv_cache_dtype": "fp8", "use_per_head_quant_scales": True}),
        (DENSE, {"head_size": 72}),
        (DENSE, {"capability": (8, 0), "kv_cache_dtype": "fp8", "has_sink": True}),
        (DENSE, {"capability": (12, 0), "use_mm_prefix": True, "use_batch_invariant": True}),
        (MLA, {**LATENT, "capability": (8, 9)}),
        (MLA, {**LATENT, "capability": (8, 9), "kv_cache_dtype": "fp8", "heads": 128}),
        (DENSE, {"kv_cache_dtype": "fp8_e5m2"}),
        (DENSE, {"use_mm_prefix": True, "has_sliding_window": True}),
        (DENSE, {"use_non_causal": True, "has_sliding_window": True}),
        (DENSE, {"attn_type": "encoder_only", "has_sliding_window": True}),
        (DENSE, {"use_non_causal": True, "use_dcp": True, "use_kv_connector": True}),
        (MLA, {**LATENT, "kv_cache_dtype": "fp8_e4m3", "block_size": 256}),
        (MLA, {**LATENT, "dtype": torch.float16, "use_non_causal": True}),
        (MLA, {**LATENT, "head_size": 512}),
        (SPARSE, SCALED),
        (SPARSE, {**SCALED, "head_size": 512}),
    ],
)
def test_what_the_kernels_take_is_accepted(model_of, backend, asked):
    assert reasons(model_of, backend, **asked) == ""


@pytest.mark.parametrize(
    ("backend", "asked", "named"),
    [
        (DENSE, {"head_size": 576}, "576"),
        (DENSE, {"head_size": 76}, "76"),
        (DENSE, {"head_size": 72, "kv_cache_dtype": "fp8"}, "72"),
        (DENSE, {"dtype": torch.float32}, "dtype"),
        (DENSE, {"kv_cache_dtype": "fp8_per_token_head"}, "kv_cache_dtype"),
        (DENSE, {"capability": (7, 5)}, "sm_75"),
        (DENSE, {"use_rswa": True}, "R-SWA"),
        (DENSE, LATENT, f"needs --attention-backend {MLA}"),
        (MLA, {}, f"needs --attention-backend {DENSE}"),
        (MLA, {**LATENT, "use_sparse": True}, f"needs --attention-backend {SPARSE}"),
        (MLA, {**LATENT, "head_size": 544}, "544"),
        (MLA, {**LATENT, "kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype"),
        (MLA, {**LATENT, "kv_cache_dtype": "fp8_e5m2"}, "e5m2"),
        (MLA, {**LATENT, "use_batch_invariant": True}, "batch invariance"),
        (MLA, {**LATENT, "use_pcp": True}, "PCP"),
        (DENSE, {"capability": (8, 9), "head_size": 512}, "512"),
        (SPARSE, {**LATENT, "capability": (12, 0), "use_sparse": True}, "no sparse MLA"),
        (SPARSE, {**SCALED, "dtype": torch.float16}, "bf16 query"),
    ],
)
def test_anything_else_is_refused_by_name(model_of, backend, asked, named):
    assert named in reasons(model_of, backend, **asked)


def test_blackwell_takes_a_sparse_fp8_cache_only_from_a_bf16_model(model_of, trtllm_bundle):
    """NVIDIA's kernels need an 8-bit query, which gives a bf16 output. Ours are dense only."""
    asked = {**LATENT, "capability": (10, 0), "kv_cache_dtype": "fp8"}
    assert reasons(model_of, MLA, **asked) == ""
    assert reasons(model_of, MLA, **asked, dtype=torch.float16) == ""
    assert reasons(model_of, SPARSE, **asked, use_sparse=True) == ""
    assert "fp16" in reasons(model_of, SPARSE, **asked, use_sparse=True, dtype=torch.float16)


def test_a_number_of_heads_that_nvidias_bundle_lacks_is_refused(model_of, trtllm_bundle):
    asked = {**LATENT, "capability": (10, 0), "use_sparse": True}
    assert reasons(model_of, SPARSE, **asked) == ""
    assert "20/1 heads" in reasons(model_of, SPARSE, heads=20, **asked)
