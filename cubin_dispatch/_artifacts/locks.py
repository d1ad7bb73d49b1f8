"""Locks that only save duplicate work: nothing is wrong if they fail or do nothing.

Each key is one byte of one file, so there are no lock files to clean up, and the kernel frees the
locks of a process that dies.
"""

import contextlib
import errno
import fcntl
import os
import threading

_mutex = threading.Lock()
# Closing any descriptor of a file drops all of the process's locks on it, and the kernel does
# not tell threads apart. So there is one descriptor a file, with the keys that threads hold.
_open: dict[str, tuple[int | None, set[str]]] = {}


def _forget_parents_locks() -> None:
    global _mutex
    _mutex = threading.Lock()
    _open.clear()


os.register_at_fork(after_in_child=_forget_parents_locks)


def try_acquire(path: str, key: str) -> bool:
    """False only if someone else holds `key`, which is a hex digest."""
    with _mutex:
        if path not in _open:
            _open[path] = (_open_lock_file(path), set())
        descriptor, held = _open[path]
        if key in held:
            return False
        held.add(key)
    try:
        _set_lock(descriptor, key, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            release(path, key)
            return False
    return True


def release(path: str, key: str) -> None:
    descriptor, held = _open[path]
    with contextlib.suppress(OSError):
        _set_lock(descriptor, key, fcntl.LOCK_UN)
    with _mutex:
        held.remove(key)
        if not held:
            del _open[path]
            if descriptor is not None:
                os.close(descriptor)


def _set_lock(descriptor: int | None, key: str, operation: int) -> None:
    if descriptor is not None:
        fcntl.lockf(descriptor, operation, 1, int(key[:7], 16))  # old NFS has 31-bit offsets


def _open_lock_file(path: str) -> int | None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        return None
