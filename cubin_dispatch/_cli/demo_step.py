"""The decode step that `cubin-fetch demo` shows, checks and times."""

import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._api.attention import decode
from cubin_dispatch._ops.reference import attend, gather_tokens, relative_error
from cubin_dispatch._runtime.recorder import Launch, dry_run
from cubin_dispatch.selectors._registry import FAMILIES

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128  # Llama-3-8B's
REQUESTS, KV_LEN, PAGE_SIZE = 32, 4096, 16
LAYERS = 4  # their caches come to 2.1 GB, so no GPU's L2 can flatter the timing
TOLERANCE = 4e-3  # rounding the weights and the output to bf16 gives about 2.3e-3
_TIMED_REPLAYS = 15


@dataclass(frozen=True)
class _Step:
    query: Tensor
    caches: Tensor  # one 5-D cache for each layer
    page_table: Tensor
    kv_lens: Tensor

    def run(self, layer: int, out: Tensor | None = None) -> Tensor:
        result: Tensor = decode(
            self.query, self.caches[layer], self.page_table, self.kv_lens, out=out
        )
        return result


@dataclass(frozen=True)
class Measurement:
    error: float  # relative to float64, of the worst request
    seconds: float  # for one layer
    kv_bytes: int


def _random_step(device: str) -> _Step:
    pages = REQUESTS * KV_LEN // PAGE_SIZE
    cache_shape = (pages, 2, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    return _Step(
        torch.randn(REQUESTS, HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device),
        torch.randn(LAYERS, *cache_shape, dtype=torch.bfloat16, device=device),
        torch.randperm(pages, dtype=torch.int32, device=device).view(REQUESTS, -1),
        torch.full((REQUESTS,), KV_LEN, dtype=torch.int32, device=device),
    )


def find_gpu() -> str | None:
    """The first GPU that torch sees and that there are kernels for, as a device name."""
    ordinals = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    served = {arch for family in FAMILIES for arch in family.archs}
    found = (i for i in ordinals if _arch_of(i) in served)
    return next((f"cuda:{ordinal}" for ordinal in found), None)


def _arch_of(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def record_launches(arch: int, sm_count: int) -> list[Launch]:
    with dry_run(f"sm_{arch}", sm_count) as launches:
        _random_step("meta").run(layer=0)
    return launches


def _worst_error(step: _Step) -> float:
    errors = []
    for query, out, page_ids in zip(step.query, step.run(layer=0), step.page_table, strict=True):
        keys, values = (gather_tokens(pool, page_ids, KV_LEN) for pool in step.caches[0].unbind(1))
        expected, _ = attend(query[None], keys, values, scale=HEAD_DIM**-0.5)
        errors.append(relative_error(out[None], expected))
    return max(errors)


def _seconds_a_layer(step: _Step) -> float:
    out, graph = torch.empty_like(step.query), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(LAYERS):
            step.run(layer, out)
    new_event: Any = torch.cuda.Event  # torch leaves its constructor untyped
    start, end, samples = new_event(enable_timing=True), new_event(enable_timing=True), []
    for _ in range(_TIMED_REPLAYS):
        graph.replay()  # keeps the GPU busy while the host submits the timed one
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / LAYERS)
    return float(statistics.median(samples))


def measure(device: str) -> Measurement:
    with torch.cuda.device(device):
        step = _random_step(device)
        return Measurement(_worst_error(step), _seconds_a_layer(step), step.caches[0].nbytes)
