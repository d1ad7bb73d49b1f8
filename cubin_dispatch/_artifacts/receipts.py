"""The size and time of each file when it was last verified.

Receipts let a warm `get` skip hashing, and tell a lost file from one that was never fetched.
Reading a kernel never trusts them. Lines are only appended, so that processes need no lock.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator

Receipt = tuple[int, int]  # bytes, modification time in ns
MATCHES_NOTHING = (-1, 0)
_SECOND_NS = 1_000_000_000


def receipt_of(status: os.stat_result) -> Receipt:
    return status.st_size, status.st_mtime_ns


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


@contextlib.contextmanager
def appending(path: str) -> Iterator[Callable[[str, Receipt], None]]:
    """Gives a function that adds a receipt, or does nothing on a cache that is not writable."""
    file = None
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = io.FileIO(path, "a")

    def append(name: str, receipt: Receipt) -> None:
        if file and not file.closed:
            with contextlib.suppress(OSError):
                file.write(f"\n{receipt[0]} {receipt[1]} {name}\n".encode())

    try:
        yield append
    finally:
        if file:
            with contextlib.suppress(OSError):
                file.close()


def is_unchanged(status: os.stat_result, receipt: Receipt | None) -> bool:
    if receipt is None or status.st_size != receipt[0]:
        return False
    # Tar archives and image layers keep whole seconds only.
    return status.st_mtime_ns in (receipt[1], receipt[1] - receipt[1] % _SECOND_NS)
