"""Asks an engine for greedy tokens and their logprobs."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import requests

_GREEDY = {"temperature": 0, "logprobs": 5, "ignore_eos": True}
_NEW_TOKENS = 8
_TOKEN_IDS = range(3, 512)
_LONG = 2048  # an engine that takes fewer tokens gets only short prompts
CROWD = 40
SAMPLES_A_SECOND = 16000

Prompts = list[list[int]]


class Answer(NamedTuple):
    prompt: list[int]
    generated: list[int]
    logprobs: list[dict[int, float]]  # of the likeliest tokens, at each step


def sound_of(prompt: list[int]) -> np.ndarray:
    """Noise of changing loudness, for a model that listens to something while it writes."""
    draw = np.random.default_rng(prompt[-1])
    loudness = np.repeat(10 ** draw.uniform(-4, 0, size=300), SAMPLES_A_SECOND // 10)
    return (loudness * draw.normal(size=len(loudness))).astype(np.float32)


def _request(prompt: list[int], with_sound: bool) -> dict[str, Any]:
    if not with_sound:
        return {"prompt_token_ids": prompt}
    sound = {"audio": (sound_of(prompt), SAMPLES_A_SECOND)}
    return {
        "encoder_prompt": {"prompt_token_ids": [0], "multi_modal_data": sound},
        "decoder_prompt": {"prompt_token_ids": prompt},
    }


def from_llm(llm: Any, prompts: Prompts, tokens: int) -> list[Answer]:
    from vllm import SamplingParams

    how = SamplingParams(**_GREEDY, max_tokens=tokens, detokenize=False)
    with_sound = llm.model_config.is_encoder_decoder
    results = llm.generate([_request(x, with_sound) for x in prompts], how, use_tqdm=False)
    return [
        Answer(
            list(result.prompt_token_ids),
            list(result.outputs[0].token_ids),
            [{k: v.logprob for k, v in step.items()} for step in result.outputs[0].logprobs],
        )
        for result in results
    ]


def from_server(url: str, prompts: Prompts, tokens: int) -> list[Answer]:
    def number(token: str) -> int:
        return int(token.removeprefix("token_id:"))

    def ask(prompt: list[int]) -> Answer:
        body = {"prompt": prompt, "max_tokens": tokens, "return_tokens_as_token_ids": True}
        reply = requests.post(f"{url}/v1/completions", json=body | _GREEDY, timeout=300)
        reply.raise_for_status()
        steps = reply.json()["choices"][0]["logprobs"]
        likeliest = [{number(k): v for k, v in step.items()} for step in steps["top_logprobs"]]
        return Answer(prompt, list(map(number, steps["tokens"])), likeliest)

    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(ask, prompts))


def converse(ask: Callable[[Prompts, int], list[Answer]], most_tokens: int) -> list[Answer]:
    """Some prompts, and then a short turn after a few of them, over their cached prefixes.

    Only long ones have their keys split among SMs, and only a crowd has its prefix read once.
    """
    draw = random.Random(0)

    def text(length: int) -> list[int]:
        return draw.choices(_TOKEN_IDS, k=length)

    given = ask([text(length) for length in (5, 150, 33, 1, 70)], _NEW_TOKENS)
    given += ask([x.prompt + x.generated + text(9) for x in given[1:3]], _NEW_TOKENS)
    if most_tokens >= _LONG:
        long = ask([text(length) for length in (700, 20, most_tokens - 128, 1100)], _NEW_TOKENS)
        given += long + ask([x.prompt + x.generated + text(40) for x in long[2:]], _NEW_TOKENS)
        given += ask([long[2].prompt + text(draw.randint(1, 24)) for _ in range(CROWD)], 4)
    return given


def label_tokens(llm: Any, most_tokens: int) -> list[Answer]:
    """An encoder's logprobs are those of each token's labels."""
    draw, lengths = random.Random(0), [5, 150, 33, 1, 70] + [700, 300] * (most_tokens >= _LONG)
    prompts = [{"prompt_token_ids": draw.choices(_TOKEN_IDS, k=length)} for length in lengths]
    results = llm.encode(prompts, pooling_task="token_classify", use_tqdm=False)
    return [
        Answer(x.prompt_token_ids, [], [dict(enumerate(y)) for y in x.outputs.data.log().tolist()])
        for x in results
    ]


def prefills_as_it_decoded(llm: Any, answers: list[Answer]) -> bool:
    llm.reset_prefix_cache()
    again = from_llm(llm, [x.prompt + x.generated[:-1] for x in answers], tokens=1)
    return all(x.logprobs[-1] == y.logprobs[0] for x, y in zip(answers, again, strict=True))
