"""`explain` from Python, for Hopper. tests/selectors/trtllm/ has Blackwell and the command."""

import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError, explain
from cubin_dispatch._api.explain.model_config import read_questions

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "config.json"

    def write(document, encoding="utf-8"):
        path.write_text(json.dumps(document), encoding)
        return path

    return write


def decode_shapes(result):
    decodes = [each.settings for each in result.calls if each.settings["phase"] == "decode"]
    return [(x["heads"], x["kv_heads"], x["head_dim"], x["window"]) for x in decodes]


def test_one_call_and_its_lock(tmp_path):
    result = explain("sm_90", kv_dtype="e4m3", head_dim=64)
    ((launch,),) = (each.launches for each in result.calls)
    assert result and not result.remedies and launch.kernel.startswith("decode_e4m3_d64")
    result.write_lock(lock := tmp_path / "hopper.lock")
    (bundle,) = json.loads(lock.read_text())["bundles"]
    assert bundle["name"] == "hopper-fmha" and f"{launch.kernel}.cubin" in bundle["files"]


def test_gemma_4_gets_kernels_for_both_kinds_of_layer(config):
    gemma = {"model_type": "gemma4", "text_config": {"model_type": "gemma4_text"}}
    result = explain("sm_90", config=config(gemma))
    assert decode_shapes(result) == [(8, 4, 512, None), (8, 4, 256, 512)]
    kernels = {launch.kernel for call in result.calls for launch in call.launches}
    assert result and {"decode_bf16_d512_q8", "prefill_bf16_bf16_d512_v512"} <= kernels


def test_a_model_that_lacks_a_kernel_gets_no_lock(config, tmp_path):
    result = explain("sm_90", config=config({"model_type": "gemma4_text", "global_head_dim": 576}))
    assert not result and not result.remedies
    with pytest.raises(UnsupportedProblemError, match=r"2 of 4 calls have no kernel.*576"):
        result.write_lock(tmp_path / "gemma.lock")
    assert not os.listdir(tmp_path)


DEEPSEEK = {"model_type": "deepseek_v32"}


def test_a_model_with_fp8_ds_mla_rows_prefills_in_its_own_dtype(config):
    result = explain("sm_90", config=config(DEEPSEEK), kv_dtype="fp8_ds_mla")
    dense, sparse, *prefills = result.calls
    assert result and sparse.settings["top_k"] == 2048
    assert all("_e4m3_scaled_" in call.launches[0].kernel for call in (dense, sparse))
    assert [call.settings["kv_dtype"] for call in prefills] == [None, None]
    assert all(call.launches[0].kernel.startswith("prefill_bf16_bf16") for call in prefills)


@pytest.mark.parametrize(
    ("unfit", "remedy"), [({"dtype": "fp16"}, "fp8_ds_mla"), ({"head_dim": 320}, "e4m3")]
)
def test_the_first_remedy_for_fp8_ds_mla_rows_keeps_a_quantized_cache(unfit, remedy):
    result = explain("sm_90", phase="mla", kv_dtype="fp8_ds_mla", **unfit)
    assert not result
    assert result.remedies[0] == {"dtype": "bf16", "kv_dtype": remedy, "out_dtype": "bf16"}
    assert explain("sm_90", phase="mla", **unfit | result.remedies[0])


@pytest.mark.parametrize("phase", ["decode", "prefill", "ragged"])
def test_fp8_ds_mla_rows_are_for_mla_alone(phase):
    with pytest.raises(InvalidArgumentError, match="fp8_ds_mla goes with the phase mla"):
        explain("sm_90", phase=phase, kv_dtype="fp8_ds_mla")


def test_mla_may_be_non_causal():
    causal, other = (explain("sm_90", phase="mla", q_len=4, non_causal=x) for x in (False, True))
    assert causal and other
    assert [x.calls[0].launches[0].params.window_right for x in (causal, other)] == [0, 1 << 30]


@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "bloom", "n_embed": 512},
        {"model_type": "falcon", "alibi": True},
        {"model_type": "mpt", "attn_config": {"alibi": True, "attn_impl": "triton"}},
    ],
)
def test_a_models_alibi_reaches_its_launches(config, arch, model):
    biased, plain = (explain(arch, config=config(model), alibi=x) for x in (None, False))
    assert biased and [call.settings["alibi"] for call in biased.calls] == [True, True]
    for one, other in zip(biased.calls, plain.calls, strict=True):
        assert (one.launches[0].params.alibi, other.launches[0].params.alibi) == (1, 0)


def test_modernbert_only_prefills_and_sees_to_both_sides(config):
    result = explain("sm_90", config=config({"model_type": "modernbert"}))
    names = ("phase", "non_causal", "window", "window_right")
    masks = [tuple(call.settings[name] for name in names) for call in result.calls]
    assert masks == [("ragged", True, None, None), ("ragged", True, 65, 64)]
    assert result and result.calls[1].launches[0].params.window_right == 64


def test_each_remedy_works():
    result = explain("sm_90", phase="mla", dtype="e4m3", kv_dtype="bf16")
    assert not result and result.remedies
    assert all(explain("sm_90", phase="mla", **remedy) for remedy in result.remedies)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_falcon_has_one_kv_head(config, encoding):
    falcon = {"model_type": "falcon", "num_kv_heads": 71, "multi_query": True}
    assert decode_shapes(explain("sm_90", config=config(falcon, encoding))) == [(71, 1, 64, None)]


def test_a_new_family_is_read_by_the_usual_keys_with_a_warning(config, caplog):
    result = explain("sm_90", config=config({**LLAMA, "model_type": "llama9"}))
    assert decode_shapes(result) == [(32, 8, 128, None)] and "'llama9' is new" in caplog.text


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ({**LLAMA, "layer_types": ["full_attention", "ring_attention"]}, "'ring_attention'"),
        ({**LLAMA, "layer_types": ["indexed_attention"]}, "'indexed_attention'"),
        ({**LLAMA, "layer_types": ["linear_attention"]}, "no layer that has attention"),
        ({**LLAMA, "layer_types": ["full_attention"] * 1001}, "1,000 layers"),
        ({**LLAMA, "model_type": "chatglm", "multi_query_group_num": 2}, "multi_query_group_num"),
        ({**LLAMA, "per_layer_config": {"1": {"head_dim": 64}}}, "layer_types"),
        ({"model_type": "mpnet", "num_attention_heads": 12, "hidden_size": 768}, "'mpnet'"),
        ({"model_type": "bert", "is_decoder": True}, "is_decoder"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "new_vl", "text_config": LLAMA}, '"head_dim"'),
        ({"model_type": "deepseek_v3", "layer_types": ["sliding_attention"]}, "sliding_attention"),
        ({"model_type": "deepseek_v4"}, "compressed sparse attention"),
        ({"model_type": "mpt", "attn_config": {"prefix_lm": True}}, '"prefix_lm": true'),
        ({"model_type": "mpt", "attn_config": {"alibi": False}}, '"alibi": false'),
        ({"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}}, "multiquery"),
        ({"model_type": "mpt", "attn_config": {"sliding_window_size": 512}}, "sliding_window_size"),
        ({"model_type": "llama", "is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(config, document, named):
    with pytest.raises(UnsupportedProblemError, match=named):
        explain("sm_90", config=config(document))


def test_a_huge_config_is_refused_unread_and_a_pipe_is_read(config, tmp_path):
    (weights := tmp_path / "model.safetensors").touch()
    os.truncate(weights, 5 << 30)
    with pytest.raises(InvalidArgumentError, match="larger than the limit"):
        explain("sm_90", config=weights)
    with subprocess.Popen(["cat", config(LLAMA)], stdout=subprocess.PIPE) as cat:
        assert explain("sm_90", config=f"/dev/fd/{cat.stdout.fileno()}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("heads", 0), ("batch", 1.5), ("tensor_parallel", 0), ("sm_count", 0), ("phase", "x")],
        *[("dtype", "nvfp4"), ("non_causal", "yes"), ("soft_cap", -1), ("top_k", 64)],
        *[("alibi", "yes"), ("window_right", 0)],
        *[("config", ""), ("config", LLAMA)],
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(InvalidArgumentError, match=name):
        explain("sm_90", **{name: value})


KEYS = st.sampled_from([
    "text_config", "layer_types", "per_layer_config", "num_attention_heads_per_layer", "head_dim",
    "num_attention_heads", "kv_lora_rank", "sliding_window", "multi_query", "attn_config",
    "attention_other_setting", "global_head_dim", "aliases", "local_attention", "alibi", "0",
])  # fmt: skip
TYPES = st.sampled_from(
    ["gemma4", "falcon", "deepseek_v32", "laguna", "step3p5", "dbrx", "mpt", "modernbert", None, 1]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 64, -1, 1.5, "", "full_attention", "sliding_attention"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.slow
@given(TYPES, st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_config_gives_sizes_or_a_refusal(config, model_type, fields):
    try:
        questions = read_questions(config({"model_type": model_type, **fields}))
    except (InvalidArgumentError, UnsupportedProblemError):
        return
    assert questions and all(type(x.heads) is type(x.head_dim) is int for x in questions)
