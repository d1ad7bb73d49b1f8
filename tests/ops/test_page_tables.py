"""How pages of any size, flat tables and masks are described to the Hopper kernels."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cubin_dispatch
from cubin_dispatch._ops.masks import pack_bits
from tests.support import raw_calls
from tests.support.calls import dry_launch, native_call
from tests.support.cases import Case
from tests.support.prefill_cases import PrefillCase


def dry_run_of(case, **given):
    with cubin_dispatch.dry_run() as launches:
        raw_calls.run(case, **given)
    return launches[0]


@given(st.integers(1, 300) | st.integers(1, 1 << 30), st.integers(0, (1 << 31) - 1))
def test_the_reciprocal_divides_exactly(page_size, key):
    params = dry_launch(native_call(page_size=page_size, device="meta")).params
    for near in (key, key - key % page_size, max(key - key % page_size - 1, 0)):
        page = 2 * near * params.page_reciprocal >> 32 >> params.tokens_per_page_log2
        assert page == near // page_size


@pytest.mark.parametrize(
    ("page_size", "table_width", "box_tokens_log2"),
    [(48, 5, 4), (24, 5, 3), (12, 5, -1), (1, 5, -1), (1024, 5, 5), (1001, 1, 5), (1, 1, 5)],
)
def test_a_box_never_leaves_its_page(page_size, table_width, box_tokens_log2):
    call = native_call(page_size=page_size, table_width=table_width)
    assert dry_launch(call).params.box_tokens_log2 == box_tokens_log2


def test_a_flat_table_has_no_rows():
    case = Case([40, 0, 17], device="cpu")
    table = raw_calls.flat_table(case)
    params = dry_run_of(case, **table).params
    assert params.page_offsets == table["page_offsets"].data_ptr()
    assert (params.table_request_stride, params.table_width, params.kv_capacity) == (0, 5, 80)


def test_a_flat_table_may_be_far_longer_than_any_request():
    case = Case([1] * 4096, device="cpu")
    table = raw_calls.flat_table(case) | {"page_table": torch.empty(1 << 26, dtype=torch.int32)}
    params = dry_run_of(case, **table).params
    assert params.kv_capacity > 1 << 24
    assert 4096 * ((params.kv_capacity >> params.tile_tokens_log2) + 2) < 1 << 31


@given(st.lists(st.booleans(), max_size=40))
def test_bits_are_packed_low_first(flags):
    rows = torch.tensor([flags, flags[::-1]], dtype=torch.bool)
    assert pack_bits(rows).tolist() == numpy.packbits(rows.numpy(), -1, "little").tolist()


BYTES, LENS = torch.empty(2, 5, 3, dtype=torch.uint8), torch.empty(2, dtype=torch.int32)
POSITIONS = torch.empty(2, 9, dtype=torch.int16)


def test_a_mask_selects_a_kernel_that_reads_it():
    case = PrefillCase([(5, 20), (3, 3)], device="cpu")
    assert "masked" not in dry_run_of(case).kernel
    launch = dry_run_of(case, mask_bits=BYTES[:, :4, :2])
    assert "masked" in launch.kernel
    params = launch.params
    assert (params.mask_bytes, params.mask_tokens, params.mask_keys) == (15 + 9 + 2, 4, 16)
    assert "masked" in dry_run_of(case, prefix_lens=LENS, item_positions=POSITIONS).kernel


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"mask_bits": BYTES.bool()}, "mask_bits has dtype"),
        ({"mask_bits": BYTES[0]}, "mask_bits has shape"),
        ({"mask_bits": BYTES[:0]}, "mask_bits covers 0 requests"),
        ({"mask_offsets": LENS.long()}, "mask_bits must be a dense tensor"),
        ({"mask_bits": BYTES.flatten(), "mask_offsets": LENS}, "mask_offsets has dtype"),
        ({"prefix_lens": LENS}, "item_positions must be a dense tensor"),
        ({"prefix_lens": LENS[:1], "item_positions": POSITIONS}, "prefix_lens covers 1"),
        ({"prefix_lens": LENS, "item_positions": POSITIONS, "causal": False}, "goes with causal"),
        ({"page_offsets": LENS}, "page_offsets covers 1"),
    ],
)
def test_refusals(given, words):
    with pytest.raises(ValueError, match=words):
        dry_run_of(PrefillCase([(5, 20), (3, 3)], device="cpu"), **given)
