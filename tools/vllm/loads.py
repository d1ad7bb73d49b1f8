"""The loads that are timed, and the clients that put them on an engine."""

import itertools
import random
import statistics
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_TOKEN_IDS = range(3, 512)
_request_ids = map("timed-{}".format, itertools.count())


class Load(NamedTuple):
    """Each client sends its next request when the last is answered."""

    clients: int
    requests: int  # from each
    tokens_in: tuple[int, int]  # the least and the most, after any cached ones
    tokens_out: tuple[int, int]
    shared: int = 0  # tokens that all requests begin with
    history: int = 0  # tokens that each client has cached, and then keeps adding to


LOADS = {
    "uniform": Load(128, 1, (128, 128), (256, 256)),
    "mixed": Load(48, 2, (100, 2500), (64, 256)),
    "chat": Load(48, 3, (20, 300), (64, 256)),
    "long-turns": Load(8, 3, (50, 400), (32, 128), history=32768),
    "shared-prefix": Load(64, 1, (32, 32), (256, 256), shared=8192),
}
# Steps of every size, so that vLLM compiles no Triton kernel while it is timed.
WARM_UP = Load(128, 1, (1, 200), (1, 40))


@dataclass
class _Client:
    draw: random.Random  # its own, so that every back end gets the same requests in any order
    context: list[int]
    requests_left: int
    last_heard: float = 0.0
    tokens_heard: int = 0


@dataclass
class _Waits:
    to_first: list[float] = field(default_factory=list)
    between: list[float] = field(default_factory=list)


def _percentiles_ms(seconds: list[float]) -> dict[str, float]:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"median": 1e3 * cuts[49], "p99": 1e3 * cuts[98]}


def _sampling(tokens: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def _serve(engine: Any, load: Load, clients: list[_Client], waits: _Waits) -> int:
    """Returns the number of output tokens."""
    waiting, tokens = {}, 0

    def send(client: _Client) -> None:
        turn = client.draw.choices(_TOKEN_IDS, k=client.draw.randint(*load.tokens_in))
        how = _sampling(client.draw.randint(*load.tokens_out))
        waiting[name := next(_request_ids)] = client
        client.requests_left -= 1
        client.last_heard, client.tokens_heard = time.perf_counter(), 0
        engine.add_request(name, {"prompt_token_ids": client.context + turn}, how)

    for client in clients:
        send(client)
    while waiting:
        for result in engine.step():
            client, now = waiting[result.request_id], time.perf_counter()
            generated = result.outputs[0].token_ids
            wait = now - client.last_heard
            (waits.between if client.tokens_heard else waits.to_first).append(wait)
            tokens += len(generated) - client.tokens_heard
            client.last_heard, client.tokens_heard = now, len(generated)
            if result.finished:
                del waiting[result.request_id]
                if load.history:
                    client.context = [*result.prompt_token_ids, *generated]
                if client.requests_left:
                    send(client)
    return tokens


def run(llm: Any, load: Load, repeats: int) -> dict[str, Any]:
    """The cached tokens are prefilled once, untimed. Each repeat draws other requests."""
    draw = random.Random(0)
    shared = draw.choices(_TOKEN_IDS, k=load.shared)
    contexts = [shared + draw.choices(_TOKEN_IDS, k=load.history) for _ in range(load.clients)]
    llm.reset_prefix_cache()
    if cached := [{"prompt_token_ids": list(x)} for x in set(map(tuple, contexts)) if x]:
        llm.generate(cached, _sampling(1), use_tqdm=False)

    tokens, seconds, waits = [], [], _Waits()
    for _ in range(repeats):
        clients = [_Client(random.Random(draw.random()), x, load.requests) for x in contexts]
        start = time.perf_counter()
        tokens.append(_serve(llm.llm_engine, load, clients, waits))
        seconds.append(time.perf_counter() - start)
    return {
        "tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": sum(tokens) / sum(seconds),
        "ms_to_first_token": _percentiles_ms(waits.to_first),
        "ms_between_tokens": _percentiles_ms(waits.between),
    }
