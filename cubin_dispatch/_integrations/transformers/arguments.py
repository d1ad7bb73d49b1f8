"""Checks what a model hands to its attention function, beside the mask."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.problem import DType
from cubin_dispatch.selectors._hopper.index import head_dim_step

_DTYPES = (torch.bfloat16, torch.float16)
_HEAD_DIM_STEP = head_dim_step(DType.BF16)

# Models pass on whatever they were called with. These have had their effect by now, or have none
# on attention. Any other name might be a new model's way to change the result.
_WITHOUT_EFFECT = {
    "cache_position", "position_ids", "position_embeddings", "seq_idx", "past_key_values",
    "use_cache", "token_type_ids", "mm_token_type_ids", "decoder_input_ids", "shared_kv_states",
    "labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "logits_indices",
    "logits_processor_args", "return_dict", "output_hidden_states", "output_router_logits",
    "max_length_q", "max_length_k", "max_seqlen", "max_seqlen_k", "deterministic",
    "grid_thw", "interpolate_pos_encoding",
}  # fmt: skip
_MODEL_INPUTS = ("input_", "image_", "pixel_", "video_", "vision_")
_SPARSE = "it picks keys for each token, which these kernels do not"
_REASONS = {
    "dropout": "the kernels are for inference. Call model.eval()",
    "output_attentions": 'the weights are never stored. Use attn_implementation="eager"',
    "position_bias": 'no kernel adds a bias to the logits. Use attn_implementation="sdpa"',
    "indices": f'{_SPARSE}. Use attn_implementation="sdpa"',
    "block_indices": f'{_SPARSE}. Use attn_implementation="sdpa"',
    "cache": "it is no Cache, and comes without the indices of continuous batching",
}
_UNKNOWN = "it might change the result. Leave it out, or use another attn_implementation"


def refuse_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name in _WITHOUT_EFFECT or value is None or value is False:
            continue
        if name == "cache" and isinstance(value, Cache):  # past_key_values, as 5.24 renamed it
            continue
        if not name.startswith(_MODEL_INPUTS) and (name != "dropout" or value):
            raise UnsupportedProblemError(
                f"cubin_dispatch does not take {name}: {_REASONS.get(name, _UNKNOWN)}."
            )


def _refuse_gradients(*tensors: Tensor | None) -> None:
    if any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise UnsupportedProblemError(
            "cubin_dispatch has no backward pass, but this attention needs gradients. Run the "
            'model under torch.no_grad(), or train with attn_implementation="sdpa".'
        )


def checked(
    query: Tensor, key: Tensor, value: Tensor, s_aux: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Q, K, V and the sinks, in the dtypes that the kernels take."""
    if torch.is_grad_enabled():
        _refuse_gradients(query, key, value, s_aux)
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if query.dtype not in _DTYPES:
        raise UnsupportedProblemError(
            f"The model's attention is in {query.dtype}, which no kernel takes. Load it with "
            "dtype=torch.bfloat16 or torch.float16, or run it under torch.autocast."
        )
    return query, key, value, None if s_aux is None else s_aux.float()


def with_kernel_rows(heads: Tensor) -> Tensor:
    """Copies only for a head_dim that is no multiple of 8, or a transposed last axis."""
    if missing := -heads.shape[-1] % _HEAD_DIM_STEP:
        return pad(heads, (0, missing)).contiguous()
    return heads if heads.stride(-1) == 1 else heads.contiguous()
