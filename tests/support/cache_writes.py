"""Cache writes that both the emulator and the kernel must get right."""

from dataclasses import replace
from itertools import product

import torch
from torch._dynamo.utils import counters

from tests.support.unemulated import launch_of
from tools.cases.cache_writes import CacheWrite, WriteSpec, bits
from tools.cases.spec import BF16, DTYPE_NAMES, E4M3, E5M2, FP16

FORMS = ("stacked", "pair", "latent", "latent_pair")
_DTYPES = [*product((BF16, FP16), (BF16, FP16, E4M3, E5M2)), (E4M3, E4M3), (E5M2, E5M2)]
_FP8 = WriteSpec(dtypes=(BF16, E4M3))
_MLA = replace(_FP8, form="latent", widths=(512, 64), page_size=64)

SPECS = {
    **{
        f"{form} {layout} by {'request' if by_request else 'slot'} {index}": replace(
            _FP8, form=form, kv_layout=layout, by_request=by_request, index_dtype=index,
            tokens=150, is_strided=index == torch.int32,
        )
        for form, layout, by_request, index in product(
            FORMS, ("NHD", "HND"), (False, True), (torch.int32, torch.int64)
        )
        if layout == "NHD" or "latent" not in form
    },
    **{"_to_".join(map(DTYPE_NAMES.get, x)): WriteSpec(dtypes=x) for x in _DTYPES},
    **{f"scales as {x}": replace(_FP8, scales=x) for x in ("numbers", "tensors", "heads")},
    **{f"MLA's scale as {x}": replace(_MLA, scales=x) for x in ("numbers", "tensors")},
    **{f"pages of {x}": WriteSpec(page_size=x, by_request=True) for x in (1, 3, 100)},
    **{f"{x} tokens": WriteSpec(tokens=x, heads=8, widths=(128, 128)) for x in (0, 1, 1000)},
    "scales with 16 bits": WriteSpec(scales="heads"),
    "a narrower V": replace(_FP8, widths=(192, 72)),
    "the narrowest rows": replace(_FP8, heads=1, widths=(8, 8), pdl=False),
    "no rotary columns": replace(_MLA, widths=(512, 0)),
    "an empty rotary cache": replace(_MLA, form="latent_pair", widths=(512, 0), by_request=True),
}  # fmt: skip


def assert_written(spec, device):
    case = CacheWrite(spec, home="cpu", device=device)
    buffers = [x.to(device, copy=True) for x in case.blank]
    case.call(*buffers)
    assert case.fault(*(x.cpu() for x in buffers)) is None


# Whether and where the cache is split in two. It starts inside its storage, as a layer's may.
COMPILED = [
    *((form, None) for form in FORMS),
    *product(("stacked", "latent"), ("in the graph", "before the graph")),
]


def check_compiled(form, split, device, **options):
    """The cache is an input of the graph, and the kernel gets it and not a copy."""
    spec = WriteSpec(form, scales=None if split else "tensors", by_request=bool(split))
    case = CacheWrite(spec, home=device, device=device)
    buffers = [x.clone() for x in case.blank]
    cache = case.cache_in(*buffers)
    cache = case.pools_of(cache) if split == "before the graph" else cache
    pools = cache if isinstance(cache, tuple) else (cache,)
    for pool in pools:
        torch._dynamo.mark_static_address(pool)

    @torch.compile(fullgraph=True, **options)
    def write(cache):
        case.write(case.pools_of(cache) if split else cache)

    torch.compiler.reset()
    counters.clear()
    for _ in range(3):  # a warm-up, a recording and a replay
        for buffer, blank in zip(buffers, case.blank, strict=True):
            bits(buffer).copy_(bits(blank))
        write(cache)
        assert case.fault(*buffers) is None
    assert split == "before the graph" or not counters["inductor"]["cudagraph_skips"]
    if options.get("mode") != "reduce-overhead":
        assert launch_of(lambda: write(cache)).params.k_pool == pools[0].data_ptr()
    torch.compiler.reset()
