"""The generated data has the features that it names, and the batched float64 is right."""

import math
from random import Random

import pytest
import torch

from tests.support.emulator import emulating
from tools.cases import expected as reference
from tools.cases.batch import MASK_BLOCK, Batch
from tools.cases.calls import bind, poisoned_outputs
from tools.cases.errors import fault
from tools.cases.expected import expected
from tools.cases.realistic import MEANS, NOISE, OUTLIERS, with_sink
from tools.cases.requests import Requests
from tools.cases.spec import Spec


def drawn(data, kind="prefill", **shape):
    return Batch(Spec(kind, [64, 64], [2000, 500], data=data, **shape), 0, "cpu")


@pytest.mark.parametrize(("data", "deviation"), [(NOISE, 0), (MEANS, 1)])
def test_channels_of_k_and_v_have_means(data, deviation):
    batch = drawn(data)
    for tokens in (batch.keys, batch.values):
        assert tokens.float().mean(0).std() == pytest.approx(deviation, abs=0.2)


def test_outliers_raise_the_logits_and_stay_out_of_mlas_values():
    want = expected(drawn(OUTLIERS, "mla", widths=(576, 512)))
    assert want.lse.min() * math.log(2) > 32 * 160 / math.sqrt(192) and want.out.abs().max() < 5


@pytest.mark.parametrize("margin", [4, 14])
def test_each_requests_first_key_towers_by_the_margin(margin):
    batch = drawn(with_sink(margin))
    logits = batch.query.float().flatten(0, 1) @ batch.keys[:, 0].float().T / math.sqrt(128)
    for first in (0, 2000):
        assert logits[:, first].mean() - logits[:, 1:2000].mean() == pytest.approx(margin, abs=0.3)
        assert batch.values[first].abs().max() < 0.2


def test_a_draft_tokens_window_starts_from_its_depth():
    spec = Spec(
        "decode", [4], [12], heads=1, widths=(16, 16), mask="tree", options={"window_left": 3}
    )
    values = torch.tensor([*range(9), 9, 9, 9.0])[:, None, None].expand(12, 1, 16)
    batch = Batch(spec, 0, "cpu", (torch.zeros(4, 1, 16), values, values))
    batch.ancestors = torch.eye(4, dtype=torch.bool).index_fill(1, torch.tensor(0), True)
    batch.positions = torch.tensor([8, 9, 9, 9])
    assert expected(batch).out[:, 0, 0].tolist() == pytest.approx([6.5, 7.5, 7.5, 7.5])


def test_drawn_masks_are_trees():
    batch = Batch(Spec("decode", [12, 0, 5], [40, 3, 5], mask="tree"), 0, "cpu")
    for rows in batch.ancestors.split([12, 0, 5]):
        for token, row in enumerate(rows):
            *above, own = row.nonzero().flatten().tolist()
            assert own == token and bool(above) == bool(token)
            assert not above or rows[above[-1]].nonzero().flatten().tolist() == above
    assert (batch.positions < batch.cached + batch.places).any()


def nested(shuffled_by=None, **rest):
    requests = Requests([(1, 50)])
    first = requests.add_group(40, [(1, 9), (3, 30), (1, 0)])
    requests.add_group(70, [(1, 1), (2, 20)], within=(first, 40))
    spec = Spec("prefill", **requests.fields(shuffled_by), heads=2, widths=(16, 16), **rest)
    return Batch(spec, 0, "cpu")


def test_forks_share_whole_pages_and_leave_nan_in_all_other_slots():
    _, (keys, _), table, *_ = bind(nested()).args
    common = ((table[:, None] == table) & (table >= 0)).sum(2)
    assert common[1].tolist() == [0, 4, 2, 3, 2, 2] and common[4].tolist() == [0, 2, 2, 2, 5, 4]
    assert keys[..., 0, 0].isfinite().sum() == 50 + 49 + (70 - 32) + (71 - 32) + (90 - 64)


@pytest.mark.parametrize(
    "rest", [{}, {"page_size": 1}, {"has_flat_table": True}, {"options": {"window_left": 20}}]
)
def test_shared_pages_hold_the_keys_of_every_request_that_has_them(rest):
    batch = nested(Random(1), **rest)
    out, lse = poisoned_outputs(batch)
    with emulating():
        bind(batch)(out=out, lse=lse)
    assert fault(out, lse, expected(batch), 4e-3, 1e-4) is None


def test_a_block_sparse_mask_hides_three_blocks_in_four():
    height, width = MASK_BLOCK
    spec = Spec("prefill", [0, 10 * height], [5, 20 * width], widths=(16, 16), mask="blocks")
    shown = Batch(spec, 0, "cpu").bits.view(10, height, 20, width).float().mean((1, 3))
    assert (shown == 0).float().mean() == pytest.approx(0.75, abs=0.1)
    assert (shown == 1).any() and ((shown > 0) & (shown < 1)).any()


def test_samples_and_small_steps_give_the_same_results(monkeypatch):
    batch = Batch(Spec("prefill", [150, 0, 1, 70], [3000, 5, 1, 70], heads=2), 0, "cpu")
    whole = expected(batch)
    monkeypatch.setattr(reference, "_STEP_ELEMENTS", 1)
    sample = expected(batch, 9)
    assert len(sample.tokens) == 9 and sample.tokens[[0, -1]].tolist() == [0, 220]
    torch.testing.assert_close(sample.out, whole.out[sample.tokens])
    torch.testing.assert_close(sample.lse, whole.lse[sample.tokens])
