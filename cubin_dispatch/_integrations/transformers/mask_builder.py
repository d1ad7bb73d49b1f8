"""The mask function: transformers calls it once a step for each kind of layer."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._integrations.transformers.mask import Mask, lengths, of_visible_keys
from cubin_dispatch._integrations.transformers.pattern import MaskFunction, Pattern, recognise
from cubin_dispatch._ops.masks import pack_bits

# These only tell other attention functions how to store a mask, or when to do without one.
_WITHOUT_EFFECT = {
    "allow_is_causal_skip", "allow_is_bidirectional_skip", "allow_torch_fix", "local_size",
    "dtype", "config",
}  # fmt: skip


def _hides_nothing(padding: Tensor, end: int | Tensor) -> bool:
    """Tokenizers and `generate` pass a mask of ones for a batch without padding.

    Finding that out waits for the GPU, as it does for sdpa, and spares the kernels a mask.
    """
    return not is_tracing(padding) and bool(padding.all() & (end <= padding.shape[1]))


def _is_padding_alone(
    pattern: Pattern, padding: Tensor, length: int | Tensor, kv_offset: int, kv_length: int
) -> bool:
    """Whether one query token sees all of K but its padding, as over a dynamic cache."""
    return (
        pattern.is_exact
        and pattern.sequence_ids is None
        and not isinstance(length, Tensor)
        and length == kv_length == padding.shape[1] - kv_offset
        and kv_length <= (pattern.window or kv_length)
    )


def _are_runs(ids: Tensor, rows: int, q_length: int, kv_length: int) -> bool:
    """Whether each sequence lies in one piece, and all its tokens are both queries and keys."""
    is_square = ids.shape == (rows, q_length) == (rows, kv_length)
    return is_square and not is_tracing(ids) and bool((ids[:, 1:] >= ids[:, :-1]).all())


def _sequence_offsets(ids: Tensor) -> Tensor:
    """From [rows, tokens] of numbers that change where a sequence begins."""
    begins = (ids.diff(dim=1, prepend=ids[:, :1] - 1) != 0).flatten()
    return torch.cat((begins, begins.new_ones(1))).nonzero()[:, 0].int()


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Mask:
    """The offsets are the positions of the first query token and of K's first row."""
    for name, value in others.items():
        if name not in _WITHOUT_EFFECT and value is not None:
            raise UnsupportedProblemError(
                f"cubin_dispatch's mask function does not take {name}: it might change the mask. "
                "Use another attn_implementation."
            )
    if isinstance(padding := attention_mask, Mask):  # `generate` builds a static cache's early
        return padding
    if padding is not None and padding.ndim != 2:
        raise InvalidArgumentError(
            f"attention_mask has shape {list(padding.shape)}, but must be [batch, keys] or "
            "[batch, 1, queries, keys]."
        )

    def evaluated() -> Tensor:
        dense: Any = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, padding,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip
        return torch.select(dense, 1, 0)

    pattern = recognise(mask_function)
    is_own_keys = not isinstance(q_offset, Tensor) and q_offset == kv_offset
    if pattern.reach is not None and not (is_own_keys and q_length == kv_length > 1):
        pattern = Pattern(is_exact=False)  # the kernels would centre the window elsewhere
    # The kernels put the last query token at the last key, so a static cache's free rows are cut.
    length = q_offset + (q_length - kv_offset) if pattern.causal else kv_length
    if not isinstance(length, Tensor) and length > kv_length:
        pattern, length = Pattern(is_exact=False), kv_length
    ids = pattern.sequence_ids
    if q_length == 1 and (padding is not None or ids is not None or not pattern.is_exact):
        if padding is None or not _is_padding_alone(pattern, padding, length, kv_offset, kv_length):
            return of_visible_keys(evaluated()[:, 0])
        return of_visible_keys(padding[:batch_size, kv_offset:].bool())

    bits = sequence_offsets = None
    if not pattern.is_exact:
        bits = pack_bits(evaluated())
    elif ids is not None:
        if padding is None and _are_runs(ids, batch_size, q_length, kv_length):
            sequence_offsets = _sequence_offsets(ids)
        else:
            bits = pack_bits(evaluated())
    elif padding is not None and not _hides_nothing(padding, length + kv_offset):
        whole: Any = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
        bits = pack_bits(whole[:batch_size, None, kv_offset : kv_offset + kv_length].bool())
    return Mask(
        (batch_size, q_length, kv_length),
        lengths(batch_size, length, device),
        causal=pattern.causal,
        window_left=pattern.reach if pattern.window is None else pattern.window - 1,
        window_right=pattern.reach,
        bits=bits,
        sequence_offsets=sequence_offsets,
        is_open=not pattern.causal
        and all(limit is None for limit in (pattern.reach, bits, sequence_offsets)),
    )
