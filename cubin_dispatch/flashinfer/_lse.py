"""A wrapper's LSE as [heads, tokens]."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.checks import one_of, require_tensor
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._torch.entry import Attended, run


def _heads_first(q: Any, lse: Any) -> Tensor:
    shape = tuple(require_tensor("q", q).shape[:2])[::-1]
    if lse is None:
        return q.new_empty(shape, dtype=torch.float32)  # type: ignore[no-any-return]
    if require_tensor("lse", lse).shape != shape:
        raise InvalidArgumentError(
            f"lse has shape {list(lse.shape)}, but lse_layout='HN' needs {list(shape)}: q's heads "
            "and tokens."
        )
    return lse  # type: ignore[no-any-return]


def run_with_lse_as(
    layout: Any, signature: Signature, options: tuple[Any, ...], operands: tuple[Any, ...]
) -> Attended:
    """Kernels write through any strides, so they get a transposed view."""
    place = signature.operands.index("lse")
    lse, return_lse = operands[place], options[signature.options.index("return_lse")]
    one_of("lse_layout", layout, ("NH", "HN"))
    one_of("return_lse", return_lse, (False, True))
    if lse is None and not return_lse:
        return run(signature, options, operands)
    lse = _heads_first(operands[0], lse)
    result = run(signature, options, (*operands[:place], lse.t(), *operands[place + 1 :]))
    return (result[0], lse) if return_lse else result
