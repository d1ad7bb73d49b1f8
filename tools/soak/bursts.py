"""Runs calls back to back, and compares them afterwards: a kernel in between would hide a race."""

import shlex
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from random import Random

import torch
from torch import Tensor

from cubin_dispatch import UnsupportedProblemError
from tools.soak.cases import Case, make_case
from tools.soak.plan import BURST, Named

Calls = Sequence[Callable[[], object]]
_MODES = ("eager", "graph", "interleaved", "eager")
_MOST_RESERVED_BYTES = 16 << 30


class GpuLostError(Exception):
    """After a fault, no call of this process can run."""


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(calls: Calls) -> Callable[[], object]:
    """torch.cuda.graph would empty the allocator's cache each time, which outlasts a burst."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            _run(calls)
        finally:
            graph.capture_end()
    return graph.replay


def _run(calls: Calls) -> None:
    for call in calls:
        call()


def _words(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int32)


class _Slots:
    """An output for each call of a burst, and the first result, which all must equal."""

    def __init__(self, named: Named, case: Case, first: Sequence[Tensor]) -> None:
        self.named, self._blank, self._first = named, case.blank, first
        self._stacks = [part.new_empty(BURST, *part.shape) for part in first]
        self.calls = [
            partial(case.call, out=out, lse=lse) for out, lse in zip(*self._stacks, strict=True)
        ]
        self.replay: Callable[[], object] | None = None
        self.differences: dict[str, list[str]] = {}  # for each mode, one for each call

    def renew(self) -> None:
        for stack, blank in zip(self._stacks, self._blank, strict=True):
            _words(stack).copy_(_words(blank))

    def compare(self, mode: str) -> None:
        out, lse = (
            (_words(stack) != _words(first)).flatten(2).any(2)
            for stack, first in zip(self._stacks, self._first, strict=True)
        )
        differs = out | lse  # [calls, tokens]
        if differs.any():
            for call, flags in enumerate(differs.cpu()):
                if rows := flags.nonzero().flatten().tolist():
                    where = f"call {call} of its burst, in {len(rows)} rows from {rows[:6]}"
                    self.differences.setdefault(mode, []).append(where)


@dataclass
class Soak:
    """With `home="cpu"`, torch launches next to nothing on the GPU; there can be no bursts then."""

    device: str = "cuda"
    home: str = "cuda"
    calls: int = 0
    refused: int = 0
    failures: list[str] = field(default_factory=list)

    def run(self, group: Sequence[Named], bursts: int) -> None:
        """Checks each case against float64, then repeats it `bursts` * BURST times."""
        ready = []
        for named in group:
            with self._reporting([named], bursts):
                case = make_case(named.spec, named.seed, self.home, self.device)
                out, lse = (blank.to(self.device, copy=True) for blank in case.blank)
                try:
                    case.call(out=out, lse=lse)
                except UnsupportedProblemError as refusal:
                    if "portable-fmha" not in str(refusal):
                        raise
                    self.refused += 1  # that family lacks some of what Hopper's kernels have
                    continue
                self.calls += 1
                if fault := case.fault(out.to(self.home), lse.to(self.home)):
                    self._fail([named], bursts, f"against float64, {fault}")
                if bursts:
                    ready.append(_Slots(named, case, (out, lse)))
        with self._reporting(group, bursts):
            for burst in range(bursts):
                self._burst(ready, _MODES[burst % len(_MODES)], burst)
        for slots in ready:
            self._report_differences(slots, group, bursts)
        if torch.cuda.memory_reserved() > _MOST_RESERVED_BYTES:  # dead graphs keep their pools
            torch.cuda.empty_cache()

    def _burst(self, ready: list[_Slots], mode: str, seed: int) -> None:
        for together in [ready] if mode == "interleaved" else [[slots] for slots in ready]:
            calls = [call for slots in together for call in slots.calls]
            launch = partial(_run, calls)
            if mode == "interleaved":
                Random(seed).shuffle(calls)
            elif mode == "graph":
                launch = together[0].replay = together[0].replay or capture(calls)
            for slots in together:
                slots.renew()
            launch()
            self.calls += len(calls)
            for slots in together:
                slots.compare(mode)

    def _report_differences(self, slots: _Slots, group: Sequence[Named], bursts: int) -> None:
        if found := slots.differences:
            counts = "; ".join(f"{len(x)} {mode}, such as {x[0]}" for mode, x in found.items())
            text = (
                f"{sum(map(len, found.values()))} of {bursts * BURST} calls differ from the "
                f"first: {counts}"
            )
            self._fail([slots.named], bursts, text, group if set(found) == {"interleaved"} else ())

    def _fail(
        self, cases: Sequence[Named], bursts: int, text: str, company: Sequence[Named] = ()
    ) -> None:
        rerun = company or cases
        command = ["python", "-m", "tools.soak", "--case", *(named.name for named in rerun)]
        command += ["--calls", str(bursts * BURST * len(rerun))] if bursts else ["--small"]
        lines = [f"FAILED {' '.join(named.name for named in cases)}: {text}"]
        lines += [*(str(named.spec) for named in cases), f"Rerun: {shlex.join(command)}"]
        self.failures.append("\n  ".join(lines))
        print(self.failures[-1], flush=True)

    @contextmanager
    def _reporting(self, cases: Sequence[Named], bursts: int) -> Iterator[None]:
        try:
            yield
        except Exception:  # one broken case must not end the run
            self._fail(cases, bursts, traceback.format_exc(limit=-4))
            try:
                torch.ones(1).to(self.device).cpu()
            except RuntimeError as lost:
                raise GpuLostError from lost
