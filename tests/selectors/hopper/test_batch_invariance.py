"""What decides a request's bits is selected from the model alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cubin_dispatch
from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError
from tests.support.calls import BF16, INT32, dry_launch, flashinfer_call, native_call, trtllm_decode

VARIABLE = "CUBIN_DISPATCH_BATCH_INVARIANT"
HEADS = st.tuples(st.integers(1, 130), st.sampled_from([1, 2, 8, 72]))
BATCH = st.fixed_dictionaries(
    {"batch": st.integers(1, 600), "q_len": st.integers(1, 20), "table_width": st.integers(1, 9000)}
)


def call_for(heads, batch, **options):
    group, kv_heads = heads
    shape = {"heads": group * kv_heads, "kv_heads": kv_heads, "device": "meta"}
    return native_call(**shape, **batch, batch_invariant=True, **options)


@given(HEADS, BATCH, BATCH)
def test_decode_deals_its_keys_alike_in_any_batch(heads, one, other):
    first, second = (dry_launch(call_for(heads, batch)).params for batch in (one, other))
    assert first.chunk_tiles > 0
    for name in ("heads_per_cta_log2", "row_tiles_per_cta_log2", "chunk_tiles", "most_chunks"):
        assert getattr(first, name) == getattr(second, name)


@given(HEADS, BATCH, BATCH)
def test_prefill_fills_its_tiles_alike_in_any_batch(heads, one, other):
    def params(batch):
        call = call_for(heads, batch)
        offsets = torch.empty(batch["batch"] + 1, dtype=INT32, device="meta")
        call |= {"q_offsets": offsets, "max_q_len": call.pop("q_len")}
        return dry_launch(call, cubin_dispatch.prefill).params

    first, second = params(one), params(other)
    assert first.heads_per_tile == second.heads_per_tile
    assert first.key_alignment == second.key_alignment == 128


@pytest.mark.parametrize(("pages", "kernels"), [(4096, ["mla", "merge"]), (8, ["mla"])])
def test_mla_merges_in_a_second_launch_if_a_request_could_have_two_chunks(pages, kernels):
    query, cache = (torch.empty(3, rows, 576, dtype=BF16) for rows in (16, 64))
    table, lens = torch.empty(3, pages, dtype=INT32), torch.empty(3, dtype=INT32)
    with cubin_dispatch.dry_run() as launches:
        cubin_dispatch.mla_decode(query, cache, table, lens, softmax_scale=1, batch_invariant=True)
    assert [launch.kernel.split("_")[0] for launch in launches] == kernels
    assert all("chunks" in launch.kernel for launch in launches)
    assert len({launch.params.scratch for launch in launches}) == 1


def test_the_variable_turns_it_on_and_a_small_workspace_is_left_alone(driver, monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    for size, is_used in ((64 << 20, True), (9 << 20, False)):
        workspace = torch.empty(size, dtype=torch.uint8)
        trtllm_decode(**flashinfer_call(workspace_buffer=workspace))
        params = driver.launches[-1].params
        assert params.chunk_tiles > 0
        assert (0 <= params.scratch - workspace.data_ptr() < size) == is_used


def test_bad_values_are_refused(monkeypatch):
    with pytest.raises(InvalidArgumentError, match="batch_invariant='yes'"):
        dry_launch(native_call(batch_invariant="yes"))
    monkeypatch.setenv(VARIABLE, "maybe")
    with pytest.raises(InvalidArgumentError, match=VARIABLE):
        dry_launch(native_call())


@pytest.mark.usefixtures("trtllm_bundle")
def test_blackwell_refuses_it_by_the_name_that_asked(monkeypatch):
    monkeypatch.setenv("CUBIN_DISPATCH_FAMILY", "trtllm-fmha")
    with pytest.raises(UnsupportedProblemError, match="batch_invariant"):
        dry_launch(native_call(batch_invariant=True), arch="sm_100")
    monkeypatch.setenv(VARIABLE, "1")
    with pytest.raises(UnsupportedProblemError, match=VARIABLE):
        dry_launch(native_call(), arch="sm_100")
