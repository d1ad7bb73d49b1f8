"""Starts an engine, in this process or as a server, with one of the back ends that are compared."""

import contextlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import requests

_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
_START_SECONDS = 600

_KINDS = {"deepseek_v3": "mla", "deepseek_v32": "sparse"}
BACKENDS: dict[str, dict[str, str | None]] = {
    "ours": {
        "dense": "CUBIN_DISPATCH",
        "mla": "CUBIN_DISPATCH_MLA",
        "sparse": "CUBIN_DISPATCH_MLA_SPARSE",
    },
    "default": {"dense": None, "mla": None, "sparse": None},
    "triton": {"dense": "TRITON_ATTN", "mla": "TRITON_MLA"},
}


def takes(backend: str, model_type: str) -> bool:
    return _KINDS.get(model_type, "dense") in BACKENDS[backend]


def arguments(backend: str, model_type: str) -> dict[str, Any]:
    name = BACKENDS[backend][_KINDS.get(model_type, "dense")]
    chosen = {} if name is None else {"attention_backend": name}
    return {"skip_tokenizer_init": True, "dtype": "bfloat16", **chosen}


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """An engine leaves much behind, and one that crashes must not take the others with it."""
    with new_process() as process:
        return process.submit(function, *args).result()


def start(model: str, **options: Any) -> Any:
    os.environ.update(_PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    return LLM(model, **options)


def describe(worker: Any) -> dict[str, str]:
    """What vLLM settled on, since it falls back to other back ends and graphs by itself."""
    import torch
    import vllm

    config = worker.vllm_config.compilation_config
    layers = [x for x in config.static_forward_context.values() if hasattr(x, "impl")]
    return {
        "backend": ", ".join(sorted({layer.get_attn_backend().get_name() for layer in layers})),
        "graphs": config.cudagraph_mode.name,
        "compilation": config.mode.name,
        "device": vllm.platforms.current_platform.get_device_name(),
        "vllm": vllm.__version__,
        "torch": str(torch.__version__),
    }


def _flag(name: str, value: Any) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


@contextlib.contextmanager
def serve(model: str, **options: Any) -> Iterator[str]:
    """Runs `vllm serve` on loopback, with the engine in a process of its own. Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [_flag(*item) for item in {**options, "host": "127.0.0.1", "port": port}.items()]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    environment = {**os.environ, **_PRIVATE, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
    with subprocess.Popen(command, env=environment) as server:
        try:
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(requests.RequestException):
                    if requests.get(f"{url}/health", timeout=5).ok:
                        break
                time.sleep(0.5)
            else:
                raise RuntimeError("vllm serve did not start; its own output says why.")
            yield url
        finally:
            server.terminate()
