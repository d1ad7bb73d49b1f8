"""Merging attention results that were computed over disjoint sets of keys."""

from torch import Tensor

from cubin_dispatch._ops.checks import one_of
from cubin_dispatch._ops.merge import MERGE_IN_PLACE, MERGE_PAIR
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._torch.entry import run

_PAIR = Signature(
    MERGE_PAIR,
    options="lse_base",
    operands="first first_lse other other_lse",
    spelling={"first": "out", "first_lse": "lse", "other": "other_out"},
    return_lse=True,
)
_IN_PLACE = Signature(
    MERGE_IN_PLACE,
    options="lse_base",
    operands="out lse other other_lse",
    spelling={"other": "other_out"},
)


def merge(
    out: Tensor,
    lse: Tensor,
    other_out: Tensor,
    other_lse: Tensor,
    *,
    in_place: bool = False,
    lse_base: str = "log2",
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` over both sets of keys, from the results over each.

    out, other_out: bf16 or fp16 [tokens, heads, head_dim].
    lse, other_lse: float32 [tokens, heads]. A row of -inf has no keys, and is skipped.
    in_place: overwrite `out` and `lse` and return them, instead of new tensors.
    lse_base: of all three LSEs; "log2" or "ln".
    """
    one_of("in_place", in_place, (False, True))
    operands = (out, lse, other_out, other_lse)
    if not in_place:
        return run(_PAIR, (lse_base,), operands)  # type: ignore[return-value]
    run(_IN_PLACE, (lse_base,), operands)
    return out, lse
