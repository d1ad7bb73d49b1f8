"""Recognises the mask functions of transformers whose effect the kernels have built in."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

MaskFunction = Callable[..., Any]

_REMAP = getattr(masking_utils, "remap_positions_for_packed_sequence", None)  # from 5.23
_TWO_SIDED = masking_utils.sliding_window_bidirectional_overlay


@dataclass
class Pattern:
    """The mask hides at least what these do; with `is_exact`, nothing else."""

    causal: bool = False
    window: int | None = None  # keys, with the token's own
    reach: int | None = None  # keys to each side; it goes with neither of those
    sequence_ids: Tensor | None = None  # [rows, tokens]; a token sees only its own sequence
    is_exact: bool = True


def _captured_by(factory: Any, function: MaskFunction, name: str) -> Any:
    """The argument `name` that `factory` made `function` from, or None if it did not make it."""
    if torch.compiler.is_dynamo_compiling() or factory is None:  # dynamo cannot read a closure
        return None
    if getattr(function, "__code__", None) not in factory.__code__.co_consts:
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return next((cell.cell_contents for variable, cell in cells if variable == name), None)


def _conjuncts(function: MaskFunction) -> Iterator[MaskFunction]:
    if (parts := _captured_by(masking_utils.and_masks, function, "mask_functions")) is None:
        yield function
    else:
        for part in parts:
            yield from _conjuncts(part)


def _sequence_ids(function: MaskFunction) -> Any:
    factory = masking_utils.packed_sequence_mask_function
    return _captured_by(factory, function, "packed_sequence_mask")


def _keep_distances(positions: Tensor | None, ids: Tensor | None) -> bool:
    """Whether any two tokens of a sequence are as far apart in `positions` as in their row."""
    if positions is None or ids is None or positions.shape != ids.shape or is_tracing(ids):
        return False
    return bool(torch.where(ids.diff() == 0, positions.diff() == 1, ids.diff() > 0).all())


def _without_remapping(function: MaskFunction, ids: Tensor | None) -> Iterable[MaskFunction]:
    """Later releases evaluate a packed batch's mask at each token's position in its sequence.

    Causality and a window depend only on distances, so they mean the same either way.
    """
    inner = _captured_by(_REMAP, function, "mask_function")
    if inner is None or not _keep_distances(_captured_by(_REMAP, function, "position_ids"), ids):
        return (function,)
    return _conjuncts(inner)


def recognise(function: MaskFunction) -> Pattern:
    """What is not recognised gets evaluated, so a miss costs only time."""
    pattern, parts = Pattern(), []
    for part in _conjuncts(function):
        if pattern.sequence_ids is None and (ids := _sequence_ids(part)) is not None:
            pattern.sequence_ids = ids
        else:
            parts.append(part)
    for part in [x for outer in parts for x in _without_remapping(outer, pattern.sequence_ids)]:
        window = _captured_by(masking_utils.sliding_window_overlay, part, "sliding_window")
        reach = _captured_by(_TWO_SIDED, part, "sliding_window")
        if part is masking_utils.causal_mask_function:
            pattern.causal = True
        elif isinstance(window, int) and window > 0 and pattern.window is None:
            pattern.window = window
        elif isinstance(reach, int) and reach >= 0 and pattern.reach is None:
            pattern.reach = reach
        elif part is not masking_utils.bidirectional_mask_function:
            pattern.is_exact = False
    if (pattern.window and not pattern.causal) or (pattern.causal and pattern.reach is not None):
        return Pattern(is_exact=False)
    return pattern
