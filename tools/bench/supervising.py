"""Run trials in a child process, and carry on in a new one when a trial takes it down.

A kernel's fault ends all CUDA work in its process, and some libraries exit on a failed launch.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from multiprocessing.connection import Connection

import torch

from tools.bench.measuring import Trial
from tools.bench.results import Measurement

# A peer may compile its kernels on the first call, which takes minutes.
DEFAULT_PATIENCE_SECONDS = 900.0

Trials = Callable[[], Iterator[Trial]]


def supervise(trials: Trials, patience: float = DEFAULT_PATIENCE_SECONDS) -> Iterator[Measurement]:
    """`trials` must pickle, and give the same trials each time."""
    blanks = [trial.blank for trial in trials()]
    context = multiprocessing.get_context("spawn")
    done = 0
    while done < len(blanks):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(trials, done, sender))
        child.start()
        sender.close()
        try:
            is_usable = True
            while is_usable and done < len(blanks):
                row, is_usable = _receive(receiver, blanks[done], patience)
                done += 1
                if row is not None:
                    yield row
        finally:
            child.kill()
            child.join()
            receiver.close()


def _receive(
    receiver: Connection, blank: Measurement, patience: float
) -> tuple[Measurement | None, bool]:
    """The next trial's measurement, and whether the child can go on."""
    if not receiver.poll(patience):
        return replace(blank, failure=f"no result in {patience:g} s"), False
    try:
        return receiver.recv()
    except EOFError:
        return replace(blank, failure="the process ended"), False


def _work(trials: Trials, first: int, sender: Connection) -> None:
    for trial in islice(trials(), first, None):
        sender.send((trial.run(), _cuda_is_usable()))


def _cuda_is_usable() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
