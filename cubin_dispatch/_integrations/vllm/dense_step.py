"""What the dense layers of one step have in common."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from cubin_dispatch._integrations.vllm.declare import refuse
from cubin_dispatch._integrations.vllm.images import IMAGES, ImageRanges


@dataclass  # without slots, since vLLM's chunked attention adds an attribute
class Step:
    """Each tensor lies at the same address in every step, so that a captured graph follows it."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    max_query_len: int
    causal: bool
    key_ranges: Tensor | None  # in place of causality, for the layers that heed images
    context_lens: Tensor | None  # with decode context parallelism, this rank's earlier tokens


class DenseBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._ranks, self._rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        layers = [vllm_config.compilation_config.static_forward_context[x] for x in layer_names]
        heeding = [layer for layer in layers if getattr(layer, "use_mm_prefix", True)]
        self._heeds_images, self._images = bool(heeding), None
        if heeding and vllm_config.model_config.is_mm_prefix_lm:
            if self._ranks > 1:
                refuse(f"{IMAGES} under decode context parallelism")
            self._images = ImageRanges(heeding, vllm_config, device)
        self.supports_draft_decode_metadata_update = self._ranks == 1 and self._images is None
        if self._ranks > 1:  # padding can give a batch a request for each token
            most = vllm_config.scheduler_config.max_num_batched_tokens
            self._context_lens = torch.zeros(most, dtype=torch.int32, device=device)

    def _local_context_lens(self, batch: Any) -> Tensor:
        earlier = (batch.seq_lens - batch.query_start_loc.diff()).clamp(min=0)
        interleave = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
        local = get_dcp_local_seq_lens(earlier, self._ranks, self._rank, interleave)
        return self._context_lens[: len(local)].copy_(local)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            refuse("causality that differs among requests")
        # A graph that was captured without ranges would ignore them.
        has_ranges = any((batch.mm_req_doc_ranges or {}).values())
        if has_ranges and self._heeds_images and self._images is None:
            refuse("blocks of tokens that see one another, though its config declares none")
        return Step(
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            max(int(batch.max_query_len), 1),
            batch.causal,
            self._images.update(batch) if self._images else None,
            self._local_context_lens(batch) if self._ranks > 1 else None,
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """On one rank and without images, a step holds only the runner's own tensors."""
