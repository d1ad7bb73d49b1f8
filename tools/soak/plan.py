"""Which cases a run has, and how often it repeats each. A case's name alone determines it."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from tools.soak import other_operations, recipes, small
from tools.soak.cases import AnySpec

RECIPES: dict[str, Callable[[Random], AnySpec]] = {**recipes.RECIPES, **other_operations.RECIPES}
SMALL: dict[str, AnySpec] = {**small.SMALL, **other_operations.SMALL}
BURST = 40
_CALLS_A_CASE = 500
_GROUP = 3  # cases that are interleaved


@dataclass(frozen=True)
class Named:
    name: str
    spec: AnySpec

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())


def named(name: str) -> Named:
    """`name` is RECIPE:DRAW, or that of a small case. Raises KeyError for any other."""
    recipe, _, draw = name.partition(":")
    return Named(name, RECIPES[recipe](Random(name)) if draw else SMALL[name])


def bursts_for(calls: int, cases: int) -> int:
    return -(-calls // (cases * BURST))


def long_run(calls: int, seed: int, only: str = "") -> list[list[Named]]:
    """Groups of cases. Every recipe that matches is drawn from, and more often for more calls."""
    chosen = [recipe for recipe in RECIPES if re.search(only, recipe)]
    draws = max(calls // (_CALLS_A_CASE * max(len(chosen), 1)), 1)
    cases = [named(f"{recipe}:{seed}.{draw}") for draw in range(draws) for recipe in chosen]
    Random(seed).shuffle(cases)
    return [cases[i : i + _GROUP] for i in range(0, len(cases), _GROUP)]


def small_run(only: str = "") -> list[list[Named]]:
    return [[named(name)] for name in SMALL if re.search(only, name)]
