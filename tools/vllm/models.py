"""Two-layer models with real models' heads, and what transformers makes of them in float32."""

from pathlib import Path
from typing import Any

import torch
import transformers

from tools.vllm.answers import Answer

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
        **{"global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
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
    "deepseek_v3": {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 128,
        "first_k_dense_replace": 2,
    },
}


def save(model_type: str, folder: Path) -> None:
    """The usual initial weights are so small that attention would be uniform, and prove nothing."""
    config = transformers.AutoConfig.for_model(model_type, **_SMALL | SHAPES[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    for name, weights in model.named_parameters():
        if name.endswith("sinks"):
            weights.data.normal_(3, 1, generator=generator)
        elif model_type == "gemma4_text" and name.endswith("k_norm.weight"):
            weights.data.fill_(2 * len(weights) ** -0.5)  # nothing else scales its logits
        elif weights.ndim > 1 and "bias" not in name:
            weights.data.normal_(0, 1.3 / weights.shape[1] ** 0.5, generator=generator)
    if config.tie_word_embeddings:  # or else the model would only repeat its last token
        model.get_input_embeddings().weight.data /= 4
    model.save_pretrained(folder)


@torch.no_grad()
def error_of(answers: list[Answer], model: str, scale_error: float = 1.0) -> float:
    """The root mean square over all logprobs. transformers follows the engine's tokens."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    for module in reference.modules():
        for name in {"scaling", "inv_norm_factor"} & vars(module).keys():
            setattr(module, name, getattr(module, name) * scale_error)
    errors = []
    for prompt, generated, logprobs in answers:
        logits = reference(torch.tensor([prompt + generated[:-1]])).logits[0, len(prompt) - 1 :]
        for step, right in zip(logprobs, logits.log_softmax(-1), strict=True):
            errors += [logprob - right[token].item() for token, logprob in step.items()]
    return torch.tensor(errors).square().mean().sqrt().item()
