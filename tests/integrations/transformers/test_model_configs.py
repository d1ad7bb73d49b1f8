"""What `explain` reads from a config.json, against what transformers builds from it."""

import copy
import dataclasses
import json

import pytest

from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._api.explain.model_config import MODEL_TYPES, read_questions

transformers = pytest.importorskip("transformers")

from transformers.models.auto import modeling_auto  # noqa: E402

from tests.integrations.transformers.real_calls import Call, calls_of  # noqa: E402

pytestmark = pytest.mark.slow

KNOWN = [name for name, row in MODEL_TYPES.items() if isinstance(row, dict)]
DEFAULTED = (
    "num_attention_heads", "n_head", "n_heads", "num_key_value_heads", "num_kv_heads",
    "head_dim", "v_head_dim", "hidden_size", "n_embd", "d_model", "attn_logit_softcapping",
    "sliding_window", "use_sliding_window", "attention_window_size", "multi_query",
    "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "index_topk", "local_attention",
)  # fmt: skip
NOT_FIELDS = (
    "aliases",
    "alibi",
    "attn_config",
    "encoder_only",
    "every_layer_slides",
    "global_head_dim",
    "sliding_doubles_kv",
)
# Values that no class has by default, so that one that is ignored or derived shows.
OTHER_SIZES = {
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads"], 12),
    **dict.fromkeys(["hidden_size", "n_embd", "d_model"], 1536),
    **dict.fromkeys(["sliding_window", "attention_window_size", "local_attention"], 77),
    "num_key_value_heads": 6,
    "use_sliding_window": True,
    "max_window_layers": 3,
}
OTHER_MLA_SIZES = {"num_key_value_heads": 12, "kv_lora_rank": 256, "qk_nope_head_dim": 96}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
MROPE = {"head_dim": 128, "rope_parameters": {**ROPE, "partial_rotary_factor": 0.5}}
# What a class cannot be built without, or has no attention without.
NEEDS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 0}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 6},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_moe_text": MROPE,
    "glm4v_text": {"rope_parameters": MROPE["rope_parameters"]},
    "glm_ocr_text": {"head_dim": 64},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 3},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": {**ROPE, "mrope_section": [16] * 4}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "longcat_flash": {"num_layers": 1},
    "mimo_v2_flash": {"sliding_window": 128},  # releases differ on the default
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 4},
    "qwen3_omni_moe_text": {"head_dim": 128, "sliding_window": None},
    "step3p5": {"sliding_window": 512},
}


def defaults_of(name):
    """A row of model_types.json, but for what the class says only in its code."""
    fields = dataclasses.fields(transformers.CONFIG_MAPPING[name])
    row = {f.name: f.default for f in fields if f.name in DEFAULTED and f.default is not None}
    if "kv_lora_rank" in row:
        row = {k: v for k, v in row.items() if k not in ("num_key_value_heads", "head_dim")}
    if row.keys() & {"head_dim", "v_head_dim"}:
        row.pop("hidden_size", None)
    return row


@pytest.fixture
def read(tmp_path):
    def calls(document):
        (tmp_path / "config.json").write_text(json.dumps(document))
        questions = read_questions(tmp_path)
        width = next((asked.head_dim for asked in questions if asked.phase == "mla"), None)
        return {
            Call(
                x.heads,
                x.kv_heads,
                x.head_dim,
                x.head_dim_v or x.head_dim,
                x.window,
                x.soft_cap,
                width,
                bool(width) or not x.non_causal,  # MLA's other call is an engine's own
                x.window_right,
                x.alibi,
            )
            for x in questions
            if x.phase != "mla"
        }

    return calls


def check(read, name, fields):
    """Both the file that transformers saves, and one that has only `fields`."""
    fields = {"num_hidden_layers": 6, **fields, **NEEDS.get(name, {})}
    config = transformers.CONFIG_MAPPING[name].from_dict(copy.deepcopy(fields))
    saved = json.loads(config.to_json_string())
    real = calls_of(config)
    assert real and read(saved) == real
    found = read({"model_type": name, **fields})
    # Without a list of layers, a family that can mix windowed and global ones gets both.
    twins = {x._replace(window=y.window, window_right=y.window_right) for x in real for y in found}
    assert real <= found <= (twins if saved.keys() & {"layer_types", "layers_block_type"} else real)


@pytest.fixture(params=KNOWN)
def family(request):
    if request.param not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    return request.param


def test_the_table_has_the_defaults_of_the_class(family):
    row = {key: value for key, value in MODEL_TYPES[family].items() if key not in NOT_FIELDS}
    assert row | NEEDS.get(family, {}) == defaults_of(family) | NEEDS.get(family, {})


def test_default_sizes(read, family):
    check(read, family, {})


def test_other_sizes(read, family):
    sizes = OTHER_SIZES | (OTHER_MLA_SIZES if "kv_lora_rank" in MODEL_TYPES[family] else {})
    declared = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])}
    check(read, family, {key: value for key, value in sizes.items() if key in declared})


TWO_KINDS = ["sliding_attention", "full_attention"] * 3


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("falcon", {"multi_query": False}),
        ("falcon", {"new_decoder_architecture": True}),
        (
            "falcon",
            {"new_decoder_architecture": True, "num_attention_heads": 32, "num_kv_heads": 8},
        ),
        ("falcon", {"n_embed": 2048, "num_attention_heads": 32}),
        ("bloom", {"n_embed": 1024, "num_attention_heads": 16}),
        ("falcon", {"alibi": True}),
        ("mpt", {"d_model": 7168, "n_heads": 64, "attn_config": {"alibi": True, "clip_qkv": 6.0}}),
        ("mpt", {"hidden_size": 4096, "num_attention_heads": 32}),
        ("gpt_bigcode", {"multi_query": False}),
        ("gemma4_text", {"global_head_dim": 384, "num_global_key_value_heads": 2}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
        ("gemma4_text", {"layer_types": ["sliding_attention"] * 6}),
        ("laguna", {"layer_types": TWO_KINDS, "num_attention_heads_per_layer": [64, 48] * 3}),
        ("step3p5", {"num_attention_groups": 4}),
        (
            "step3p5",
            {"layer_types": TWO_KINDS, "attention_other_setting": {"num_attention_heads": 96}},
        ),
        ("mistral", {"sliding_window": None, "head_dim": 64}),
    ],
)
def test_families_own_keys(read, name, fields):
    check(read, name, fields)


def test_every_other_family_is_refused_or_read_rightly(read):
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    names |= modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
    read_unchecked, refused = [], []
    for name in sorted(names - set(KNOWN)):
        try:
            config = transformers.CONFIG_MAPPING[name]()
        except Exception:  # a few wrap other models, and have no defaults
            continue
        try:
            found = read(json.loads(config.to_json_string()))
        except (InvalidArgumentError, UnsupportedProblemError):
            refused.append(name)
            continue
        text = getattr(config, "text_config", None) or config
        if text.model_type in KNOWN:
            assert found == read(json.loads(text.to_json_string())), name
        else:
            read_unchecked.append(text.model_type)
    assert not read_unchecked and len(refused) > 50
