"""Compares each back end's logprobs in vLLM with those of transformers in float32.

python -m tools.vllm.logprobs [CASE ...] [--model NAME_OR_FOLDER]
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tools.vllm import answers, engine, models

_SMALL_ENGINE = {
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,  # so that chunks of prompts share steps with decodes
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
}
_FP8 = {"kv_cache_dtype": "fp8"}
_DRAFTS = {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 2}}
_WRONG_SCALE = 1.1
_ALLOWANCE = 1.5  # over the worse peer's error
_CONTROL_MARGIN = 1.4  # of the wrong scale's error over ours


class Case(NamedTuple):
    model_type: str
    options: dict[str, Any] = {}  # noqa: RUF012
    is_invariant: bool = False
    is_served: bool = False


CASES = {
    "llama": Case("llama"),
    "gemma2": Case("gemma2"),
    "gemma4": Case("gemma4_text"),
    "gemma4-fp8-cache": Case("gemma4_text", _FP8),
    "gpt-oss": Case("gpt_oss"),
    "bloom": Case("bloom"),
    "deepseek-v3": Case("deepseek_v3"),
    "fp8-cache": Case("qwen3", _FP8),
    "fp8-mla": Case("deepseek_v3", _FP8),
    "drafts": Case("qwen3", _DRAFTS),
    "full-graphs": Case("qwen3", {"compilation_config": {"cudagraph_mode": "FULL"}}),
    "sleep": Case("qwen3", {"enable_sleep_mode": True}),
    "batch-invariant": Case("qwen3", is_invariant=True),
    "served": Case("qwen3", is_served=True),
}


def _set_cache_scales(worker: Any) -> None:
    """Without a quantised checkpoint they are 1, and a back end could ignore them unseen."""
    for layer in worker.get_model().modules():
        for name, scale in (("q", 0.02), ("k", 0.05), ("v", 0.03)):
            if hasattr(layer, f"_{name}_scale"):
                getattr(layer, f"_{name}_scale").fill_(scale)
                setattr(layer, f"_{name}_scale_float", scale)


def measure(case: Case, model: str, backend: str, more: dict[str, Any]) -> dict[str, Any]:
    """Needs a process of its own."""
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(case.is_invariant))
    chosen = engine.arguments(backend, is_mla=case.model_type == "deepseek_v3")
    options, row = _SMALL_ENGINE | chosen | case.options | more, {}
    if drafting := options.get("speculative_config"):
        options["speculative_config"] = drafting | {"model": model}
    if case.is_served:
        with engine.serve(model, **options) as url:
            given = answers.converse(partial(answers.from_server, url))
    else:
        llm = engine.start(model, **options)
        if "kv_cache_dtype" in options:
            llm.collective_rpc(_set_cache_scales)
        if options.get("enable_sleep_mode"):
            llm.sleep()
            llm.wake_up()
        given = answers.converse(partial(answers.from_llm, llm))
        if case.is_invariant and backend == "ours":
            row["bitwise"] = answers.prefills_as_it_decoded(llm, given)
    row[backend] = models.error_of(given, model)
    if backend == "ours":
        row["wrong scale"] = models.error_of(given, model, _WRONG_SCALE)
    return row


def passes(row: dict[str, Any]) -> bool:
    """The control must stand out, or the comparison is too coarse to show anything."""
    peers = [x for name in ("default", "triton") if isinstance(x := row[name], float)]
    return (
        bool(peers)
        and isinstance(row["ours"], float)
        and row["ours"] <= min(_ALLOWANCE * max(peers), row["wrong scale"] / _CONTROL_MARGIN)
        and row.get("bitwise", True)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--model", help="a dense model with real weights, instead of random ones")
    parser.add_argument("--jobs", type=int, default=4, help="engines that run side by side")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments, as JSON")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    cases = {name: CASES[name] for name in args.cases or (["llama"] if args.model else CASES)}

    rows: dict[str, dict[str, Any]] = {name: {} for name in cases}
    with tempfile.TemporaryDirectory() as folder, engine.processes(args.jobs) as pool:
        for model_type in () if args.model else {case.model_type for case in cases.values()}:
            models.save(model_type, Path(folder, model_type))
        jobs = {}
        for name, case in cases.items():
            model = args.model or f"{folder}/{case.model_type}"
            for backend in engine.BACKENDS:
                jobs[name, backend] = pool.submit(measure, case, model, backend, args.engine)
        for (name, backend), job in jobs.items():
            failure = job.exception()
            rows[name] |= job.result() if failure is None else {backend: repr(failure)}
    for name, row in rows.items():
        print(json.dumps({"case": name, "passes": passes(row), **row}))
    return int(not all(map(passes, rows.values())))


if __name__ == "__main__":
    sys.exit(main())
