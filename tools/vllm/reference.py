"""Measures an engine's logprobs against those of transformers in float32."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from tools.vllm import models
from tools.vllm.answers import SAMPLES_A_SECOND, Answer, sound_of

_CHUNK = 512  # tokens at a time, since eager attention holds every score
_SHARED_STEP = 128  # prompts reuse one another's caches in steps of this many tokens


def _load(folder: str, scale_error: float) -> Any:
    auto_class = models.auto_class(transformers.AutoConfig.from_pretrained(folder).model_type)
    model = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for path, module in model.named_modules():
        if model.config.is_encoder_decoder and not path.endswith("encoder_attn"):
            continue  # the control is for cross-attention
        for name in {"scaling", "inv_norm_factor"} & vars(module).keys():
            setattr(module, name, getattr(module, name) * scale_error)
        if hasattr(module, "Wqkv"):  # ModernBERT keeps no scale, but its queries come first
            module.Wqkv.weight[: model.config.hidden_size] *= scale_error
    return model


def _after_listening(model: Any, prompt: list[int], tokens: tuple[int, ...]) -> Tensor:
    features = transformers.WhisperFeatureExtractor()(
        sound_of(prompt), sampling_rate=SAMPLES_A_SECOND, return_tensors="pt"
    )
    written = torch.tensor([tokens], device=model.device)
    return model(**features.to(model.device), decoder_input_ids=written).logits[0]


def _follower(model: Any) -> Callable[[Answer], Tensor]:
    """The function gives the logits at each of an answer's steps."""

    def run(tokens: tuple[int, ...], start: int) -> Any:
        cache = copy.deepcopy(cache_of(tokens[:start])) if start else None
        rest = torch.tensor([tokens[start:]], device=model.device)
        return model(rest, past_key_values=cache, use_cache=True)

    @functools.cache
    def cache_of(prefix: tuple[int, ...]) -> Any:
        return run(prefix, (len(prefix) - 1) // _CHUNK * _CHUNK).past_key_values

    def logits(answer: Answer) -> Tensor:
        if not answer.generated:  # an encoder's
            return model(torch.tensor([answer.prompt], device=model.device)).logits[0]
        tokens = (*answer.prompt, *answer.generated[:-1])
        if model.config.is_encoder_decoder:
            return _after_listening(model, answer.prompt, tokens)[-len(answer.generated) :]
        start = (len(answer.prompt) - 1) // _SHARED_STEP * _SHARED_STEP
        return run(tokens, start).logits[0, -len(answer.generated) :]

    return logits


@torch.no_grad()
def error_of(answers: list[Answer], folder: str, on_cpu: bool, scale_error: float = 1.0) -> float:
    """The root mean square over all logprobs. transformers follows the engine's tokens."""
    device = "cpu" if on_cpu or not torch.cuda.is_available() else "cuda"
    logits, errors = _follower(_load(folder, scale_error).to(device)), []
    for answer in answers:
        steps = logits(answer).log_softmax(-1).tolist()
        for step, right in zip(answer.logprobs, steps, strict=True):
            errors += [logprob - right[token] for token, logprob in step.items()]
    return torch.tensor(errors).square().mean().sqrt().item()
