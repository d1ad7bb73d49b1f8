"""The kinds of attention call that a model makes, read from its Hugging Face config.json.

A config.json may omit whatever its class in transformers defaults, so `model_types.json` holds
those defaults for each family that the tests compare with its class. For a family whose attention
is of another kind, it holds what that is.
"""

import json
import logging
import re
from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cubin_dispatch._api.explain.question import USUAL, Question
from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.settings import MAX_LIST_BYTES

MODEL_TYPES: dict[str, dict[str, Any] | str] = json.loads(
    Path(__file__).with_name("model_types.json").read_bytes()
)

_MAX_LAYERS = 1000
_FULL, _SLIDING = "full_attention", "sliding_attention"
# Engines present each chunk of a chunked layer as a request of its own.
_FULL_KINDS = (_FULL, "attention", "hybrid", "chunked_attention")
_SLIDING_KINDS = (_SLIDING, "hybrid_sliding")
_SPARSE_MLA_KINDS = ("deepseek_sparse_attention", "indexed_attention")
_KINDS_WITHOUT_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe")

# In a family that is not in the table, a key like the first must be one of the second.
_MAY_SHAPE_ATTENTION = re.compile(
    r"head|(^|_)kv|key_value|query_group|window|swa|index_|indexer|sparse_att|compress_|cross_att"
    r"|(layer|block|attn|attention)_(types?|config)"
)
_UNDERSTOOD = re.compile(
    r"num_(attention|key_value)_heads|n_head|(v_|qk_|qk_nope_|qk_rope_|index_)?head_dim"
    r"|kv_lora_rank|index_(topk|n_heads)|(mlp_)?layer_types|layers_block_type|per_layer_config"
    r"|(use_|_)?sliding_window(_pattern)?|max_window_layers|(mamba|ssm|linear)_.*|.*lm_head.*"
)
# transformers' MPT attends like this whatever `attn_config` says, but a checkpoint's code obeys it.
_MPT_ATTENTION = {
    "attn_type": "multihead_attention",
    "alibi": True,
    "prefix_lm": False,
    "sliding_window_size": -1,
    "attn_logit_softcapping": None,
}
_USE_FLAGS = "Describe its layers with explain's other options instead."


@dataclass(frozen=True)
class _Config:
    path: Path
    fields: MutableMapping[str, Any]

    def but(self, changes: dict[str, Any]) -> "_Config":
        return replace(self, fields=ChainMap(changes, self.fields))

    def get(self, name: str, kind: type) -> Any:
        value = self.fields.get(name)
        if value is not None and type(value) is not kind:
            raise InvalidArgumentError(f'{self.path}: "{name}" is not of type {kind.__name__}.')
        return value

    def size(self, *names: str) -> int | None:
        """The first of these that is set."""
        for name in names:
            if (value := self.fields.get(name)) is not None:
                if type(value) is not int or value < 1:
                    raise InvalidArgumentError(f'{self.path}: "{name}" is not a positive integer.')
                return value
        return None

    def required(self, *names: str) -> int:
        if (value := self.size(*names)) is None:
            raise InvalidArgumentError(f'{self.path} has no "{names[0]}". {_USE_FLAGS}')
        return value

    def refusal(self, what: str) -> UnsupportedProblemError:
        return UnsupportedProblemError(
            f"{self.path} has {what[:200]}, which explain does not understand. {_USE_FLAGS}"
        )


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # which may be a pipe
            data = file.read(MAX_LIST_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_LIST_BYTES:
        raise InvalidArgumentError(
            f"{path} is larger than the limit of {MAX_LIST_BYTES:,} bytes. "
            "Give the model's config.json, not its weights."
        )
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path} is not a JSON object: {error}") from None
    if not isinstance(document, dict):
        raise InvalidArgumentError(f"{path} is not a JSON object.")
    return document


def _open(path: Path) -> _Config:
    """The language model's settings, with its family's defaults."""
    document = _read(path)
    config = outer = _Config(path, document)
    if nested := outer.get("text_config", dict):
        dtypes = {name: document.get(name) for name in ("dtype", "torch_dtype")}
        config = _Config(path, dtypes | {k: v for k, v in nested.items() if v or k not in dtypes})
    name = config.get("model_type", str) or outer.get("model_type", str)
    defaults = MODEL_TYPES.get(name, MODEL_TYPES.get(f"{name}_text"))
    if isinstance(defaults, str):
        raise config.refusal(f"the model type {name}, with {defaults}")
    if defaults is None:
        _check_unknown_family(config, name, is_nested=bool(nested))
        return config
    if name == "mpt":
        config = _without_mpt_attention(config)
    aliases = defaults.get("aliases", {})
    return _Config(path, defaults | {aliases.get(k, k): v for k, v in config.fields.items()})


def _without_mpt_attention(config: _Config) -> _Config:
    """Drops `attn_config`, which is refused unless it describes the usual attention."""
    given = config.get("attn_config", dict) or {}
    for key, usual in _MPT_ATTENTION.items():
        if given.get(key, usual) != usual:
            raise config.refusal(f'"{key}": {json.dumps(given[key])} in "attn_config"')
    return config.but({"attn_config": None})


def _check_unknown_family(config: _Config, name: str | None, *, is_nested: bool) -> None:
    config.required("num_attention_heads", "n_head")
    for key, value in config.fields.items():
        if value and _MAY_SHAPE_ATTENTION.search(key) and not _UNDERSTOOD.fullmatch(key):
            raise config.refusal(f"the key {key!r}")
    if name is None:
        return
    # transformers has saved nested configs without the keys that have their defaults.
    needed = ("num_key_value_heads", "head_dim") if is_nested else ("num_key_value_heads",)
    for key in () if config.size("kv_lora_rank") else needed:
        if not config.size(key):
            raise config.refusal(f'no "{key}", and the model type {name!r}')
    logging.getLogger("cubin_dispatch").warning(
        "warning: the model type %r is new to explain, which read its usual keys.", name[:100]
    )


def _window(config: _Config) -> int | None:
    if config.fields.get("encoder_only"):  # ModernBERT counts the keys to both sides
        both_sides = config.size("local_attention")
        return both_sides and both_sides // 2 + 1
    if config.get("use_sliding_window", bool) is False or config.fields.get("sliding_window") == 0:
        return None
    return config.size("sliding_window", "attention_window_size")


def _layers(config: _Config) -> list[tuple[object, _Config]]:
    """Each layer's kind and settings. Without a list of kinds, each kind that there may be."""
    kinds = config.get("layer_types", list) or config.get("layers_block_type", list)
    overrides = config.get("per_layer_config", dict) or {}
    heads = config.get("num_attention_heads_per_layer", list) or []
    if not kinds and (overrides or heads):
        raise config.refusal('settings for each layer but no "layer_types"')
    if config.fields.get("every_layer_slides") and _SLIDING not in (kinds or ()):
        kinds = [_SLIDING if kind == _FULL else kind for kind in kinds or [_FULL]]
    elif not kinds:
        kinds = [_FULL, _SLIDING] if _window(config) else [_FULL]
    elif "global_head_dim" in config.fields:  # Gemma 4 ends with a global layer, whatever is listed
        kinds = [*kinds[:-1], _FULL]
    if len(kinds) > _MAX_LAYERS:
        raise config.refusal(f"more than {_MAX_LAYERS:,} layers")
    changes: list[dict[str, Any]] = [{"num_attention_heads": n} for n in heads[: len(kinds)]]
    changes += [{} for _ in kinds[len(heads) :]]
    for number in overrides:
        if not (re.fullmatch("[0-9]{1,9}", number) and int(number) < len(kinds)):
            raise config.refusal(f'the layer {number!r} in "per_layer_config"')
        changes[int(number)] |= _Config(config.path, overrides).get(number, dict) or {}
    return [(kind, config.but(change)) for kind, change in zip(kinds, changes, strict=True)]


def _kv_heads(layer: _Config, heads: int, *, is_sliding: bool) -> int:
    if layer.get("new_decoder_architecture", bool):  # Falcon
        return layer.size("num_kv_heads") or heads
    if layer.get("multi_query", bool):
        return 1
    if nested := layer.get("attn_config", dict):  # DBRX
        return _Config(layer.path, nested).size("kv_n_heads") or 1
    kv_heads = layer.size("num_key_value_heads") or heads
    return 2 * kv_heads if is_sliding and layer.fields.get("sliding_doubles_kv") else kv_heads


def _apply_keys_of_kind(layer: _Config, *, is_sliding: bool) -> _Config:
    """Step 3.5's and Gemma 4's own keys, for which newer files have `per_layer_config`."""
    if "per_layer_config" in layer.fields:
        return layer
    if is_sliding:
        other = _Config(layer.path, layer.get("attention_other_setting", dict) or {})
        heads = layer.size("num_sliding_attention_heads") or other.size("num_attention_heads")
        return layer.but({"num_attention_heads": heads}) if heads else layer
    if "global_head_dim" not in layer.fields:
        return layer
    kv_heads = layer.get("attention_k_eq_v", bool) and layer.size("num_global_key_value_heads")
    layer = layer.but({"head_dim": layer.required("global_head_dim")})
    return layer.but({"num_key_value_heads": kv_heads}) if kv_heads else layer


def _mla_questions(layer: _Config, common: dict[str, Any]) -> list[Question]:
    latent, rope = layer.required("kv_lora_rank"), layer.fields.get("qk_rope_head_dim")
    rope = 0 if rope == 0 else layer.required("qk_rope_head_dim")
    decode = replace(USUAL["mla"], **common, head_dim=latent + rope, head_dim_v=latent)
    prefill = replace(
        USUAL["ragged"],
        **common,
        kv_heads=common["heads"],
        head_dim=layer.required("qk_nope_head_dim") + rope,
        head_dim_v=layer.size("v_head_dim") or layer.required("hidden_size") // common["heads"],
    )
    sparse = [replace(decode, top_k=top_k)] if (top_k := layer.size("index_topk")) else []
    # Engines attend over a cached prefix apart from the new tokens, and merge.
    return [decode, *sparse, prefill, replace(prefill, non_causal=True)]


def _encoder_question(layer: _Config, common: dict[str, Any]) -> Question:
    if layer.get("is_decoder", bool):
        raise layer.refusal('"is_decoder": true')
    if (positions := layer.get("position_embedding_type", str)) not in (None, "absolute"):
        raise layer.refusal(f'"position_embedding_type": {json.dumps(positions)}')
    window_right = common["window"] and common["window"] - 1
    return replace(USUAL["ragged"], **common, non_causal=True, window_right=window_right)


def _questions_of(kind: object, layer: _Config) -> list[Question]:
    is_mla, is_sliding = bool(layer.size("kv_lora_rank")), kind in _SLIDING_KINDS
    if kind not in _FULL_KINDS + (_SPARSE_MLA_KINDS if is_mla else _SLIDING_KINDS):
        raise layer.refusal(f"a layer of the kind {kind!r}")
    for key in ("use_bidirectional_attention", "add_cross_attention", "skip"):
        if layer.fields.get(key) and layer.fields[key] != "vision":  # where text is causal
            raise layer.refusal(f'"{key}": {json.dumps(layer.fields[key])}')
    if layer.fields.get("is_causal") is False:
        raise layer.refusal('"is_causal": false')
    layer = _apply_keys_of_kind(layer, is_sliding=is_sliding)
    heads = layer.required("num_attention_heads", "n_head", "n_heads")
    is_fp16 = "float16" in (layer.fields.get("dtype"), layer.fields.get("torch_dtype"))
    common: dict[str, Any] = {
        "heads": heads,
        "dtype": "fp16" if is_fp16 else "bf16",
        "alibi": bool(layer.get("alibi", bool)),
    }
    if is_mla:
        return _mla_questions(layer, common)
    common |= {
        "kv_heads": _kv_heads(layer, heads, is_sliding=is_sliding),
        "head_dim": layer.size("head_dim")
        or layer.required("hidden_size", "n_embd", "d_model") // heads,
        "head_dim_v": layer.size("v_head_dim"),
        "window": _window(layer) if is_sliding else None,
        "soft_cap": layer.fields.get("attn_logit_softcapping"),
    }
    if layer.fields.get("encoder_only"):
        return [_encoder_question(layer, common)]
    return [replace(USUAL[phase], **common) for phase in ("decode", "prefill")]


def read_questions(path: Path) -> list[Question]:
    config = _open(path / "config.json" if path.is_dir() else path)
    questions = [
        question
        for kind, layer in _layers(config)
        if kind not in _KINDS_WITHOUT_ATTENTION
        for question in _questions_of(kind, layer)
    ]
    if not questions:
        raise UnsupportedProblemError(f"{config.path} lists no layer that has attention.")
    return sorted(questions, key=lambda asked: asked.phase not in ("decode", "mla"))
