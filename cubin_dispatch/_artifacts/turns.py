"""Processes on one cache take turns at each download, but never hang on one another."""

import contextlib
import os
import time

from cubin_dispatch._artifacts import files, locks
from cubin_dispatch._artifacts.store import Store

_POLL_SECONDS = 0.02


class Turns:
    def __init__(self, store: Store, patience_seconds: float) -> None:
        self._store = store
        self._patience_seconds = patience_seconds
        self._held: set[str] = set()
        self._has_lost_patience = False

    def try_take(self, digest: str) -> bool:
        if not locks.try_acquire(self._store.lock_path, digest):
            return False
        self._held.add(digest)
        return True

    def wait_for(self, digest: str) -> None:
        """Returns when it is our turn, or when whoever has the turn makes no progress."""
        staged_bytes, deadline = None, 0.0
        while not self.try_take(digest) and not self._has_lost_patience:
            if time.monotonic() >= deadline:
                before, staged_bytes = staged_bytes, self._count_staged_bytes(digest)
                self._has_lost_patience |= before == staged_bytes
                deadline = time.monotonic() + self._patience_seconds
            time.sleep(_POLL_SECONDS)

    def finish(self, digest: str) -> None:
        try:
            self._held.remove(digest)
        except KeyError:
            return  # we went ahead without the turn
        locks.release(self._store.lock_path, digest)

    def _count_staged_bytes(self, digest: str) -> int:
        total = 0
        with contextlib.suppress(OSError):
            for staged in self._store.staged().get(digest, []):
                total += sum(map(os.path.getsize, files.files_below(staged)))
        return total
