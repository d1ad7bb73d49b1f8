"""The trials of one run."""

import re
from collections.abc import Iterator
from itertools import chain

from tools.bench import floor, gpu_trials, host_trials
from tools.bench.measuring import Trial


def trials(workloads: re.Pattern[str], implementations: re.Pattern[str]) -> Iterator[Trial]:
    """The card's limits, then the trials whose names match."""
    yield from floor.trials()
    for trial in chain(gpu_trials.trials(), host_trials.trials()):
        row = trial.blank
        if workloads.search(row.workload) and implementations.search(row.implementation):
            yield trial
