"""Lets the tokens of an image see one another, while all other tokens stay causal."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.utils.torch_utils import async_tensor_h2d

from cubin_dispatch._integrations.vllm.declare import refuse

IMAGES = "image tokens that see one another"
_REQUEST = 1 << 32  # a request's number times this, plus a position, orders all of a step's tokens


class ImageRanges:
    """The `key_ranges` of some layers. They set a token's last key, and the window its first."""

    def __init__(self, layers: list[Any], config: Any, device: torch.device) -> None:
        self._windows = {
            (layer.sliding_window, layer.mm_prefix_clamp_sliding_window)
            for layer in layers
            if layer.sliding_window is not None
        }
        most = config.scheduler_config.max_num_batched_tokens
        self._ranges = torch.zeros((most, 2), dtype=torch.int32, device=device)

    def _check_windows(self, longest: int, causal: bool) -> None:
        """vLLM leaves out an image that exceeds the model's window, unless the window cuts it."""
        for window, cuts_images in self._windows:
            if longest > window and not (cuts_images and causal):
                refuse(f"{longest} {IMAGES} beyond a sliding window of {window}")

    def update(self, batch: Any) -> Tensor | None:
        """Serves steps without images too, since their graph may be replayed with some."""
        images = sorted(
            (request * _REQUEST + first, request * _REQUEST + last)
            for request, spans in (batch.mm_req_doc_ranges or {}).items()
            for first, last in spans
        )
        longest = max((last + 1 - first for first, last in images), default=0)
        self._check_windows(longest, batch.causal)
        # A lone token has no later keys to see, and runs faster without ranges.
        if not batch.causal or (batch.max_query_len <= 1 and not envs.VLLM_BATCH_INVARIANT):
            return None

        # After drafts, only the GPU knows the lengths.
        ends, device = batch.query_start_loc[1:].long(), self._ranges.device
        rows = torch.arange(batch.num_actual_tokens, device=device)
        requests = torch.searchsorted(ends[:-1], rows, right=True)
        origins = requests * _REQUEST
        places = origins + rows + (batch.seq_lens[requests] - ends[requests])
        if images:
            columns = list(zip((-1, -1), *images, strict=True))  # so that each token follows one
            firsts, lasts = async_tensor_h2d(columns, device, torch.int64)
            latest = torch.searchsorted(firsts, places, right=True) - 1
            places = places.maximum(lasts[latest])
        self._ranges[: len(rows), 0] = 0  # sleep mode may have discarded it
        self._ranges[: len(rows), 1] = places - origins + 1
        return self._ranges
