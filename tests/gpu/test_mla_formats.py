"""MLA over every kind of cache, query, page and mask, against float64."""

import math

import pytest
import torch

import cubin_dispatch
from tests.support.cases import BF16, E4M3, FP16, packed_bits, same_bits
from tests.support.mla_cases import SCALE, MlaCase, SparseMlaCase, uniform_case
from tools.cases.scaled_rows import pack_scaled_rows

FORMATS = {
    "bf16": {"dtype": BF16},
    "fp16": {"dtype": FP16},
    "e4m3": {"dtype": E4M3},
    "bf16_over_e4m3": {"dtype": BF16, "kv_dtype": E4M3},
    "fp16_over_e4m3": {"dtype": FP16, "kv_dtype": E4M3},
    "scaled": {"scaled": True},
}
PLAIN = [name for name in FORMATS if name != "scaled"]
MIXED = [1, 17, 64, 0, 65, 700, 3000]


def formats(*names):
    return pytest.mark.parametrize("kind", [FORMATS[name] for name in names], ids=names)


every_format, widening_formats = formats(*FORMATS), formats("bf16_over_e4m3", "scaled")
thin_and_wide = pytest.mark.parametrize("heads", [16, 128])
dense_and_sparse = pytest.mark.parametrize("top_k", [None, 2048])


def case_of(lens, top_k=None, **options):
    return SparseMlaCase(lens, top_k, **options) if top_k else MlaCase(lens, **options)


@every_format
@dense_and_sparse
@pytest.mark.parametrize("heads", [5, 16, 24, 64, 128])
def test_formats(heads, top_k, kind):
    case = case_of(MIXED, top_k, heads=heads, **kind)
    case.check(sinks=torch.linspace(-2, 9, heads, device="cuda"), out_scale=0.5)


@formats(*PLAIN)
@dense_and_sparse
@thin_and_wide
@pytest.mark.parametrize("rotary_dim", [64, 0])
def test_256_latent_columns(rotary_dim, heads, top_k, kind):
    case_of(MIXED, top_k, heads=heads, latent_dim=256, rotary_dim=rotary_dim, **kind).check()


@every_format
@dense_and_sparse
@thin_and_wide
def test_no_rotary_part(heads, top_k, kind):
    """The cache is a slice, so that NaN follows each row."""
    case = case_of(MIXED, top_k, heads=heads, rotary_dim=0, **kind)
    width = case.cache.shape[-1]
    wider = torch.cat([case.cache, case.cache], -1)
    wider.view(torch.uint8)[..., width * wider.element_size() :] = 0xFF
    case.use_cache(wider[..., :width])
    case.check()


@formats("bf16", "e4m3", "scaled")
@thin_and_wide
@pytest.mark.parametrize("page_size", [1, 3, 8, 48, 100])
def test_any_page_size(page_size, heads, kind):
    MlaCase([15, 33, 1500, 0, 129], heads=heads, page_size=page_size, **kind).check()


@formats(*PLAIN)
@pytest.mark.parametrize("apart", [["query"], ["cache"], ["query", "cache"]], ids="+".join)
@pytest.mark.parametrize(("heads", "q_len", "top_k"), [(8, 2, None), (24, 3, None), (128, 1, 256)])
def test_rotary_parts_as_tensors_of_their_own(heads, q_len, top_k, apart, kind):
    case_of([3, 66, 900], top_k, heads=heads, q_len=q_len, apart=apart, **kind).check()


@every_format
@thin_and_wide
def test_a_query_whose_latent_part_has_its_heads_outermost(heads, kind):
    case = MlaCase([70, 900, 5], heads=heads, **kind)
    latent = case.query[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
    got = cubin_dispatch.mla_decode(
        (latent, case.query[..., 512:]), *case.args[1:], softmax_scale=SCALE
    )
    assert same_bits(got, case.run()[0])


@formats("bf16", "e4m3", "bf16_over_e4m3", "scaled")
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("page_size", "top_k"), [(64, None), (1, None), (64, 100)])
@pytest.mark.parametrize(("heads", "q_len"), [(2, [1, 8, 0, 3, 2, 5]), (96, 4)], ids=str)
def test_several_query_tokens(heads, q_len, page_size, top_k, causal, kind):
    lens = [8, 66, 64, 2, 129, 2050]
    case_of(lens, top_k, heads=heads, q_len=q_len, page_size=page_size, **kind).check(causal=causal)


def test_four_tokens_that_all_see_every_key():
    out, _ = uniform_case(range(8), q_len=4).run(causal=False)
    assert (out == 3.5).all()


@formats("bf16", "e4m3", "bf16_over_e4m3", "scaled")
@pytest.mark.parametrize("page_size", [64, 1])
@pytest.mark.parametrize(
    ("heads", "q_len"), [(2, [8, 1, 0, 5]), (16, 7), (3, [70, 33, 2, 100])], ids=str
)
def test_draft_masks(heads, q_len, page_size, kind):
    case = MlaCase([130, 64, 9, 3000], heads=heads, q_len=q_len, page_size=page_size, **kind)
    most = max(case.q_lens)
    bits = torch.rand(case.starts[-1], most, generator=torch.Generator().manual_seed(0)) < 0.5
    masks = [rows[:, : len(rows)].cuda() for rows in bits.split(case.q_lens)]
    case.compare(*case.run(draft_mask=packed_bits(bits).cuda()), draft_masks=masks)


@every_format
@pytest.mark.parametrize("out_dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_either_output_dtype(batch_invariant, out_dtype, kind):
    case = MlaCase([40, 9000], **kind)
    case.compare(*case.run(out_dtype=out_dtype, batch_invariant=batch_invariant))


@formats("fp16", "e4m3", "bf16_over_e4m3", "scaled")
@pytest.mark.parametrize("page_size", [64, 1])
@thin_and_wide
def test_batch_invariance(heads, page_size, kind):
    case = MlaCase([9000, 70, 3000], heads=heads, q_len=[1, 3, 2], page_size=page_size, **kind)
    out, lse = case.run(batch_invariant=True)
    case.compare(out, lse)
    alone = cubin_dispatch.mla_decode(
        case.query[:1], case.cache, case.page_table, case.kv_lens, softmax_scale=SCALE,
        batch_invariant=True,
    )  # fmt: skip
    assert same_bits(alone, out[:1])


@widening_formats
@pytest.mark.parametrize(
    ("lens", "heads"),
    [([40_000], 16), ([20_000], 128), ([0, 1, 70] * 400 + [9000], 2), ([0, 1, 70] * 200, 128)],
    ids=["one", "one-wide", "many", "many-wide"],
)
def test_widening_with_every_way_of_dividing_the_batch(lens, heads, kind):
    MlaCase(lens, heads=heads, **kind).check()


@widening_formats
@thin_and_wide
@pytest.mark.parametrize("scale", [0.0, -0.05, 2.0])
def test_widening_with_any_softmax_scale(scale, heads, kind):
    MlaCase([5, 900], heads=heads, **kind).check(softmax_scale=scale)


@widening_formats
@thin_and_wide
def test_query_rows_far_outside_the_range_of_fp16(heads, kind):
    case = MlaCase([5, 900], heads=heads, **kind)
    case.query[0] *= 2.0**-60
    case.query[1] *= 2.0**40
    case.query[1, 1::2] *= 2.0**-3
    case.check(softmax_scale=SCALE * 2.0**-40)


@widening_formats
@pytest.mark.parametrize("heads", [8, 40])
@pytest.mark.parametrize("growth", [0.05, 3.0, -3.0])
def test_widened_logits_that_keep_growing_or_falling(growth, heads, kind):
    case = MlaCase([700] * 140, heads=heads, **kind)
    case.query[..., -1] = torch.linspace(0.5, 1, heads, device="cuda") * growth / SCALE
    cache = case.k[:, :, 0].float()
    for slots in case.slots:
        cache.flatten(0, 1)[slots, -1] = torch.arange(-350.0, 350, device="cuda")
    case.use_cache(pack_scaled_rows(cache) if "scaled" in kind else cache.to(E4M3))
    case.check()


@thin_and_wide
@pytest.mark.parametrize("size", [2.0**-30, 1.0, 2.0**30])
def test_each_block_of_a_scaled_row_has_its_own_scale(size, heads):
    case = SparseMlaCase([3, 200, 5000] + [100] * 8, 2048, heads=heads, scaled=True)
    torch.manual_seed(0)
    scales = case.cache[..., 512:528].view(torch.float32)
    scales *= size * torch.exp2(-12 * torch.rand_like(scales))
    scales[torch.rand_like(scales) < 0.2] *= -1
    scales[torch.rand_like(scales[..., 0]) < 0.1] = 0
    case.cache[..., 528:].view(BF16).mul_(size)
    case.use_cache(case.cache)
    case.check(softmax_scale=SCALE / size)


@widening_formats
@thin_and_wide
@pytest.mark.parametrize("entry", [1 << 24, -5, -(1 << 31)])
@pytest.mark.parametrize("top_k", [None, 256])
def test_a_bad_entry_of_gathered_rows_gives_nan_to_its_request_alone(top_k, entry, heads, kind):
    case = case_of([900, 900], top_k, heads=heads, page_size=3, **kind)
    want, _ = case.run()
    case.page_table[0, 70] = entry
    out, lse = case.run()
    assert out[0].isnan().all()
    assert lse[0].isnan().all()
    assert same_bits(out[1], want[1])


@widening_formats
@thin_and_wide
def test_a_nan_in_one_query_row_stays_there(heads, kind):
    case = MlaCase([900], heads=heads, **kind)
    case.query[0, 3, 100] = math.nan
    is_nan = case.run()[0][0].isnan()
    assert is_nan[3].all()
    assert is_nan.sum() == is_nan[3].sum()
