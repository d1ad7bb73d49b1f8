"""The attention calls that transformers' own model classes make, on the meta device."""

import re
import sys
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface

RECORDER = "recorder"
# Layers that have no attention, and whose loops are slow or depend on the data.
SKIPPED = ("Experts", "Mixer", "DeltaNet", "DeltaAttention")
SKIPPED_PAIRS = ("LightningAttention", "RecurrentBlock")


class Call(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    window: int | None = None
    soft_cap: float | None = None
    mla_cache_width: int | None = None
    causal: bool = True
    window_right: int | None = None
    alibi: bool = False


def _mask(batch_size, q_length, kv_length, local_size=None, **_):
    mask = torch.empty(batch_size, 1, q_length, kv_length, dtype=torch.bool, device="meta")
    mask.window = local_size
    return mask


def _model_class(config):
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[type(config)]
    name = type(config).__name__.replace("Config", "Model")
    return getattr(transformers, re.sub("Omni(Moe)?", r"\g<0>Thinker", name))


def _has_alibi(model):
    """No call shows it, since a model adds it to the mask or to the logits itself."""
    return getattr(model, "use_alibi", any(name.endswith("alibi_tensor") for name in dir(model)))


def _read_off(model):
    """For the old classes whose attention cannot be replaced."""
    for layer in model.modules():
        if type(layer).__name__.endswith("Attention"):
            names = ("num_heads", "num_attention_heads", "n_heads")
            heads = next(getattr(layer, name) for name in names if hasattr(layer, name))
            kv_heads = getattr(layer, "num_kv_heads", heads)
            yield Call(heads, kv_heads, layer.head_dim, layer.head_dim, alibi=_has_alibi(model))


def calls_of(config):
    calls = set()

    def attention(layer, query, key, value, attention_mask=None, softcap=None, **_):
        causal = getattr(layer, "is_causal", True)
        window, right = getattr(attention_mask, "window", None), None
        if window == getattr(config, "attention_chunk_size", None):
            window = None
        if window and not causal:  # such a mask gives the reach to each side
            window, right = window + 1, window
        latent = getattr(layer, "kv_a_proj_with_mqa", None)
        shapes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        calls.add(Call(*shapes, window, softcap, latent and latent.out_features, causal, right))
        return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]), None

    transformers.AttentionInterface.register(RECORDER, attention)
    AttentionMaskInterface.register(RECORDER, _mask)
    config._attn_implementation, config._experts_implementation = "eager", "eager"
    with torch.device("meta"), torch.no_grad():
        model = _model_class(config)(config).eval()
        source = sys.modules[type(model).__module__]
        if not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
            return set(_read_off(model))
        for layer in model.modules():
            if type(layer).__name__.endswith(SKIPPED):
                layer.forward = lambda hidden_states, *_, **__: hidden_states
            elif type(layer).__name__.endswith(SKIPPED_PAIRS):
                layer.forward = lambda hidden_states, *_, **__: (hidden_states, None)
        config._attn_implementation = RECORDER
        tokens = torch.zeros(1, 2, dtype=torch.long)
        no_mask = {"create_recurrent_attention_mask": lambda **_: None}
        with mock.patch.dict(vars(source), no_mask):
            model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    return {call._replace(alibi=_has_alibi(model)) for call in calls}
