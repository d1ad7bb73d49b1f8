"""Prefill under a mask of bits, and under the items of multi-item scoring."""

from itertools import accumulate

import pytest
import torch

from cubin_dispatch._ops.masks import pack_bits
from tests.support import raw_calls
from tests.support.cases import int32, same_bits
from tests.support.prefill_cases import DTYPE_PAIRS, PrefillCase

REQUESTS = [(1, 1), (0, 9), (37, 37), (3, 0), (130, 531), (700, 1001)]


def random_masks(case):
    """Some rows see nothing, and others nothing in their first tiles."""
    generator = torch.Generator("cuda").manual_seed(0)
    masks = [
        torch.rand(shape, generator=generator, device="cuda") < 0.4
        for shape in zip(case.q_lens, case.lens, strict=True)
    ]
    for mask in masks:
        mask[2::7] = False
        mask[3::5, :300] = False
    return masks


def flat(masks):
    starts = [0, *accumulate(mask.numel() for mask in masks)]
    return {
        "mask_bits": pack_bits(torch.cat([mask.flatten() for mask in masks])),
        "mask_offsets": torch.tensor(starts, device="cuda"),
    }


def padded(case, masks):
    grid = torch.ones(len(masks), max(case.q_lens), max(case.lens), dtype=torch.bool, device="cuda")
    for rows, mask in zip(grid, masks, strict=True):
        rows[: mask.shape[0], : mask.shape[1]] = mask
    return grid


@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize(("dtype", "kv_dtype"), DTYPE_PAIRS)
def test_every_kernel(dtype, kv_dtype, widths):
    case = PrefillCase(
        REQUESTS, dtype=dtype, kv_dtype=kv_dtype, head_dim=widths[0], head_dim_v=widths[1]
    )
    masks = random_masks(case)
    case.compare(*raw_calls.run(case, **flat(masks), causal=False), masks=masks, causal=False)


@pytest.mark.parametrize("page_size", [None, 1])
@pytest.mark.parametrize("options", [{}, {"window_left": 200, "soft_cap": 20.0}, {"alibi": True}])
def test_bits_narrow_the_other_masks(page_size, options):
    case = PrefillCase(REQUESTS, page_size=page_size, heads=14)
    masks = random_masks(case)
    for form in (flat(masks), {"mask_bits": pack_bits(padded(case, masks))}):
        case.compare(*raw_calls.run(case, **form, **options), masks=masks, **options)


@pytest.mark.parametrize("shape", [(1, 1500, 1700), (2, 1, 1700), (1, 1, 1700)])
def test_one_mask_for_all_requests_or_all_tokens(shape):
    case = PrefillCase([(1500, 1700), (900, 1000)])
    grid = torch.rand(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(0)) < 0.5
    whole = grid.expand(2, 1500, 1700)
    masks = [whole[0], whole[1, :900, :1000]]
    case.compare(*raw_calls.run(case, mask_bits=pack_bits(grid)), masks=masks)


def test_a_mask_that_is_too_short_gives_nan():
    case = PrefillCase([(10, 16), (20, 100)])
    masks = random_masks(case)
    bits, grid = flat(masks), pack_bits(padded(case, masks))
    for form in (
        bits | {"mask_bits": bits["mask_bits"][:-1]},
        bits | {"mask_offsets": torch.tensor([0, -8], device="cuda")},
        bits | {"mask_offsets": torch.tensor([0, 2**63 - 1], device="cuda")},
        {"mask_bits": grid[:, :19]},
        {"mask_bits": grid[:, :, :12]},
    ):
        out, _ = raw_calls.run(case, **form)
        assert out[10:].isnan().all() and not out[:10].isnan().any()
    assert raw_calls.run(case, **bits | {"mask_bits": bits["mask_bits"][:0]})[0].isnan().all()


def items(case, prefixes, item_len):
    """Each item is a delimiter, at position 0 of the item, and then its tokens."""
    positions = torch.arange(max(case.lens), device="cuda") % item_len
    masks = []
    for q_len, kv_len, prefix in zip(case.q_lens, case.lens, prefixes, strict=True):
        keys = torch.arange(kv_len, device="cuda")
        rows = keys[kv_len - q_len :, None]
        masks.append((keys < prefix) | (keys > rows - (rows - prefix) % item_len))
    positions = positions.to(torch.int16).repeat(len(prefixes), 1)
    return masks, {"prefix_lens": int32(prefixes, "cuda"), "item_positions": positions}


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("item_len", [3, 50, 333])
def test_an_item_sees_the_prefix_and_itself(page_size, item_len):
    case = PrefillCase([(40, 40), (500, 900), (1300, 1300), (9, 9)], page_size=page_size)
    masks, given = items(case, [0, 450, 131, 20], item_len)
    case.compare(*raw_calls.run(case, **given), masks=masks)


def test_too_few_item_positions_give_nan():
    case = PrefillCase([(30, 30), (60, 60)])
    _, given = items(case, [10, 10], 5)
    out, _ = raw_calls.run(case, **given | {"item_positions": given["item_positions"][:, :49]})
    assert out[30:].isnan().all() and not out[:30].isnan().any()


@pytest.mark.parametrize(("dtype", "kv_dtype"), DTYPE_PAIRS)
@pytest.mark.parametrize("options", [{}, {"window_left": 1500}])
def test_earlier_items_are_skipped_however_far_a_token_reaches(dtype, kv_dtype, options):
    case = PrefillCase([(3000, 3000), (700, 2500)], dtype=dtype, kv_dtype=kv_dtype, head_dim=64)
    masks, given = items(case, [200, 0], 20)
    given["item_positions"][0, 2222 - 200] = 1400
    masks[0][2222, 2222 - 1399 : 2223] = True
    case.compare(*raw_calls.run(case, **given, **options), masks=masks, **options)


@pytest.mark.archs(90)
def test_keys_of_earlier_items_are_not_read():
    case = PrefillCase([(100, 3000)])
    _, given = items(case, [200], 20)
    want, _ = raw_calls.run(case, **given)
    case.page_table[0, 20:170] = -1
    assert same_bits(raw_calls.run(case, **given)[0], want)
