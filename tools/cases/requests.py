"""Puts together the requests of a server's step, some of which begin with the same keys."""

from collections.abc import Iterable
from random import Random
from typing import Any

from tools.cases.spec import Fork


class Requests:
    """`lens` holds (query tokens, keys) pairs of requests that share nothing."""

    def __init__(self, lens: Iterable[tuple[int, int]] = ()) -> None:
        self.lens, self.forks = list(lens), list[Fork]()

    def add(self, q_len: int, kv_len: int, source: int | None = None, shared_keys: int = 0) -> int:
        """Returns the new request's number, which later ones can give as their `source`."""
        if source is not None:
            self.forks.append(Fork(len(self.lens), source, shared_keys))
        self.lens.append((q_len, kv_len))
        return len(self.lens) - 1

    def add_group(
        self, prefix: int, members: Iterable[tuple[int, int]], within: tuple[int, int] | None = None
    ) -> int:
        """`members` holds (query tokens, keys after the prefix) pairs. Returns the first's number.

        `within` nests the group: it gives a request, and how much of the prefix is that one's too.
        """
        (q_len, own_keys), *others = members
        first = self.add(q_len, prefix + own_keys, *within or ())
        for q_len, own_keys in others:
            self.add(q_len, prefix + own_keys, first, prefix)
        return first

    def fields(self, shuffled_by: Random | None = None) -> dict[str, Any]:
        """Arguments of a `Spec`."""
        order = list(range(len(self.lens)))
        if shuffled_by:
            shuffled_by.shuffle(order)
        place = {request: i for i, request in enumerate(order)}
        return {
            "q_lens": [self.lens[request][0] for request in order],
            "kv_lens": [self.lens[request][1] for request in order],
            "forks": tuple(Fork(place[a], place[b], keys) for a, b, keys in self.forks),
        }
