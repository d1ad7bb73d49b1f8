"""Where the portable family keeps the rules in another way than Hopper's kernels do."""

import pytest
import torch

import cubin_dispatch
from tests.support.cases import same_bits
from tests.support.mla_cases import MlaCase
from tests.support.prefill_cases import PrefillCase
from tools.cases.spec import BF16, E4M3, E5M2, FP16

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


every_full_tile = pytest.mark.parametrize(
    ("head_dim", "head_dim_v", "dtype", "kv_dtype"),
    [
        *((width, width, BF16, kv_dtype) for width in (64, 128, 256) for kv_dtype in (BF16, E4M3)),
        *((width, width, FP16, FP16) for width in (40, 72, 128)),
        (192, 128, BF16, BF16),
    ],
    ids=str,
)


@every_full_tile
@pytest.mark.parametrize("window_left", [None, 300])
@pytest.mark.parametrize("growth", [0, 0.05, 1])
def test_the_loop_for_plain_tiles_gives_the_bits_of_the_general_one(
    growth, window_left, head_dim, head_dim_v, dtype, kv_dtype
):
    """Pages of one token take the general loop. Growing logits make the other's guesses fail."""
    widths = {"head_dim": head_dim, "head_dim_v": head_dim_v}
    case = PrefillCase([(150, 900), (70, 70)], dtype=dtype, kv_dtype=kv_dtype, **widths)
    keys = case.k.float().flatten(0, 1)[case.slots[0]]
    keys[..., 0] = torch.arange(-450, 450, device="cuda").clamp(-448, 448)[:, None]
    case.fill("k", case.slots[0], keys)
    case.query[..., 0] = torch.linspace(0, growth * head_dim**0.5, 8, device="cuda")
    options = {"window_left": window_left, "batch_invariant": True}
    plain = case.run(**options)
    case.compare(*plain, window_left=window_left)

    case.k, case.v = (pool.flatten(0, 1)[:, None] for pool in (case.k, case.v))
    case.page_table = torch.nn.utils.rnn.pad_sequence(case.slots, True, -1).int()
    assert all(map(same_bits, plain, case.run(**options)))


@every_full_tile
@pytest.mark.parametrize("entry", [-1, 1 << 30])
def test_a_bad_page_among_plain_tiles_gives_nan(entry, head_dim, head_dim_v, dtype, kv_dtype):
    widths = {"head_dim": head_dim, "head_dim_v": head_dim_v}
    case = PrefillCase([(40, 900), (70, 900)], dtype=dtype, kv_dtype=kv_dtype, **widths)
    want, _ = case.run(batch_invariant=True)
    case.page_table[0, 30] = entry
    out, lse = case.run(batch_invariant=True)
    assert out[:40].isnan().all() and lse[:40].isnan().all() and same_bits(out[40:], want[40:])


def barely_aligned(rows):
    """A copy whose rows start at odd multiples of two elements, and the memory around it."""
    memory = rows.new_zeros(*rows.shape[:-1], rows.shape[-1] + 4)
    return memory[..., 2:-2].copy_(rows), memory


@every_full_tile
@pytest.mark.parametrize("out_dtype", [BF16, E4M3], ids=str)
def test_rows_need_only_their_pairs_aligned(out_dtype, head_dim, head_dim_v, dtype, kv_dtype):
    widths = {"head_dim": head_dim, "head_dim_v": head_dim_v}
    requests = [(150, 150), (1, 40), (3, 3000)]
    case = PrefillCase(requests, dtype=dtype, kv_dtype=kv_dtype, **widths)
    want, _ = case.run(out_dtype)
    (case.query, _), (out, memory) = map(barely_aligned, (case.query, case.poisoned(out_dtype)[0]))
    case.call(out=out)
    assert same_bits(out, want) and same_bits(memory, barely_aligned(want)[1])


@pytest.mark.parametrize("heads", [5, 80])
@pytest.mark.parametrize("kv_dtype", [BF16, E4M3, E5M2], ids=str)
@pytest.mark.parametrize(
    ("latent_dim", "rotary_dim", "apart"),
    [(512, 64, ()), (512, 16, ()), (208, 336, ()), (96, 32, ("query",)), (496, 48, ("cache",))],
    ids=str,
)
def test_mla_rows_of_any_widths(latent_dim, rotary_dim, apart, kv_dtype, heads):
    widths = {"latent_dim": latent_dim, "rotary_dim": rotary_dim}
    MlaCase([1, 70, 2500], heads=heads, kv_dtype=kv_dtype, apart=apart, **widths).check()


@pytest.mark.parametrize("heads", [5, 80])
@pytest.mark.parametrize("column", [0, 32, 575])
def test_one_large_query_column_sets_the_unit_of_every_warp_over_8_bit_keys(column, heads):
    case = MlaCase([70, 900], heads=heads, kv_dtype=E4M3)
    case.query[:, ::2, column] = 40
    case.check()
