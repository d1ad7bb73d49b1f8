"""A dry run for tests that may have an emulator behind the entry points."""

import pytest

import cubin_dispatch
from cubin_dispatch._torch import dispatch, entry
from cubin_dispatch._torch.compile import ops


def launches_of(call):
    with pytest.MonkeyPatch.context() as patch, cubin_dispatch.dry_run() as launches:
        for module in (entry, ops):
            patch.setattr(module, "run_eagerly", dispatch.run_eagerly)
        call()
    return launches


def launch_of(call):
    (launch,) = launches_of(call)
    return launch
