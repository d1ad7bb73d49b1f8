"""Where the portable family keeps the rules in another way than Hopper's kernels do."""

import pytest
import torch

import cubin_dispatch
from tests.support.mla_cases import MlaCase
from tests.support.prefill_cases import PrefillCase

pytestmark = pytest.mark.archs(80, 86, 87, 89, 120, 121)


@pytest.mark.parametrize("heads", [3, 128])
@pytest.mark.parametrize("share", [1, 0.1, 0])
def test_a_small_dirty_workspace_gives_fewer_splits_and_is_not_overrun(heads, share):
    case, reserved = MlaCase([20_000, 3000], heads=heads), 8 << 20
    most = cubin_dispatch.support(case.through_trtllm).workspace_bytes
    size = reserved + int(share * (most - reserved))
    memory = torch.full((size + 4096,), 0xFF, dtype=torch.uint8, device="cuda")[1:]
    case.compare(case.through_trtllm(memory[:size]))
    assert (memory[size:] == 0xFF).all() and (memory[:reserved] == 0xFF).all()


@pytest.mark.parametrize(
    ("index", "offset", "spoilt"), [(0, -5, 0), (3, 10**9, 2), (3, 600, 2), (3, -(2**31), 2)]
)
def test_corrupt_kv_offsets_give_nan_in_their_own_rows(index, offset, spoilt):
    """The others may be split differently beside them, and so differ in their last bits."""
    case = PrefillCase([(150, 600), (2, 50), (140, 140)], page_size=None, filler=0)
    want, _ = case.run()
    want[case.rows(spoilt)] = torch.nan
    case.kv_offsets[index] = offset
    out = torch.full_like(want, 7)
    case.call(out=out)
    torch.testing.assert_close(out, want, atol=1e-2, rtol=1e-2, equal_nan=True)
