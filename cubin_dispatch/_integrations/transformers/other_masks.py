"""Masks that the mask function did not build: a caller's 4-D tensor, or none at all."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._integrations.transformers.mask import Mask, Sizes, lengths, of_visible_keys
from cubin_dispatch._ops.masks import pack_bits

_HIDING_BIAS = -9984.0  # the customary -10000, as bfloat16 rounds it


def implied_mask(sizes: Sizes, device: torch.device, causal: bool, window: int | None) -> Mask:
    """Without causality, a window reaches equally far to both sides."""
    rows, q_len, kv_len = sizes
    left = None if window is None else window - 1
    right = None if causal or q_len == 1 else left
    kv_lens = lengths(rows, kv_len, device)
    return Mask(sizes, kv_lens, causal=causal, window_left=left, window_right=right)


def _as_boolean(given: Tensor) -> Tensor:
    if given.dtype == torch.bool:
        return given
    if not given.is_floating_point() or is_tracing(given):
        raise UnsupportedProblemError(
            f"A 4-D attention_mask of {given.dtype} is not supported"
            f"{' while compiling or capturing' if given.is_floating_point() else ''}. "
            "Pass a boolean one, in which True keeps a key."
        )
    visible = given == 0
    if not (visible | (given <= _HIDING_BIAS)).all():
        raise UnsupportedProblemError(
            "attention_mask adds a bias to the logits, which no kernel does: it holds values other "
            'than 0 and -10000 or below. Use attn_implementation="sdpa" for a bias.'
        )
    return visible


def _convert(given: Any, sizes: Sizes) -> Mask:
    rows, q_len, kv_len = sizes
    shape = list(given.shape) if isinstance(given, Tensor) else []
    if len(shape) != 4 or not _fits(shape, sizes):
        raise InvalidArgumentError(
            f"attention_mask is {shape or type(given).__name__}, but this layer needs a tensor "
            f"that broadcasts to [{rows}, 1, {q_len}, {kv_len}]."
        )
    if shape[1] != 1 and given.stride(1) != 0:
        raise UnsupportedProblemError(
            f"attention_mask has shape {shape}, but the kernels take one mask for all heads. Give "
            'its axis 1 size 1, or use attn_implementation="sdpa".'
        )
    visible = _as_boolean(given[:, 0])
    if q_len == 1:
        return of_visible_keys(visible[:, 0].expand(rows, kv_len))
    bits = pack_bits(visible.expand(-1, -1, kv_len))
    return Mask(sizes, lengths(rows, kv_len, given.device), bits=bits)


def _fits(shape: list[int], sizes: Sizes) -> bool:
    return all(size in (1, full) for size, full in zip((shape[0], *shape[2:]), sizes, strict=True))


class _Latest(threading.local):
    def __init__(self) -> None:
        # By the tensor's id: what it was converted for, the last layer to use it, and the result.
        self.masks: dict[int, tuple[tuple[Any, ...], int, Mask]] = {}


_latest = _Latest()


def callers_mask(given: Any, sizes: Sizes, module: Any) -> Mask:
    """Converts `given` once for the layers of one forward pass.

    The caller may rewrite it between passes, which an inference tensor does not record. So a
    conversion is only ever handed on to a later layer.
    """
    layer = getattr(module, "layer_idx", None)
    if torch.compiler.is_dynamo_compiling() or layer is None or not isinstance(given, Tensor):
        return _convert(given, sizes)
    purpose = sizes, type(module), None if given.is_inference() else given._version
    masks = _latest.masks
    if (known := masks.get(id(given))) is None:
        weakref.finalize(given, masks.pop, id(given), None)
    is_current = known is not None and known[0] == purpose and known[1] < layer
    mask = known[2] if known and is_current else _convert(given, sizes)
    masks[id(given)] = purpose, layer, mask
    return mask
