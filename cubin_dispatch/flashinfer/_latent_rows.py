"""MLA's rows, as operands: whole rows and None, or their latent and their rotary columns."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.checks import require_tensor
from cubin_dispatch._ops.mla import may_stay_apart


def _whole_or_parts(names: tuple[str, str, str], given: Any, *parts: Any) -> tuple[Any, Any]:
    """The whole rows and None, or the two parts."""
    name, latent_name, rotary_name = names
    if given is not None and (parts[0] is not None or parts[1] is not None):
        raise InvalidArgumentError(f"Pass either {name}, or {latent_name} and {rotary_name}.")
    if given is not None and not (isinstance(given, (tuple, list)) and len(given) == 2):
        return require_tensor(name, given), None
    latent, rotary = parts if given is None else given
    if given is not None and isinstance(latent, tuple) != isinstance(rotary, tuple):
        return require_tensor(name, rotary if isinstance(latent, tuple) else latent), None  # both
    latent, rotary = require_tensor(latent_name, latent), require_tensor(rotary_name, rotary)
    is_alike = (latent.dtype, latent.device) == (rotary.dtype, rotary.device)
    if not (is_alike and latent.ndim == rotary.ndim > 0 and latent.shape[:-1] == rotary.shape[:-1]):
        raise InvalidArgumentError(
            f"{latent_name} is {latent.dtype} of shape {list(latent.shape)} on {latent.device}, "
            f"and {rotary_name} is {rotary.dtype} of shape {list(rotary.shape)} on "
            f"{rotary.device}. They may differ only in their last axis."
        )
    return latent, rotary


def _joined_view(latent: Tensor, rotary: Tensor) -> Tensor | None:
    """Plans hold no addresses, so only a look at every call can tell that the parts adjoin."""
    width, strides = latent.shape[-1], latent.stride()
    if not rotary.shape[-1]:
        return latent
    adjoin = (
        strides == rotary.stride()
        and strides[-1] == 1
        and rotary.storage_offset() - latent.storage_offset() == width
        and rotary.data_ptr() - latent.data_ptr() == width * latent.element_size()
    )
    shape = (*latent.shape[:-1], width + rotary.shape[-1])
    return latent.as_strided(shape, strides) if adjoin else None


def query_rows(query: Any, q_nope: Any, q_pe: Any, needs_whole: bool) -> tuple[Any, Any]:
    """Parts that lie apart are copied together, unless the kernels can read them as they are."""
    latent, rotary = _whole_or_parts(("query", "q_nope", "q_pe"), query, q_nope, q_pe)
    if rotary is None:
        return latent, None
    if not torch.compiler.is_dynamo_compiling():
        if (view := _joined_view(latent, rotary)) is not None:
            return view, None
        if not needs_whole and may_stay_apart(latent, rotary):
            return latent, rotary
    return torch.cat((latent, rotary), -1), None


def _joined_if_adjoining(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor | None]:
    return (latent, rotary) if (view := _joined_view(latent, rotary)) is None else (view, None)


def cache_rows(kv_cache: Any, ckv_cache: Any, kpe_cache: Any) -> tuple[Any, Any]:
    """Whole rows load faster, and are all that NVIDIA's kernels read."""
    names = ("kv_cache", "ckv_cache", "kpe_cache")
    latent, rotary = _whole_or_parts(names, kv_cache, ckv_cache, kpe_cache)
    if rotary is None:
        return latent, None
    if torch.compiler.is_dynamo_compiling():  # a graph knows no addresses, so this breaks it
        return torch.compiler.disable(_joined_if_adjoining)(latent, rotary)  # type: ignore[no-untyped-call, no-any-return]
    return _joined_if_adjoining(latent, rotary)
