"""Hand-overs between warps and between CTAs: none may race, hang, or stay broken."""

import subprocess
import sys
import time

import pytest
import torch

from cubin_dispatch import flashinfer
from tests.gpu.graphs import captured
from tests.support.cases import BF16, E4M3, Case, same_bits
from tests.support.mla_cases import MlaCase
from tests.support.prefill_calls import context
from tests.support.prefill_cases import PrefillCase

RESERVED_BYTES = 8 << 20
READY = 0x7F8C5D13FFA00000  # see kernels/common/ready_flag.cuh


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_mla_never_returns_the_next_requests_values(dtype):
    case = MlaCase([1 + 97 * r % 300 for r in range(140)], heads=128, dtype=dtype)
    want = (torch.arange(140, device="cuda") % (16 if dtype == E4M3 else 140) + 1.0)[:, None, None]
    tokens = case.cache.float()
    for slots, value in zip(case.slots, want, strict=True):
        tokens.flatten(0, 1)[slots] = value
    case.use_cache(tokens.to(dtype))
    case.query.fill_(0)
    outs = torch.empty(40, 140, 1, 128, 512, dtype=BF16, device="cuda")
    workspace = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
    wrong = 0
    for _ in range(125):
        outs.fill_(torch.nan)
        for out in outs:
            case.through_trtllm(workspace, out=out)
        wrong += (outs[:, :, 0] != want.to(BF16)).flatten(1).any(1).sum()
    assert wrong == 0


def with_workspace(kernel):
    """A case that splits or shares out its work, and a function that runs it in a workspace."""
    if kernel == "mla":
        case = MlaCase([20000, 300, 9000], heads=128)
        return case, lambda workspace, out: case.through_trtllm(workspace, out=out[:, None])
    if kernel == "prefill":
        # So few tiles leave room for a second launch.
        case = PrefillCase([(400, 20000), (500, 300), (20, 9000)])
        return case, lambda workspace, out: context(case, workspace)(out=out)
    case = Case([20000, 300, 9000], page_size=1 if kernel == "gathered decode" else 16)
    return case, lambda workspace, out: flashinfer.decode.trtllm_batch_decode_with_kv_cache(
        case.query, (case.k, case.v), workspace, case.page_table, case.kv_lens, 20000, 128**-0.5,
        kv_layout="NHD", out=out,
    )  # fmt: skip


def new_workspace():
    return torch.zeros(32 << 20, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("kernel", ["decode", "prefill", "mla"])
def test_the_flags_of_another_launch_do_not_count(kernel):
    (case, run), workspace = with_workspace(kernel), new_workspace()
    want, out = case.poisoned()[0], case.poisoned()[0]
    run(workspace, want)
    workspace[RESERVED_BYTES:].view(torch.int64).fill_(READY | 0x96E27)
    for _ in range(3):
        run(workspace, out.fill_(torch.nan))
        assert same_bits(out, want)


@pytest.mark.parametrize("kernel", ["decode", "mla"])
def test_a_graph_heals_from_its_own_stale_flags(kernel):
    """Prefill leaves its launch's number behind, which tells that of the launch captured next."""
    (case, run), workspace = with_workspace(kernel), new_workspace()
    before, its_workspace = PrefillCase([(5, 5)]), new_workspace()
    run_before, (out, _) = context(before, its_workspace), case.poisoned()
    graph = captured(lambda: (run_before(), run(workspace, out)))
    graph.replay()
    want = out.clone()
    number = int(its_workspace[RESERVED_BYTES:].view(torch.int32)[5]) & 0x1FFFFF
    for stale in range(max(number - 2, 0), number + 3):
        workspace[RESERVED_BYTES:].view(torch.int64).fill_(READY | stale)
        graph.replay()
        for _ in range(3):
            case.query.neg_()  # so that the records of the replay before would be wrong
            graph.replay()
            case.query.neg_()
            graph.replay()
            assert same_bits(out, want)


def misuse(kernel, fault):
    """Runs in a process of its own, since a trap ends all its work on the GPU."""
    (case, run), workspace = with_workspace(kernel), new_workspace()
    outs, lens = [case.poisoned()[0] for _ in range(2)], case.kv_lens.clone()
    other_lens, streams = lens.flip(0) // 40, [torch.cuda.Stream() for _ in range(2)]
    run(workspace, outs[0])
    torch.cuda.synchronize()
    began = time.monotonic()
    try:
        for _ in range(20):
            for stream in streams:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(10_000_000)  # lets both queues fill
            for _ in range(20):
                with torch.cuda.stream(streams[0]):
                    run(workspace, outs[0])
                with torch.cuda.stream(streams[1]):
                    if fault == "workspace":
                        run(workspace, outs[1])
                    for changed in (other_lens, lens) * 4 * (fault == "lengths"):
                        case.kv_lens.copy_(changed)
            torch.cuda.synchronize()
        print("finished", end=" ")
    except RuntimeError:
        print("failed", end=" ")
    print(time.monotonic() - began, flush=True)


@pytest.mark.parametrize("fault", ["lengths", "workspace"])
@pytest.mark.parametrize("kernel", ["decode", "gathered decode", "prefill", "mla"])
def test_misuse_from_another_stream_never_hangs(kernel, fault):
    program = f"from {__name__} import misuse; misuse({kernel!r}, {fault!r})"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert done.stdout.startswith(("finished", "failed")), done.stderr
    print(done.stdout)


def test_the_bound_on_waits_spares_a_very_long_request():
    """One work tile of 2^26 keys, all on one page, takes most of a second."""
    case = PrefillCase([(1, 1024)], page_size=1024, kv_heads=1)
    want = case.run()[0]
    case.page_table = case.page_table.expand(1, 1 << 16).contiguous()
    case.kv_lens.fill_(1 << 26)
    out = case.run(batch_invariant=True)[0]
    assert (out - want).norm() <= 0.2 * want.norm()
