"""Sums and logits at the edge of what the kernels' number formats hold, with known answers."""

import pytest
import torch

from cubin_dispatch import flashinfer
from tests.support.cases import BF16, E4M3, FP16, Case, packed_bits, same_bits
from tests.support.mla_cases import MlaCase, uniform_case
from tests.support.prefill_cases import E5M2, PrefillCase

WIDTHS = [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)]


def assert_near(tensor, value, rtol):
    want = torch.as_tensor(value, dtype=torch.float32, device="cuda").expand(tensor.shape)
    torch.testing.assert_close(tensor.float(), want, atol=0, rtol=rtol)


def by_token(values):
    return torch.as_tensor(values, device="cuda").float()[:, None, None]


@pytest.mark.parametrize("keys", [700, 32768, 131072])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(("head_dim", "head_dim_v"), WIDTHS)
def test_a_long_8_bit_prefill_loses_no_values(head_dim, head_dim_v, dtype, keys):
    case = PrefillCase([(70, keys)], dtype=dtype, head_dim=head_dim, head_dim_v=head_dim_v)
    case.query.fill_(0)
    case.fill("v", case.slots[0], 1.0)
    assert_near(case.run()[0], 1, rtol=4e-3)


def test_a_long_8_bit_prefill_under_a_custom_mask_loses_no_values():
    query = torch.zeros(5, 8, 128, device="cuda").to(E4M3)
    ones = torch.ones(65536, 2, 128, device="cuda").to(E4M3)
    mask = torch.ones(5, 65536, dtype=torch.bool, device="cuda")
    out = flashinfer.single_prefill_with_kv_cache(query, ones, ones, o_dtype=BF16, custom_mask=mask)
    assert_near(out, 1, rtol=4e-3)


def test_keys_far_below_a_sink_still_count_in_8_bit_prefill():
    """The sink's weight is 2^20 of another's, so the others hold a ninth of the softmax."""
    case = PrefillCase([(1, 131073)], dtype=E4M3)
    case.query.fill_(1)
    for name, sink, others in (("k", 1.0, 0.0), ("v", 0.0, 1.0)):
        case.fill(name, case.slots[0], others)
        case.fill(name, case.slots[0][:1], sink)
    assert_near(case.run(softmax_scale=20 / 128 / 1.442695)[0], 1 / 9, rtol=2e-2)


def test_8_bit_prefill_gives_the_same_bits_however_a_long_prompt_is_cut():
    case = PrefillCase([(3000, 4000)], dtype=E4M3)
    options = {"batch_invariant": True, "window_left": 2500}
    whole = case.run(**options)[0]
    for start, end in ((0, 530), (530, 1307), (1307, 3000)):
        part = PrefillCase([(end - start, 1000 + end)], dtype=E4M3)
        part.query, part.k, part.v = case.query[start:end], case.k, case.v
        part.page_table = case.page_table
        assert same_bits(part.run(**options)[0], whole[start:end])


LARGE = [(FP16, 7000), (FP16, 60000), (BF16, 7000), (BF16, 3e6), (BF16, 1e15), (E4M3, 448)]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("keys", [3, 1000])
@pytest.mark.parametrize(("dtype", "magnitude"), LARGE)
@pytest.mark.parametrize("kernel", ["decode", "prefill"])
def test_equal_large_logits_average_the_values(kernel, dtype, magnitude, keys, sign):
    case = PrefillCase([(1, keys)], dtype=dtype)
    values = torch.arange(keys) % 3 + 1.0
    case.query.fill_(sign * magnitude)
    case.fill("k", case.slots[0], float(magnitude))
    case.fill("v", case.slots[0], by_token(values))
    run = PrefillCase.run if kernel == "prefill" else Case.run
    for scale in (0.0884, 0.31, 77.7):
        assert_near(run(case, softmax_scale=scale)[0], values.mean(), rtol=1e-2)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("keys", [3, 1000])
@pytest.mark.parametrize(("dtype", "magnitude"), LARGE[2:])
def test_equal_large_logits_keep_mla_finite(dtype, magnitude, keys, sign):
    case = uniform_case([magnitude] * keys, query=sign * magnitude, dtype=dtype)
    for scale in (0.0722, 0.31, 77.7):
        assert_near(case.run(softmax_scale=scale)[0], magnitude, rtol=1e-2)


def test_a_row_with_large_logits_changes_no_bit_of_its_neighbours():
    case = PrefillCase([(40, 900)])
    before = case.run()[0]
    case.query[7] *= 1e9
    after = case.run()[0]
    case.compare(after)
    after[7] = before[7]
    assert same_bits(after, before)


@pytest.mark.parametrize("unit", [1.0, 2.0**-60, 2.0**60])
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("heads", [16, 128])
def test_mla_keeps_what_is_left_when_its_splits_cancel(heads, batch_invariant, unit):
    values = [64.5 * unit, 64 * unit, 64 * unit, 64 * unit] * 2048 + [-64 * unit] * 8192
    out, _ = uniform_case(values, heads=heads).run(batch_invariant=batch_invariant)
    assert_near(out, 0.0625 * unit, rtol=1e-2)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("latent_dim", [256, 512])
def test_the_halves_of_a_split_mla_row_may_differ_in_magnitude(latent_dim, batch_invariant):
    case = MlaCase([9000, 300], latent_dim=latent_dim)
    case.query[..., : latent_dim // 2] = 0
    case.cache[..., : latent_dim // 2] *= 2.0**40
    out, _ = case.run(batch_invariant=batch_invariant)
    want, _ = case.expected(softmax_scale=192**-0.5)
    for got, half in zip(out.chunk(2, -1), want.chunk(2, -1), strict=True):
        assert (got - half).norm() <= 4e-3 * half.norm()


def decode_tree(case, mask, window_left):
    return flashinfer.decode.xqa_batch_decode_with_kv_cache(
        case.query, (case.k, case.v), None, case.page_table, case.kv_lens, max(case.lens),
        128**-0.5, window_left=window_left, q_len_per_req=len(mask),
        mask=packed_bits(mask).expand(len(case.lens), -1, -1).contiguous().cuda(),
    )  # fmt: skip


def tree_mask(parents):
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent is not None:
            mask[node] |= mask[parent]
    return mask


@pytest.mark.parametrize(
    ("parents", "drafts", "window_left", "want"),
    [
        ([None, 0, 0, 0], [8, 9, 9, 9], 3, [6.5, 7.5, 7.5, 7.5]),
        ([None, 0, 0, 1, 3], [8, 9, 20, 10, 11], 1, [7.5, 8.5, 14, 9.5, 10.5]),
        ([None, 0, 0], [8, 9, 20], 0, [8, 9, 20]),
    ],
)
def test_a_draft_tokens_position_is_its_depth(parents, drafts, window_left, want):
    case = Case([8 + len(drafts)], q_len=len(drafts))
    case.query.fill_(0)
    case.v.flatten(0, 1)[case.slots[0]] = by_token([*range(8), *drafts]).to(BF16)
    mask = tree_mask(parents)
    assert_near(decode_tree(case, mask, window_left), by_token(want), rtol=4e-3)
    reference, _ = case.expected(draft_masks=[mask.cuda()], window_left=window_left)
    assert_near(reference, by_token(want), rtol=1e-6)


@pytest.mark.parametrize("window_left", [0, 2, 30, 100, 1000])
def test_windows_over_a_wide_and_deep_tree(window_left):
    mask = tree_mask([None, *(max(node - 1 - node % 3, 0) for node in range(1, 70))])
    case = Case([70, 150, 2050], q_len=70, heads=2)
    out = decode_tree(case, mask, window_left)
    case.compare(out, draft_masks=[mask.cuda()] * 3, window_left=window_left)
