"""Compares each back end's logprobs in vLLM with those of transformers in float32.

python -m tools.vllm.logprobs [CASE ...] [--model NAME_OR_FOLDER] [--json FILE]
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

from tools.vllm import answers, engine, models, reference
from tools.vllm.cases import CASES, REAL, Case

Row = dict[str, Any]

_SMALL_ENGINE = {
    "max_model_len": 4096,
    "max_num_seqs": answers.CROWD,
    "max_num_batched_tokens": 192,  # so that chunks of prompts share steps with decodes
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.05,
    "compilation_config": {"max_prefill_cudagraph_capture_tokens": 192},
}
PEERS = ("default", "triton")
_CACHE_SCALES = {"_q_scale": 0.02, "_k_scale": 0.05, "_v_scale": 0.03}
_WRONG_SCALE = 1.1
_ALLOWANCE = 1.5  # over the worse peer's error
_CONTROL_MARGIN = 1.4  # of the wrong scale's error over ours


def _merged(first: dict[str, Any], *others: dict[str, Any]) -> dict[str, Any]:
    options = dict(first)
    for name, value in (item for other in others for item in other.items()):
        options[name] = options.get(name, {}) | value if isinstance(value, dict) else value
    return options


def _load_with_cache_scales() -> None:
    """Without a quantised checkpoint they are 1, and a back end could ignore them unseen.

    They must be set before any graph is captured, since vLLM leaves out a scale of 1.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load = BaseModelLoader.load_model

    def load_and_scale(*args: Any, **kwargs: Any) -> Any:
        model = load(*args, **kwargs)
        for layer, (name, scale) in itertools.product(model.modules(), _CACHE_SCALES.items()):
            if hasattr(layer, name):
                getattr(layer, name).fill_(scale)
                setattr(layer, f"{name}_float", scale)
        return model

    BaseModelLoader.load_model = load_and_scale


def _has_fused(worker: Any) -> bool:
    from vllm.compilation.passes.vllm_inductor_pass import get_match_table

    return bool(get_match_table().get("attn_quant_fusion"))


def _ask(case: Case, model: str, options: dict[str, Any]) -> tuple[list[answers.Answer], Row]:
    most_tokens = options["max_model_len"]
    if case.is_served:
        with engine.serve(model, **options) as url:
            return answers.converse(partial(answers.from_server, url), most_tokens), {}
    if options.get("kv_cache_dtype") == "fp8":
        _load_with_cache_scales()
    llm = engine.start(model, **options)
    row = {"engine": llm.collective_rpc(engine.describe)[0]}
    if options.get("runner") == "pooling":
        return answers.label_tokens(llm, most_tokens), row
    reloads = options.get("load_format") == "dummy"
    if options.get("enable_sleep_mode"):
        llm.sleep(level=2 if reloads else 1)
        llm.wake_up()
    if reloads:
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        llm.collective_rpc("reload_weights")
    given = answers.converse(partial(answers.from_llm, llm), most_tokens)
    if case.is_invariant:
        row["bitwise"] = answers.prefills_as_it_decoded(llm, given)
    if case.has_fp8_output and case.features:
        row["fused"] = llm.collective_rpc(_has_fused)[0]
    return given, row


def measure(case: Case, model: str, backend: str, more: dict[str, Any]) -> Row:
    """Needs a process of its own."""
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(case.is_invariant))
    chosen = engine.arguments(backend, case.model_type)
    options = _merged(_SMALL_ENGINE, chosen, case.options, case.features, more)
    if drafting := options.get("speculative_config"):
        options["speculative_config"] = drafting | {"model": model}
    with tempfile.TemporaryDirectory() as quantised:
        if case.has_fp8_output:
            os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"  # or a fusion would not be counted
            models.quantise(Path(model), Path(quantised))
        given, row = _ask(case, quantised if case.has_fp8_output else model, options)
    # Batch invariance replaces torch's GPU kernels with some that round float32 to TF32.
    error_of = partial(reference.error_of, given, model, on_cpu=case.is_invariant)
    row["error"] = error_of()
    if backend == "ours":
        row["wrong scale"] = error_of(scale_error=_WRONG_SCALE)
    return row


def passes(row: Row) -> bool:
    """The control must stand out, or the comparison is too coarse to show anything."""
    ours, peers = row["ours"], [row[x]["error"] for x in PEERS if "error" in row.get(x, {})]
    return (
        bool(peers)
        and "error" in ours
        and ours["error"] <= min(_ALLOWANCE * max(peers), ours["wrong scale"] / _CONTROL_MARGIN)
        and ours.get("bitwise", True)
        and ours.get("fused", True)
    )


def _outcome(job: Future[Row]) -> Row:
    failure = job.exception()
    return job.result() if failure is None else {"failure": repr(failure)}


def _show_failure(label: str, job: Future[Row]) -> None:
    if (failure := job.exception()) is not None:
        print(f"{label} failed:", *traceback.format_exception(failure), file=sys.stderr, flush=True)


def compare(
    cases: dict[str, Case], real_model: str | None, jobs: int, more: dict[str, Any]
) -> Iterator[Row]:
    """Yields each case's row as soon as its engines have finished."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        for model_type in {case.model_type for case in cases.values()} - {REAL}:
            models.save(model_type, Path(folder, model_type))
        started: dict[str, Future[Row]] = {}

        def job_of(name: str, backend: str) -> Future[Row]:
            case = cases[name] if backend == "ours" else cases[name].for_peers()
            if (key := repr((case, backend))) not in started:
                model = real_model if case.model_type == REAL else f"{folder}/{case.model_type}"
                started[key] = pool.submit(
                    engine.in_a_new_process, measure, case, model, backend, more
                )
                started[key].add_done_callback(partial(_show_failure, f"{name} with {backend}"))
            return started[key]

        waiting: dict[str, dict[str, Future[Row]]] = {name: {} for name in cases}
        for backend, name in itertools.product(engine.BACKENDS, cases):
            if engine.takes(backend, cases[name].model_type):
                waiting[name][backend] = job_of(name, backend)
        for _ in as_completed(started.values()):
            for name in [x for x, own in waiting.items() if all(y.done() for y in own.values())]:
                row = {backend: _outcome(job) for backend, job in waiting.pop(name).items()}
                yield {"case": name, "passes": passes(row), **row}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--model", help="a dense model, for the case real-weights")
    parser.add_argument("--jobs", type=int, default=4, help="engines that run side by side")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments, as JSON")
    parser.add_argument("--json", type=Path, metavar="FILE", help="for tools.vllm.report")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    possible = [name for name, case in CASES.items() if args.model or case.model_type != REAL]
    if needy := set(args.cases) - set(possible):
        parser.error(f"the case {min(needy)} needs --model")

    rows, cases = [], {name: CASES[name] for name in args.cases or possible}
    for row in compare(cases, args.model, args.jobs, args.engine):
        print(json.dumps(row), flush=True)
        rows.append(row)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    return int(not all(row["passes"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
