"""What a run records, and the arithmetic over it. Needs neither torch nor a GPU."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "ours"
OURS_NO_PDL = "ours-no-pdl"


def is_ours(implementation: str) -> bool:
    return implementation.startswith(OURS)


@dataclass(frozen=True)
class Measurement:
    """One implementation on one workload. A failed or wrong one has a `failure` and no time."""

    workload: str
    implementation: str
    kv_bytes: int
    microseconds: float | None = None
    error: float | None = None
    failure: str | None = None

    @property
    def gb_per_s(self) -> float | None:
        return None if self.microseconds is None else self.kv_bytes / self.microseconds / 1e3


@dataclass
class Results:
    device: str
    versions: dict[str, str]
    read_gb_per_s: float | None = None
    measurements: list[Measurement] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        fields["measurements"] = [Measurement(**row) for row in fields["measurements"]]
        return cls(**fields)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @property
    def our_failures(self) -> list[Measurement]:
        return [row for row in self.measurements if row.failure and is_ours(row.implementation)]

    def workloads(self, prefix: str) -> list[str]:
        """The workloads whose names start with `prefix`, in the order in which they ran."""
        names = (row.workload for row in self.measurements)
        return list(dict.fromkeys(name for name in names if name.startswith(prefix)))

    def find(self, workload: str, implementation: str) -> Measurement | None:
        matches = (row for row in self._rows(workload) if row.implementation == implementation)
        return next(matches, None)

    def peer_times(self, workload: str) -> dict[str, float]:
        """Microseconds of each peer that gave a right result."""
        return {
            row.implementation: row.microseconds
            for row in self._rows(workload)
            if row.microseconds is not None and not is_ours(row.implementation)
        }

    def best_peer(self, workload: str) -> str | None:
        times = self.peer_times(workload)
        return min(times, key=times.__getitem__, default=None)

    def speedup(self, workload: str, implementation: str = OURS) -> float | None:
        """The best peer's time over this implementation's."""
        row, times = self.find(workload, implementation), self.peer_times(workload)
        if row is None or row.microseconds is None or not times:
            return None
        return min(times.values()) / row.microseconds

    def geomean_speedup(self, workloads: Sequence[str], implementation: str = OURS) -> float | None:
        """None unless every workload has a speedup: a mean of the rest could flatter."""
        speedups = [self.speedup(workload, implementation) for workload in workloads]
        known = [speedup for speedup in speedups if speedup is not None]
        return statistics.geometric_mean(known) if known and known == speedups else None

    def floor_microseconds(self, workload: str) -> float | None:
        """The time to read the workload's K and V once, leaving out launch latency."""
        if self.read_gb_per_s is None:
            return None
        return self._rows(workload)[0].kv_bytes / self.read_gb_per_s / 1e3

    def share_of_floor(self, workload: str, implementation: str = OURS) -> float | None:
        """Achieved bandwidth as a fraction of the read-only kernel's."""
        row = self.find(workload, implementation)
        if row is None or row.gb_per_s is None or self.read_gb_per_s is None:
            return None
        return row.gb_per_s / self.read_gb_per_s

    def _rows(self, workload: str) -> list[Measurement]:
        return [row for row in self.measurements if row.workload == workload]
