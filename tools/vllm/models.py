"""Two-layer models with real models' heads and random weights."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

_SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOW = 48  # shorter than the prompts
_MLA = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "first_k_dense_replace": 2,
}
_FP8_WEIGHT_SCALE, _FP8_INPUT_SCALE = 2**-9, 0.02


def _heads(heads: int, kv_heads: int, head_dim: int) -> dict[str, int]:
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


SHAPES: dict[str, dict[str, Any]] = {
    "llama": _heads(8, 2, 128),
    "qwen3": _heads(4, 1, 128),
    "gemma2": {
        **_heads(4, 2, 256),
        "sliding_window": _WINDOW,
        "attn_logit_softcapping": 5.0,  # low enough to matter
        "tie_word_embeddings": True,  # vLLM's Gemma has no other form
    },
    "gemma4_text": {
        **_heads(8, 2, 256),
        "global_head_dim": 512,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": _WINDOW,
        "hidden_size_per_layer_input": 0,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        **_heads(8, 1, 64),
        "sliding_window": _WINDOW,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,  # all of them, so that no rounding changes the routing
    },
    "bloom": {"hidden_size": 6 * 72, "n_head": 6, "tie_word_embeddings": True},
    "deepseek_v3": _MLA,
    "deepseek_v32": _MLA,
    "modernbert": {
        "num_attention_heads": 4,
        "local_attention": _WINDOW,
        "num_labels": 8,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
    "whisper": {
        **{f"{part}_attention_heads": 4 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 256 for part in ("encoder", "decoder")},
        "decoder_layers": 2,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
        "tie_word_embeddings": True,
    },
}


def auto_class(model_type: str) -> Any:
    task = {"modernbert": "TokenClassification", "whisper": "SpeechSeq2Seq"}
    return getattr(transformers, f"AutoModelFor{task.get(model_type, 'CausalLM')}")


def _save_whisper_processor(folder: Path) -> None:
    vocabulary = {str(token): token for token in range(_SMALL["vocab_size"] - 2)}
    vocabulary |= {"<|endoftext|>": len(vocabulary), "<|startoftranscript|>": len(vocabulary) + 1}
    tokenizer = transformers.WhisperTokenizer(vocabulary, merges=[])
    features = transformers.WhisperFeatureExtractor()
    transformers.WhisperProcessor(features, tokenizer).save_pretrained(folder)


def save(model_type: str, folder: Path) -> None:
    """The usual initial weights are so small that attention would be uniform, and prove nothing."""
    config = transformers.AutoConfig.for_model(model_type, **_SMALL | SHAPES[model_type])
    model = auto_class(model_type).from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    for name, weights in model.named_parameters():
        if name.endswith("sinks"):
            weights.data.normal_(3, 1, generator=generator)
        elif model_type == "gemma4_text" and name.endswith("k_norm.weight"):
            weights.data.fill_(2 * len(weights) ** -0.5)  # nothing else scales its logits
        elif weights.ndim > 1 and "bias" not in name:
            weights.data.normal_(0, 1.3 / weights.shape[1] ** 0.5, generator=generator)
        if name.endswith("encoder_attn.q_proj.weight"):  # to pick among 1,500 similar keys
            weights.data *= 3
        if name.endswith("o_proj.weight"):  # so that `quantise` loses nothing
            weights.data = _to_fp8(weights.data).to(weights.dtype) * _FP8_WEIGHT_SCALE
    if config.tie_word_embeddings:  # or else the model would only repeat its last token
        model.get_input_embeddings().weight.data /= 4
    model.save_pretrained(folder)
    if model_type == "whisper":
        _save_whisper_processor(folder)


def _to_fp8(weights: torch.Tensor) -> torch.Tensor:
    return (weights / _FP8_WEIGHT_SCALE).to(torch.float8_e4m3fn)


def quantise(model: Path, folder: Path) -> None:
    """Copies a model, with the layer after attention in FP8, and a static scale for its input."""
    tensors, kept = safetensors.torch.load_file(model / "model.safetensors"), []
    for name, weights in list(tensors.items()):
        if (layer := name.removesuffix(".weight")).endswith("o_proj"):
            tensors[name] = _to_fp8(weights)
            tensors[f"{layer}.weight_scale"] = torch.tensor(_FP8_WEIGHT_SCALE)
            tensors[f"{layer}.input_scale"] = torch.tensor(_FP8_INPUT_SCALE)
        else:
            kept.append(layer)
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": kept}
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
