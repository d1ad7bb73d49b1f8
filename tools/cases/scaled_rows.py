"""vLLM's `fp8_ds_mla` rows: 512 columns in e4m3, a float32 scale for each 128, and 64 in bf16."""

import math

import torch
from torch import Tensor

LATENT_DIM, BLOCK_COLUMNS = 512, 128
_PART_BYTES = (LATENT_DIM, 16, 128)
ROW_BYTES = sum(_PART_BYTES)


def pack_scaled_rows(keys: Tensor) -> Tensor:
    """uint8 [..., 656], from 576 columns. With 512, the rotary bytes hold NaN."""
    blocks = keys[..., :LATENT_DIM].float().unflatten(-1, (-1, BLOCK_COLUMNS))
    scales = blocks.abs().amax(-1) / torch.finfo(torch.float8_e4m3fn).max
    latent = (blocks / scales.clamp_min(1e-37)[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    rotary = keys.new_full((*keys.shape[:-1], 64), math.nan, dtype=torch.bfloat16)
    if keys.shape[-1] > LATENT_DIM:
        rotary.copy_(keys[..., LATENT_DIM:])
    return torch.cat([part.view(torch.uint8) for part in (latent, scales, rotary)], -1)


def unpack_scaled_rows(rows: Tensor) -> Tensor:
    """Their 576 columns, exactly, in float64."""
    dtypes = (torch.float8_e4m3fn, torch.float32, torch.bfloat16)
    parts = zip(rows.view(torch.uint8).split(_PART_BYTES, -1), dtypes, strict=True)
    latent, scales, rotary = (part.contiguous().view(dtype).double() for part, dtype in parts)
    return torch.cat((latent * scales.repeat_interleave(BLOCK_COLUMNS, -1), rotary), -1)
