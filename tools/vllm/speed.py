"""Times vLLM with our back end and with its default, on a Llama-3-8B shape with random weights.

python -m tools.vllm.speed [LOAD ...] [--json FILE]
"""

import argparse
import contextlib
import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, as_completed
from pathlib import Path
from typing import Any

from tools.vllm import engine, loads
from tools.vllm.loads import LOADS, Load

_LLAMA_3_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 36864,
}
_ENGINE = {
    "load_format": "dummy",
    "worker_cls": "tools.vllm.timed_worker.Worker",
    "enable_sleep_mode": True,
    "gpu_memory_utilization": 0.2,  # only what must be free at the start
    "kv_cache_memory_bytes": 35 << 30,
    "max_num_batched_tokens": 8192,  # as in `vllm serve`
    "max_num_seqs": 256,
}

_llm: Any = None  # in an engine's process


def _release_cache() -> None:
    core = _llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests() or core.batch_queue:  # steps that follow the last answer
        _llm.llm_engine.step()
    _llm.sleep(level=0)
    _llm.release_kv_cache_memory()


def _start(model: str, backend: str, more: dict[str, Any]) -> dict[str, str]:
    global _llm
    _llm = engine.start(model, **_ENGINE | engine.arguments(backend, "llama") | more)
    loads.run(_llm, loads.WARM_UP, repeats=1)
    _release_cache()
    _llm.collective_rpc("let_the_next_start")
    return _llm.collective_rpc(engine.describe)[0]


def _take_turn(load: Load, repeats: int) -> dict[str, Any]:
    _llm.wake_up(tags=["kv_cache"])
    figures = loads.run(_llm, load, repeats)
    _release_cache()
    return figures


@contextlib.contextmanager
def started(more: dict[str, Any]) -> Iterator[tuple[dict[str, Executor], dict[str, Any]]]:
    """Yields each engine's process and description. Between turns it holds no KV cache."""
    pools: dict[str, Executor] = {x: engine.new_process() for x in ("ours", "default")}
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(_LLAMA_3_8B))
        try:
            jobs = {pool.submit(_start, model, name, more): name for name, pool in pools.items()}
            yield pools, {jobs[job]: job.result() for job in as_completed(jobs)}
        finally:
            for process in multiprocessing.active_children():  # one may wait for one that failed
                process.kill()


def compare(
    pools: dict[str, Executor], chosen: dict[str, Load], repeats: int
) -> Iterator[dict[str, Any]]:
    order = list(pools)
    for name, load in chosen.items():
        row = {x: pools[x].submit(_take_turn, load, repeats).result() for x in order}
        speedup = row["ours"]["tokens_per_second"] / row["default"]["tokens_per_second"]
        yield {"load": name, "speedup": speedup, **row}
        order.reverse()  # so that neither always has the cooler GPU


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=", ".join(LOADS))
    parser.add_argument("--repeats", type=int, default=2, choices=range(1, 10), metavar="N")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments, as JSON")
    parser.add_argument("--json", type=Path, metavar="FILE", help="for tools.vllm.report")
    args = parser.parse_args()
    if unknown := set(args.loads) - LOADS.keys():
        parser.error(f"there is no load {min(unknown)!r}; choose from {', '.join(LOADS)}")

    rows = []
    with started(args.engine) as (pools, engines):
        for row in compare(pools, {x: LOADS[x] for x in args.loads or LOADS}, args.repeats):
            print(json.dumps(row), flush=True)
            rows.append(row)
            if args.json:
                args.json.write_text(json.dumps({"engines": engines, "loads": rows}, indent=1))


if __name__ == "__main__":
    main()
