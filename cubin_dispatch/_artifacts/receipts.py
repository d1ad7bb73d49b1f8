"""The size and time of each file when it was last verified.

Receipts let a warm `get` skip hashing, and tell a lost file from one that was never fetched.
Reading a kernel never trusts them. Lines are only appended, so that processes need no lock.
"""

import contextlib
import os

Receipt = tuple[int, int]  # bytes, modification time in ns
_SECOND_NS = 1_000_000_000


def read_receipts(path: str) -> dict[str, Receipt]:
    receipts = {}
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        for line in file.read().split("\n"):
            if line:
                try:
                    size, modified_ns, name = line.split(" ", 2)
                    receipts[name] = (int(size), int(modified_ns))
                except ValueError:
                    continue  # cut short by a full disk
    return receipts


def append_receipts(path: str, statuses: dict[str, os.stat_result]) -> None:
    if not statuses:
        return
    lines = "".join(f"{s.st_size} {s.st_mtime_ns} {name}\n" for name, s in statuses.items())
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab", buffering=0) as file:
            file.write(f"\n{lines}".encode())


def is_unchanged(status: os.stat_result, receipt: Receipt | None) -> bool:
    if receipt is None or status.st_size != receipt[0]:
        return False
    # Tar archives and image layers keep whole seconds only.
    return status.st_mtime_ns in (receipt[1], receipt[1] - receipt[1] % _SECOND_NS)
