"""Several families on one GPU."""

from types import SimpleNamespace

import pytest

from cubin_dispatch import FetchError, UnsupportedProblemError
from cubin_dispatch._core.errors import BatchTooLargeError
from cubin_dispatch.selectors import _registry
from cubin_dispatch.selectors._registry import Needs
from tests.support.calls import dry_launch, native_call


@pytest.fixture
def put_first(monkeypatch):
    """Puts a family that raises that error before hopper-fmha."""

    def put(error):
        def select(problem, device):
            raise error

        opened = SimpleNamespace(select=select)
        first = SimpleNamespace(
            name="first", archs=(90,), needs=Needs(max_kv_len=True), open=lambda arch: opened
        )
        monkeypatch.setattr(_registry, "FAMILIES", [first, *_registry.FAMILIES])

    return put


def test_a_refusal_passes_the_call_to_the_next_family(put_first):
    alone = dry_launch(native_call())
    put_first(UnsupportedProblemError("It has no such kernel."))
    assert dry_launch(native_call()).kernel == alone.kernel
    assert _registry.needs_of.__wrapped__(90) == Needs(dense_page_table=False, max_kv_len=True)


@pytest.mark.parametrize("arch", [90, 100])
def test_a_chosen_family_alone_says_what_callers_provide(monkeypatch, arch):
    monkeypatch.setenv("CUBIN_DISPATCH_FAMILY", "portable-fmha")
    assert _registry.needs_of.__wrapped__(arch) == Needs(unrounded_mla_query=True)


def test_if_all_refuse_the_error_gives_each_ones_reason(put_first):
    put_first(UnsupportedProblemError("It has no such kernel."))
    reasons = r"first: It has no such kernel.\n +hopper-fmha: .*head_dim is 576"
    with pytest.raises(UnsupportedProblemError, match=reasons):
        dry_launch(native_call(head_dim=576))


def test_a_failed_download_never_changes_the_family(put_first):
    put_first(FetchError("Downloads are off."))
    with pytest.raises(FetchError):
        dry_launch(native_call())


def test_under_batch_invariance_a_large_batch_never_changes_the_family(put_first):
    put_first(BatchTooLargeError("Split the batch."))
    assert dry_launch(native_call())
    with pytest.raises(UnsupportedProblemError, match="Split the batch"):
        dry_launch(native_call(batch_invariant=True))
