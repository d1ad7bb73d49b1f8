"""A batch's results in float64, many requests at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from torch import Tensor

from cubin_dispatch._ops.reference import alibi_slopes
from tools.cases.batch import ITEM_LEN, Batch
from tools.cases.spec import Spec

_BLOCK_TOKENS = 64
_DRAFT_TOKENS = 16
_STEP_ELEMENTS = 1 << 26  # of the largest float64 tensor
_IDLE_KEYS = 1024  # so much padding costs less than another step


@dataclass(frozen=True)
class Expected:
    tokens: Tensor  # rows of the query
    owners: Tensor  # the request of each
    out: Tensor
    lse: Tensor


def expected(batch: Batch, most_tokens: int | None = None) -> Expected:
    """For all query tokens, or for `most_tokens` evenly spread ones, the last included."""
    count, device = batch.q_starts[-1], batch.device
    tokens = torch.linspace(count - 1, 0, min(most_tokens or count, count), dtype=torch.float64)
    tokens = tokens.round().long().flip(0)
    shape = (len(tokens), batch.spec.heads)
    lse = torch.full(shape, math.nan, dtype=torch.float64, device=device)
    out = lse.new_full((*shape, batch.spec.widths[1]), math.nan)
    for blocks, keys in _steps(batch, batch.owners[tokens].tolist()):
        rows = blocks.to(device)
        out[rows], lse[rows] = _attend(batch, tokens[blocks], keys)
    return Expected(tokens.to(device), batch.owners[tokens].to(device), out, lse)


def _steps(batch: Batch, owners: list[int]) -> Iterator[tuple[Tensor, int]]:
    """[blocks, tokens] indices into `owners`, and the most keys. A block's tokens share keys."""
    spec, blocks = batch.spec, []
    size = 1 if spec.top_k else _BLOCK_TOKENS
    for request, run in groupby(range(len(owners)), owners.__getitem__):
        indices, keys = list(run), spec.top_k or max(spec.kv_lens[request], 1)
        blocks += [(keys, indices[i : i + size]) for i in range(0, len(indices), size)]
    # Blocks are padded to the longest, so decode rows, drafts and chunks go apart.
    for least, most in pairwise((0, 1, _DRAFT_TOKENS, _BLOCK_TOKENS)):
        if alike := [block for block in blocks if least < len(block[1]) <= most]:
            yield from _padded_steps(spec, sorted(alike, reverse=True))


def _padded_steps(spec: Spec, blocks: list[tuple[int, list[int]]]) -> Iterator[tuple[Tensor, int]]:
    width = max(len(indices) for _, indices in blocks)
    while blocks:
        keys, rows, columns = blocks[0][0], width * spec.heads, max(spec.widths)
        elements = max(keys * rows, keys * spec.kv_heads * columns, rows * columns)
        step = blocks[: max(_STEP_ELEMENTS // elements, 1)]
        step = [block for block in step if 2 * block[0] + _IDLE_KEYS > keys]
        blocks = blocks[len(step) :]
        yield torch.tensor([(indices + indices[-1:] * width)[:width] for _, indices in step]), keys


def _gather(tokens: Tensor, rows: Tensor) -> Tensor:
    """torch cannot index 8-bit floats on every device."""
    return tokens.contiguous().view(torch.int64)[rows].view(tokens.dtype).double()


def _attend(batch: Batch, tokens: Tensor, key_count: int) -> tuple[Tensor, Tensor]:
    spec, options, device = batch.spec, batch.spec.options, batch.device
    keys, owners = torch.arange(key_count, device=device), batch.owners[tokens[:, :1]]
    positions = batch.positions[tokens].to(device)[..., None]
    if spec.top_k:
        rows = batch.listed[tokens[:, 0].to(device)]
        visible = rows[:, None] >= 0
    else:
        exists = keys < torch.tensor(spec.kv_lens)[owners].to(device)
        rows = (torch.tensor(batch.kv_starts)[owners].to(device) + keys) * exists
        visible = exists[:, None] & _visible(batch, tokens, keys, positions)

    q = _gather(batch.query, tokens.to(device)).unflatten(2, (spec.kv_heads, -1))
    k = _gather(batch.keys, rows)
    v = k[..., : spec.widths[1]] if batch.values is None else _gather(batch.values, rows)
    scores = torch.einsum("bihgd,bjhd->bhigj", q * spec.softmax_scale, k)
    if cap := options.get("soft_cap"):
        scores = cap * torch.tanh(scores / cap)
    if options.get("alibi") or spec.has_alibi_slopes:
        slopes = alibi_slopes(spec.heads) if batch.alibi_slopes is None else batch.alibi_slopes
        slopes = slopes.to(scores).view(spec.kv_heads, 1, -1, 1)
        scores = scores + slopes * (keys - positions)[:, None, :, None]
    scores.masked_fill_(~visible[:, None, :, None], -math.inf)
    lse = scores.logsumexp(-1)
    if batch.sinks is not None:
        lse = torch.logaddexp(lse, batch.sinks.double().view(spec.kv_heads, 1, -1))
    weights = scores.sub_(lse.nan_to_num(neginf=0.0)[..., None]).exp_()
    out = torch.einsum("bhigj,bjhd->bihgd", weights, v) * options.get("out_scale", 1.0)
    unit = 1 if options.get("lse_base") == "ln" else math.log(2)
    return out.flatten(2, 3), lse.transpose(1, 2).flatten(2) / unit


def _visible(batch: Batch, tokens: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    """[blocks, tokens, keys], whatever the requests' lengths."""
    spec, options, owners = batch.spec, batch.spec.options, batch.owners[tokens]

    def column(values: Tensor) -> Tensor:
        return values.to(batch.device)[..., None]

    visible = (keys <= positions) | (not options.get("causal", True))
    key_positions = keys
    if spec.mask == "tree":
        drafts, ancestors = keys - column(batch.cached[tokens]), batch.ancestors[tokens]
        ancestors, last = ancestors.to(batch.device), ancestors.shape[-1] - 1
        visible = (drafts < 0) | ancestors.gather(2, drafts.clamp(0, last))
        key_positions = visible.cumsum(2) - 1  # a draft's position is its depth
    elif spec.mask in ("bits", "blocks"):
        lens, starts = torch.tensor(spec.kv_lens)[owners], torch.tensor(batch.bit_starts)[owners]
        bits = column(starts + batch.places[tokens] * lens) + keys
        visible &= batch.bits[bits.clamp(max=len(batch.bits) - 1)]
    elif spec.mask == "items":
        prefixes = column(batch.prefix_lens[owners])
        visible &= (keys < prefixes) | (keys > positions - (positions - prefixes) % ITEM_LEN)
    elif batch.key_ranges is not None:
        begins, ends = map(column, batch.key_ranges[tokens].unbind(-1))
        visible &= (begins <= keys) & (keys < ends)
    if (window := options.get("window_right")) is not None:
        visible &= keys <= positions + window
    if (window := options.get("window_left")) is not None:
        visible &= key_positions >= positions - window
    if chunk := options.get("chunk_size"):
        visible &= keys >= positions // chunk * chunk
    return visible
