"""The device memory that a wrapper's plans are written to.

It stays put from plan to plan, so that a captured graph finds the latest one, and an eager `run`
the launch that it prepared for an earlier one.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.checks import require_tensor

_DTYPES = {
    "mask_bits": torch.uint8,
    "mask_offsets": torch.int64,
    "item_positions": torch.uint16,
    "alibi_slopes": torch.float32,
}
_LEAST_ENTRIES = 256
_GROW_FIRST = "Make the first plan the largest, or use another wrapper"


def graph_buffer(name: str, value: Any, device: torch.device, size: int | None = None) -> Tensor:
    dtype = torch.uint8 if name == "custom_mask_buf" else torch.int32
    tensor = require_tensor(f"With use_cuda_graph=True, {name}", value)
    is_flat = tensor.ndim == 1 and tensor.is_contiguous() and size in (None, len(tensor))
    if (tensor.dtype, tensor.device) != (dtype, device) or not is_flat:
        raise InvalidArgumentError(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}, but must "
            f"be contiguous {dtype} of shape [{'n' if size is None else size}] on {device}."
        )
    return tensor


def _with_room(shape: tuple[int, ...]) -> tuple[int, ...]:
    least = _LEAST_ENTRIES if len(shape) == 1 else 1
    return tuple(1 << (max(size, least) - 1).bit_length() for size in shape)


class Buffers:
    """`given` holds the caller's buffers, each with its name; None outside CUDA-graph mode."""

    def __init__(
        self,
        device: torch.device,
        name_of: Callable[[str], str],
        given: Mapping[str, tuple[str, Tensor]] | None,
    ) -> None:
        self._device, self._name_of, self._given = device, name_of, given
        self._held = {field: buffer for field, (_, buffer) in (given or {}).items()}
        self._places: dict[str, Tensor] = {}
        self._first_fields: set[str] | None = None

    def _fits(self, field: str, values: Tensor) -> bool:
        held = self._held.get(field)
        return held is not None and all(map(int.__le__, values.shape, held.shape))

    def _check_for_graph(
        self, contents: Mapping[str, Tensor], given: Mapping[str, tuple[str, Tensor]]
    ) -> None:
        if "mask_bits" in contents and "mask_bits" not in given:
            raise InvalidArgumentError("With use_cuda_graph=True, a mask needs custom_mask_buf.")
        if "mask_bits" in given and not contents.keys() & {"mask_bits", "prefix_lens"}:
            raise InvalidArgumentError(  # FlashInfer would apply whatever the buffer holds
                "With custom_mask_buf, every plan passes custom_mask or packed_custom_mask. For "
                "attention without one, make a wrapper without that buffer."
            )
        if self._first_fields is not None and (changed := self._first_fields ^ contents.keys()):
            raise InvalidArgumentError(
                f"With use_cuda_graph=True, every plan passes {self._name_of(min(changed))} or "
                "none does, since a captured launch cannot follow. Use another wrapper."
            )
        for field, values in contents.items():
            if field in self._held and not self._fits(field, values):
                holder, advice = "the first plan's table", _GROW_FIRST
                if field in given:
                    holder, advice = given[field][0], "Pass a larger one"
                raise InvalidArgumentError(
                    f"With use_cuda_graph=True, {self._name_of(field)} needs room for "
                    f"{list(values.shape)}, but {holder} is {list(self._held[field].shape)}. "
                    f"{advice}."
                )

    def store(
        self, contents: Mapping[str, Tensor], non_blocking: bool, table_width: int = 0
    ) -> dict[str, Tensor]:
        """Returns whole buffers, which may be larger. Writes nothing if it refuses anything.

        A dense table gets `table_width` columns at least.
        """
        if self._given is not None:
            self._check_for_graph(contents, self._given)
            self._first_fields = set(contents)
        for field, values in contents.items():
            place = self._places.get(field)
            if place is None or place.shape != values.shape:
                place = self._places[field] = self._place(field, values, table_width)
            # Engines fill a graph's buffers themselves, and then pass those.
            if place.data_ptr() != values.data_ptr() or not values.is_contiguous():
                place.copy_(values, non_blocking=non_blocking)
        return {field: self._held[field] for field in contents}

    def _place(self, field: str, values: Tensor, table_width: int) -> Tensor:
        """The part of the field's buffer that `values` goes to."""
        shape = tuple(values.shape)
        with torch.inference_mode(False):  # or a later plan outside that mode could not write
            if not self._fits(field, values):
                room = (shape[0], max(shape[1], table_width)) if field == "dense_table" else shape
                dtype = _DTYPES.get(field, torch.int32)
                self._held[field] = torch.zeros(_with_room(room), dtype=dtype, device=self._device)
            return self._held[field][tuple(map(slice, shape))]
