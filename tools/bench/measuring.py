"""A trial is one implementation on one workload: check its result, time it, and check again."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from tools.bench.checking import Checker, tolerance
from tools.bench.inputs import Call, Inputs
from tools.bench.results import Measurement, is_ours
from tools.bench.workloads import Workload

Prepare = Callable[[Inputs], Call | None]
# Gives microseconds. It must end on the last cache, which results are checked against.
Clock = Callable[[Inputs, Call], float]
# Microseconds and relative error, or None where the implementation has no kernel.
Outcome = tuple[float, float] | None


@dataclass(frozen=True)
class Trial:
    blank: Measurement
    attempt: Callable[[], Outcome]
    tolerance: float

    @classmethod
    def of(cls, workload: Workload, name: str, attempt: Callable[[], Outcome]) -> "Trial":
        work = (workload.kv_bytes, workload.flops, str(workload.q_dtype))
        return cls(Measurement(workload.name, name, *work), attempt, tolerance(workload, name))

    def run(self) -> Measurement | None:
        try:
            outcome = self.attempt()
        except Exception as failure:  # one missing or broken implementation must not end the run
            if is_ours(self.blank.implementation):
                traceback.print_exc()
            return replace(self.blank, failure=f"{type(failure).__name__}: {failure}")
        if outcome is None:
            return None
        microseconds, error = outcome
        if error <= self.tolerance:
            return replace(self.blank, microseconds=microseconds, error=error)
        failure = f"wrong result: relative error {error:.1e}, limit {self.tolerance:.0e}"
        return replace(self.blank, failure=failure)


def trials_on(
    workload: Workload, implementations: dict[str, Prepare], clock: Clock, **input_options: object
) -> Iterator[Trial]:
    """The trials share their inputs, which are made when the first of them runs."""

    @cache
    def shared() -> tuple[Inputs, Checker]:
        inputs = Inputs(workload, **{"num_caches": 1, **input_options})
        return inputs, Checker(inputs)

    def attempt(prepare: Prepare) -> Outcome:
        inputs, checker = shared()
        # XQA keeps counters in the workspace, where the previous implementation left its scratch.
        inputs.workspace.zero_()
        call = prepare(inputs)
        if call is None:
            return None
        inputs.poison_output()
        call(inputs.query, inputs.caches[-1])
        first_error = checker.error()
        inputs.poison_output()
        microseconds = clock(inputs, call)
        return microseconds, max(first_error, checker.error())

    for name, prepare in implementations.items():
        yield Trial.of(workload, name, partial(attempt, prepare))
