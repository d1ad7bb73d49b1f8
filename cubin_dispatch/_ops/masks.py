"""Prefill's masks that come as tensors: bits, ranges of keys, or a list's items."""

from typing import Any

import torch

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import DType, Operand
from cubin_dispatch._core.sizes import larger
from cubin_dispatch._ops.attention import require_requests
from cubin_dispatch._ops.call import Call
from cubin_dispatch._ops.checks import BIT_DTYPES, INDEX_DTYPES, require_shape, with_unit_axis

_BYTES = {torch.uint8: DType.UINT8}
_BIT_OFFSETS = {torch.int64: DType.INT64}


def pack_bits(flags: torch.Tensor) -> torch.Tensor:
    """The last axis as bytes, low bit first and padded with zeros. Waits for no device."""
    if spare := -flags.shape[-1] % 8:
        flags = torch.nn.functional.pad(flags, (0, spare))
    eights = flags.bool().reshape(*flags.shape[:-1], flags.shape[-1] // 8, 8).to(torch.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=flags.device)
    return (eights << places).sum(-1, dtype=torch.uint8)


def _describe_bits(call: Call, batch_size: int) -> dict[str, Operand]:
    if (offsets := call.optional("mask_offsets", _BIT_OFFSETS, "requests")) is None:
        bits = call.operand("mask_bits", _BYTES, "requests, query tokens, bytes")
        if bits.shape[0] != 1:
            require_requests(bits, batch_size)
        return {"mask_bits": bits}
    require_requests(offsets, batch_size)
    bits = with_unit_axis(call.operand("mask_bits", _BYTES, "bytes"), 0, 1)
    return {"mask_bits": bits, "mask_offsets": offsets}


def _describe_items(call: Call, batch_size: int) -> dict[str, Operand]:
    described = {
        "prefix_lens": call.operand("prefix_lens", INDEX_DTYPES, "requests"),
        "item_positions": call.operand("item_positions", BIT_DTYPES, "requests, tokens"),
    }
    for operand in described.values():
        require_requests(operand, batch_size)
    if not call.given.causal:
        raise InvalidArgumentError(
            f"{call.name('prefix_lens')} goes with causal attention. Leave it out, or pass "
            f"{call.name('causal')}=True."
        )
    return described


def describe_masks(call: Call, query: Operand, batch_size: int) -> dict[str, Any]:
    """AttentionProblem's fields for the masks that are given."""
    given = call.given
    described: dict[str, Operand] = {}
    if given.mask_bits is not None or given.mask_offsets is not None:
        described |= _describe_bits(call, batch_size)
    if given.prefix_lens is not None or given.item_positions is not None:
        described |= _describe_items(call, batch_size)
    if (ranges := call.optional("key_ranges", INDEX_DTYPES, "tokens, 2")) is not None:
        rows = larger(ranges.shape[0], query.shape[0])
        require_shape(ranges, (rows, 2), "a first key and an end for each query token")
        described["key_ranges"] = ranges
    return described


def refuse_alibi_with_mask(has_both: bool) -> None:
    if has_both:
        raise UnsupportedProblemError(
            "pos_encoding_mode='ALIBI' goes with causal attention, which a custom mask replaces. "
            "Leave one out."
        )
