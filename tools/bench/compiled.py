"""Host time of small calls: eager, under torch.compile, and from its CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

import cubin_dispatch
from tools.bench.timing import host_microseconds

LAYERS = 32
STEPS = 200
WARM_UP_STEPS = 5

Layer = Callable[[Tensor], Tensor]


def _chain(layer: Layer) -> Layer:
    def model(query: Tensor) -> Tensor:
        for _ in range(LAYERS):
            query = layer(query)
        return query

    return model


def _microseconds_a_layer(model: Layer, query: Tensor) -> float:
    for _ in range(WARM_UP_STEPS):
        model(query)
    return host_microseconds([(model, [(query,)])] * STEPS) / LAYERS


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a Hopper GPU.")
    query = torch.randn(4, 32, 128, dtype=torch.bfloat16, device="cuda")
    cache = torch.randn(16, 2, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    counting = torch.arange(16, dtype=torch.int32, device="cuda")
    table, offsets, lens = counting.view(4, 4), counting[:5].clone(), counting.new_full((4,), 64)
    for tensor in (cache, table, offsets, lens):
        torch._dynamo.mark_static_address(tensor)
    layers: dict[str, Layer] = {
        "decode": lambda q: cubin_dispatch.decode(q, cache, table, lens),
        "prefill": lambda q: cubin_dispatch.prefill(q, cache, table, lens, offsets, 1),
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds a call")
    print('| Call | Eager | Compiled | `"reduce-overhead"` |\n| --- | --- | --- | --- |')
    for name, layer in layers.items():
        times = [_microseconds_a_layer(_chain(layer), query)]
        for mode in ("default", "reduce-overhead"):
            torch.compiler.reset()
            model = torch.compile(_chain(layer), fullgraph=True, mode=mode)
            times.append(_microseconds_a_layer(model, query))
        print(f"| `{name}` | {' | '.join(f'{time:.1f}' for time in times)} |")


if __name__ == "__main__":
    main()
