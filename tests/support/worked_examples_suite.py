"""Results that can be worked out by hand: Q is 0, and each value is its own position.

Like wrapper_suite.py, it is for a file that gives a `device` fixture.
"""

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.support.calls import fields_of
from tests.support.cases import BF16, E4M3, FP16, int32, packed_bits
from tests.support.prefill_calls import context, fmha_v2
from tests.support.unemulated import launches_of
from tests.support.wrapper_cases import PREFILLS, WRAPPERS, Batch, workspace


def counting(kind, q_len, kv_len, device, **options):
    options = {"heads": 4, "kv_heads": 1, "dtype": FP16, **options}
    case = Batch(kind, [(q_len, kv_len)], device=device, **options)
    case.query.zero_()
    case.fill("v", case.slots[0], torch.arange(float(kv_len), device=device).view(-1, 1, 1))
    return case


def means_of(out):
    """Of each token, where all of its heads and columns agree."""
    assert (out == out[:, :1, :1]).all()
    return out[:, 0, 0].tolist()


def _in_fmha_v2(device):
    call = fmha_v2("SEPARATE_Q_K_V", counting("ragged", 6, 6, device))
    return call(mask_mode="bidirectional_sliding_window", window_left=1)


def _in_context(device):
    return context(counting("paged", 6, 6, device))(causal=False, window_left=1, window_right=1)


def _as_variable_windows(device):
    starts, ends = int32([0, 0, 1, 2, 3, 4], device), int32([1, 2, 3, 4, 5, 5], device)
    call = context(counting("paged", 6, 6, device))
    return call(variable_window_token_starts=starts, variable_window_token_ends=ends)


def _in_the_decode_wrapper(device):
    case = counting("decode", 6, 6, device)
    return case.planned(window_left=1, window_right=1).run(*case.tensors)


@pytest.mark.parametrize(
    "attend", [_in_fmha_v2, _in_context, _as_variable_windows, _in_the_decode_wrapper]
)
def test_one_token_to_each_side(device, attend):
    assert means_of(attend(device)) == [0.5, 1, 2, 3, 4, 4.5]


def test_four_drafts_that_see_all_eight_keys(device):
    case = counting("decode", 4, 8, device)
    everything = packed_bits(torch.ones(4, 4, dtype=torch.bool)).to(device)
    paged = (*case.tensors, case.page_table, case.kv_lens)
    assert means_of(case.planned(is_causal=False).run(*case.tensors)) == [3.5] * 4
    assert means_of(cubin_dispatch.decode(*paged, q_len=4, draft_mask=everything)) == [3.5] * 4


def test_a_tree_of_drafts_sees_the_cache_and_its_ancestors(device):
    """Keys 5 and 6 are children of 4, and 7 is a child of 6."""
    case = counting("decode", 4, 8, device)
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]).bool()
    paged = (*case.tensors, case.page_table, case.kv_lens)
    out = cubin_dispatch.decode(*paged, q_len=4, draft_mask=packed_bits(tree).to(device))
    assert means_of(out) == pytest.approx([10 / 5, 15 / 6, 16 / 6, 23 / 7], abs=2e-3)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_plan_takes_the_slopes_of_heads_4_to_7_of_8(device, kind):
    case = counting(kind, 1, 64, device)
    wrapper = case.planned(pos_encoding_mode="ALIBI", alibi_slopes=2.0 ** -torch.arange(5, 9))
    means = wrapper.run(*case.tensors)[0, :, 0].tolist()
    assert means == pytest.approx([41.5, 36.7, 34.2, 32.8], abs=0.07)


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("options", [{"head_dim": 72}, {"kv_dtype": torch.float8_e5m2}])
def test_a_head_dim_of_72_and_an_e5m2_cache_are_read_where_they_lie(device, kind, options):
    case = counting(kind, 1, 8, device, **options)
    wrapper = case.planned()
    out = wrapper.run(*case.tensors)
    assert out.shape == case.query.shape and means_of(out) == [3.5]
    launches = launches_of(lambda: wrapper.run(*case.tensors))
    (launch,) = (x for x in launches if x.kernel != "combine")  # the portable family's merge
    fields = fields_of(launch.params)
    assert {x.data_ptr() for x in (case.query, case.k, case.v)} <= {*fields.values()}


@pytest.mark.parametrize("kind", PREFILLS)
def test_an_item_sees_a_prefix_whose_length_has_no_axis(device, kind):
    """Two tokens of prefix, and then a delimiter and one token, twice."""
    case = counting(kind, 6, 6, device)
    wrapper = case.planned(
        prefix_len_ptr=torch.tensor(2).to(device, torch.uint32),
        token_pos_in_items_ptr=torch.tensor([0, 1, 0, 1]).to(device, torch.uint16),
        token_pos_in_items_len=4,
    )
    means = means_of(wrapper.run(*case.tensors))
    assert means == pytest.approx([0, 0.5, 0.5, 4 / 3, 0.5, 2], abs=2e-3)


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("kv_dtype", [BF16, E4M3])
def test_appended_tokens_are_decoded(device, kv_layout, kv_dtype):
    """Two requests grow to 3 and 5 tokens, in pages of 2, and then to 5 and 6."""
    shape = (7, 2, 2, 1, 64) if kv_layout == "NHD" else (7, 2, 1, 2, 64)
    cache = torch.full(shape, torch.nan, device=device).to(kv_dtype)
    wrapper = WRAPPERS["decode"](workspace(device), kv_layout)
    for added, table, means in (
        ([0, 3, 8], ([4, 1, 6, 0, 3], [0, 2, 5], [1, 1]), [1, 2]),
        ([0, 2, 3], ([4, 1, 2, 6, 0, 3], [0, 3, 6], [1, 2]), [2, 2.5]),
    ):
        pages, offsets, last = (int32(x, device) for x in table)
        lens = flashinfer.get_seq_lens(offsets, last, 2)
        places = flashinfer.get_batch_indices_positions(int32(added, device), lens, added[-1])
        new = places[1].view(-1, 1, 1).repeat(1, 1, 64).to(BF16)
        flashinfer.append_paged_kv_cache(new, new, *places, cache, pages, offsets, last, kv_layout)
        wrapper.plan(offsets, pages, last, 4, 1, 64, 2, q_data_type=BF16, kv_data_type=kv_dtype)
        assert means_of(wrapper.run(new.new_zeros(2, 4, 64), cache)) == means
