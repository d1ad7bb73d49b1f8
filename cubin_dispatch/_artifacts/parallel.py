"""A thread pool for work that waits on sockets, disks or hashlib."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def count_hashing_threads() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return min(8, len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1)


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Keeps this thread, and those that it starts, on the core where it is now.

    Threads that make many short system calls pass the interpreter lock at each one. Passing it
    between cores took over half the time of a cold `get`.
    """
    allowed = None
    with contextlib.suppress(AttributeError, OSError, ValueError, IndexError):
        with open("/proc/thread-self/stat", "rb") as status:
            core = int(status.read().rpartition(b")")[2].split()[36])
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        if allowed:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, allowed)


def for_each(items: Sequence[_Item], work: Callable[[_Item], object], num_threads: int) -> None:
    """Starts no new item after an exception, and raises the first.

    Unlike concurrent.futures, the threads are daemons: Ctrl-C does not wait for a stalled socket.
    """
    pending = iter(items)
    errors: list[Exception] = []

    def drain() -> None:
        try:
            for item in pending:
                if errors:
                    return
                work(item)
        except Exception as error:
            errors.append(error)

    threads = []
    for _ in range(min(num_threads, len(items)) - 1):
        thread = threading.Thread(target=drain, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            break  # a container's limit on threads
        threads.append(thread)
    drain()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
