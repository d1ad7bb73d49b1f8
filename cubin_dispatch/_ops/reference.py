"""Attention in float64, straight from its definition. It checks kernels and never replaces one."""

import math

import torch


def gather_tokens(pages: torch.Tensor, page_ids: torch.Tensor, length: int) -> torch.Tensor:
    """One request's [length, heads, width] tokens, from a [pages, slots, heads, width] pool."""
    used = page_ids[: -(-length // pages.shape[1])].long()
    if pages.element_size() == 1:  # torch cannot index 8-bit floats on every device
        return pages.view(torch.uint8)[used].view(pages.dtype).double().flatten(0, 1)[:length]
    return pages[used].double().flatten(0, 1)[:length]


def alibi_slopes(num_heads: int) -> torch.Tensor:
    """A geometric series for a power of two of the heads; the rest fall between its terms."""
    regular = 1 << (num_heads.bit_length() - 1)
    steps = [*range(1, regular + 1), *(i + 0.5 for i in range(num_heads - regular))]
    return 2 ** (torch.tensor(steps, dtype=torch.float64) * (-8 / regular))


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float,
    causal: bool = True,
    window_left: int | None = None,
    window_right: int | None = None,
    chunk_size: int | None = None,
    alibi: bool | torch.Tensor = False,
    sinks: torch.Tensor | None = None,
    soft_cap: float | None = None,
    draft_mask: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and base-2 LSE of one request, whose last query is at the last key's position.

    A boolean [q_len, q_len] `draft_mask` replaces causality among the last q_len keys, and a window
    then counts only the keys that it shows. A boolean [q_len, kv_len] `mask` narrows the others.
    `alibi` may be the heads' slopes.
    """
    (q_len, num_heads, width), (kv_len, num_kv_heads, _) = q.shape, k.shape
    grouped = q.double().view(q_len, num_kv_heads, num_heads // num_kv_heads, width)
    scores = torch.einsum("ihgd,jhd->ihgj", grouped, k.double()) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)

    keys = torch.arange(kv_len, device=q.device)
    positions = torch.arange(kv_len - q_len, kv_len, device=q.device)[:, None]
    if isinstance(alibi, torch.Tensor) or alibi:
        slopes = alibi if isinstance(alibi, torch.Tensor) else alibi_slopes(num_heads)
        slopes = slopes.to(scores).view(num_kv_heads, -1, 1)
        scores = scores + slopes * (keys - positions)[:, None, None]
    visible = (keys <= positions) | (not causal)
    if draft_mask is not None and (drafts := min(q_len, kv_len)):
        visible[:, -drafts:] = draft_mask[:, -drafts:]
        # A key's position is then its depth: the number of keys that the token sees before it.
        depths = torch.cat((visible[:, :-drafts], draft_mask), 1).cumsum(1).roll(1, 1)
        depths[:, 0] = 0
        keys, positions = depths[:, -kv_len:], depths[:, -q_len:].diagonal()[:, None]
    if window_left is not None:
        visible &= keys >= positions - window_left
    if window_right is not None:
        visible &= keys <= positions + window_right
    if chunk_size is not None:
        visible &= keys >= positions // chunk_size * chunk_size
    if mask is not None:
        visible &= mask
    scores = scores.masked_fill(~visible[:, None, None], -math.inf)

    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double().view(num_kv_heads, -1))
    weights = (scores - lse.masked_fill(lse.isneginf(), 0)[..., None]).exp()
    out = torch.einsum("ihgj,jhd->ihgd", weights, v.double())
    return out.flatten(1, 2), lse.flatten(1, 2) / math.log(2)


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """|got - want| / |want|; infinite if `got` holds a NaN, so that no comparison passes it."""
    distance = float((got.double() - want).norm())
    return math.inf if math.isnan(distance) else distance / max(float(want.norm()), 1e-30)
