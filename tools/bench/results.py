"""What a run records, and the arithmetic over it. Needs neither torch nor a GPU."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "ours"
OURS_NO_PDL = "ours-no-pdl"
OURS_FIRST_LAYER = "ours-first-layer"
OURS_INVARIANT = "ours-invariant"
OURS_SHARING = "ours-sharing"
OURS_WRAPPER = "ours-wrapper"
FLOOR = "floor"
BASELINE_PREFIX = "baseline-"  # before the name of one of ours, as another checkout has it

KINDS = {"decode": "Paged decode", "prefill": "Prefill", "mla": "MLA decode"}
STEP_KINDS = {"serving": "A server's steps", "shared": "Shared prefixes"}
PEER_LABELS = {
    "flash-mla": "FlashMLA",
    "flash-attention-3": "FA3",
    "flash-attention-3-planned": "FA3, planned",
    "flash-attention-3-unsplit": "FA3, unsplit",
    "flashinfer-fa2": "FlashInfer fa2",
    "flashinfer-fa3": "FlashInfer fa3",
    "flashinfer-xqa": "FlashInfer XQA",
    "cudnn": "cuDNN",
}


def is_ours(implementation: str) -> bool:
    return implementation.startswith(OURS)


@dataclass(frozen=True)
class Measurement:
    """One implementation on one workload. A failed or wrong one has a `failure` and no time."""

    workload: str
    implementation: str
    kv_bytes: int = 0
    flops: int = 0
    dtype: str = "torch.bfloat16"  # of the query
    microseconds: float | None = None
    error: float | None = None
    failure: str | None = None

    @property
    def gb_per_s(self) -> float | None:
        return self.microseconds and self.kv_bytes / self.microseconds / 1e3

    @property
    def tflops(self) -> float | None:
        return self.microseconds and self.flops / self.microseconds / 1e6


@dataclass
class Results:
    device: str
    versions: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)  # workloads whose rows are of a later run

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        fields["measurements"] = [Measurement(**row) for row in fields["measurements"]]
        return cls(**fields)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def updated_by(self, later: "Results") -> "Results":
        """A workload's rows are replaced together, so that each speedup is of one run."""
        fresh = {row.workload for row in later.measurements if row.implementation != FLOOR}
        names = dict.fromkeys(row.workload for row in self.measurements + later.measurements)
        rows = [row for name in names for row in (later if name in fresh else self)._rows(name)]
        return Results(self.device, self.versions, rows, [x for x in names if x in fresh])

    @property
    def our_failures(self) -> list[Measurement]:
        return [row for row in self.measurements if row.failure and is_ours(row.implementation)]

    @property
    def read_gb_per_s(self) -> float | None:
        return self.find("floor-read", FLOOR).gb_per_s

    @property
    def matmul_tflops(self) -> dict[str, float]:
        """By the name of the dtype."""
        rows = (row for row in self.measurements if row.implementation == FLOOR)
        return {row.dtype: row.tflops for row in rows if row.tflops}

    def workloads(self, *groups: str) -> list[str]:
        """The workloads named GROUP-..., in the order in which they ran."""
        prefixes = tuple(f"{group}-" for group in groups)
        names = (row.workload for row in self.measurements)
        return list(dict.fromkeys(name for name in names if name.startswith(prefixes)))

    def find(self, workload: str, implementation: str = OURS) -> Measurement:
        """What was not tried has neither a time nor a failure."""
        matches = (row for row in self._rows(workload) if row.implementation == implementation)
        return next(matches, Measurement(workload, implementation))

    def best_peer(self, workload: str) -> Measurement | None:
        """The fastest of those that gave a right result."""
        timed = (row for row in self._rows(workload) if row.microseconds)
        peers = (row for row in timed if not is_ours(row.implementation))
        return min(peers, key=lambda row: row.microseconds, default=None)

    def speedup(self, workload: str, implementation: str = OURS) -> float | None:
        """The best peer's time over this implementation's."""
        peer = self.best_peer(workload)
        return peer and self.time_ratio(workload, peer.implementation, implementation)

    def time_ratio(self, workload: str, implementation: str, base: str = OURS) -> float | None:
        times = [self.find(workload, name).microseconds for name in (implementation, base)]
        return times[0] / times[1] if all(times) else None

    def geomean_speedup(self, workloads: Sequence[str], implementation: str = OURS) -> float | None:
        """None unless every workload has a speedup: a mean of the rest could flatter."""
        speedups = [self.speedup(workload, implementation) for workload in workloads]
        return statistics.geometric_mean(speedups) if speedups and all(speedups) else None

    def floor_microseconds(self, workload: str) -> float | None:
        """To read K and V once or to multiply them, whichever is longer, with no launch latency."""
        work = self._rows(workload)[0]
        gb_per_s, tflops = self.read_gb_per_s, self.matmul_tflops.get(work.dtype)
        if not (gb_per_s and tflops):
            return None
        return max(work.kv_bytes / gb_per_s / 1e3, work.flops / tflops / 1e6)

    def share_of_floor(self, workload: str, implementation: str = OURS) -> float | None:
        floor = self.floor_microseconds(workload)
        time = self.find(workload, implementation).microseconds
        return floor and time and floor / time

    def _rows(self, workload: str) -> list[Measurement]:
        return [row for row in self.measurements if row.workload == workload]
