"""Random and small cases of cache writes, and of merges of many parts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch

from tools.cases.cache_writes import WriteSpec
from tools.cases.spec import BF16, E4M3, E5M2, FP16
from tools.soak.cases import MergeSpec
from tools.soak.recipes import MERGE_CUBINS

_FORMS = ("stacked", "pair", "latent", "latent_pair")


def _stack(dtype: torch.dtype, random: Random) -> MergeSpec:
    shape = random.randint(1, 500), random.choice((1, 6, 32)), random.choice((64, 72, 128, 512))
    return MergeSpec(dtype, shape, parts=random.choice((3, 4, 7, 16)))


def _write(form: Any, by_request: bool, random: Random) -> WriteSpec:
    new = random.choice((BF16, BF16, FP16, FP16, E4M3, E5M2))
    cached = new if new.itemsize == 1 else random.choice((new, BF16, E4M3, E4M3, E5M2))
    width = random.choice((8, 64, 72, 128, 256))
    widths = (width, width if form == "stacked" else random.choice((width, 128)))
    scales: list[Any] = [None, "numbers", "tensors", "heads"]
    if form.startswith("latent"):
        widths, scales = (random.choice((256, 512)), 64), scales[:3]
    return WriteSpec(
        form, (new, cached), tokens=random.choice((1, 8, 100, random.randint(200, 1500))),
        heads=random.choice((1, 3, 8)), widths=widths, page_size=random.choice((1, 16, 24, 64)),
        kv_layout=random.choice(("NHD", "HND")),
        scales=None if by_request or new.itemsize == 1 else random.choice(scales),
        by_request=by_request, index_dtype=random.choice((torch.int32, torch.int64)),
        is_strided=random.random() < 0.5, pdl=random.random() < 0.75,
    )  # fmt: skip


RECIPES: dict[str, Callable[[Random], MergeSpec | WriteSpec]] = {
    **{f"{cubin}_stack": partial(_stack, dtype) for cubin, dtype in MERGE_CUBINS.items()},
    **{
        f"write_cache_{form}{'_append' * by_request}": partial(_write, form, by_request)
        for form in _FORMS
        for by_request in (False, True)
    },
}

_LATENT = WriteSpec("latent", (BF16, E4M3), widths=(512, 64), page_size=1, scales="tensors")
SMALL: dict[str, MergeSpec | WriteSpec] = {
    **{f"{x}_stack": MergeSpec(dtype, (37, 6, 72), parts=5) for x, dtype in MERGE_CUBINS.items()},
    "write_cache_stacked": WriteSpec("stacked", index_dtype=torch.int32),
    "write_cache_pair_scaled": WriteSpec(
        "pair", (FP16, E5M2), widths=(192, 72), kv_layout="HND", scales="heads", is_strided=True
    ),
    "write_cache_pair_append": WriteSpec(
        "pair", (E4M3, E4M3), tokens=200, page_size=3, by_request=True, index_dtype=torch.int32
    ),
    "write_cache_latent": _LATENT,
    "write_cache_latent_pair_append": replace(
        _LATENT, form="latent_pair", tokens=200, scales=None, by_request=True
    ),
}
