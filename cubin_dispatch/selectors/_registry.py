"""The families of kernels, and which of them serves a problem."""

import functools
import importlib
import os
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from cubin_dispatch._core import settings
from cubin_dispatch._core.errors import (
    BatchTooLargeError,
    InvalidArgumentError,
    UnsupportedProblemError,
)
from cubin_dispatch._core.key import listed
from cubin_dispatch._core.launch import Kernel, Selection
from cubin_dispatch._core.problem import AttentionProblem, Device, Problem


class OpenFamily(Protocol):
    def select(self, problem: Problem, device: Device) -> Selection: ...

    def preloadable(self) -> Iterable[tuple[Kernel, int]]:
        """The kernels that `preload()` loads, each with the size of its params."""
        ...


class Needs(NamedTuple):
    """What a caller that builds its own operands must provide."""

    dense_page_table: bool = False  # rather than one flat list with offsets
    max_kv_len: bool = False  # without it, kernels are chosen for all that the table can hold
    plain_mla: bool = False  # causal, with a query of the cache's dtype
    whole_mla_query: bool = False  # rather than its latent and its rotary part
    unrounded_mla_query: bool = False  # of 16 bits, even over an 8-bit cache, unless `plain_mla`


class Family(NamedTuple):
    name: str
    archs: tuple[int, ...]
    package: str  # with `abi.py`, and a `family.py` that has `open_family(arch)`
    needs: Needs = Needs()
    test_archs: tuple[int, ...] = ()  # where it runs only by name, and from a test bundle

    @functools.cache  # noqa: B019  (families live as long as the process)
    def open(self, arch: int) -> OpenFamily:
        opened: OpenFamily = importlib.import_module(f"{self.package}.family").open_family(arch)
        return opened


# Best first.
FAMILIES = [
    Family("hopper-fmha", (90,), "cubin_dispatch.selectors._hopper"),
    Family(
        "trtllm-fmha",
        (100, 103),
        "cubin_dispatch.selectors._trtllm",
        Needs(dense_page_table=True, max_kv_len=True, plain_mla=True, whole_mla_query=True),
    ),
    Family(
        "portable-fmha",
        (80, 86, 87, 89, 100, 103, 120, 121),
        "cubin_dispatch.selectors._portable",
        Needs(unrounded_mla_query=True),
        test_archs=(90,),
    ),
]


def _listed_archs(families: Iterable[Family]) -> str:
    archs = sorted({arch for family in families for arch in family.archs})
    return ", ".join(f"sm_{arch}" for arch in archs)


def _chosen_family() -> Family | None:
    if not (name := os.environ.get(settings.FAMILY, "").strip()):
        return None
    for family in FAMILIES:
        if family.name == name:
            return family
    names = listed(family.name for family in FAMILIES)
    raise InvalidArgumentError(f"{settings.FAMILY} is {name!r}. Set it to {names}, or unset it.")


def families_for(arch: int) -> list[Family]:
    if chosen := _chosen_family():
        if arch not in chosen.archs + chosen.test_archs:
            raise UnsupportedProblemError(
                f"This GPU is sm_{arch}, but {settings.FAMILY} names {chosen.name}, which has "
                f"kernels only for {_listed_archs([chosen])}. Unset it."
            )
        return [chosen]
    if not (families := [family for family in FAMILIES if arch in family.archs]):
        raise UnsupportedProblemError(
            f"This GPU is sm_{arch}, and there are kernels only for {_listed_archs(FAMILIES)}. "
            "Use such a GPU, or another attention backend on this one."
        )
    return families


@functools.cache
def needs_of(arch: int) -> Needs:
    """Enough for any of that GPU's families. None is opened."""
    if chosen := _chosen_family():
        return chosen.needs
    needs = [family.needs for family in FAMILIES if arch in family.archs]
    return Needs(*map(any, zip(*needs, strict=True)))


def select(problem: Problem, device: Device) -> Selection:
    """Only a refusal passes the problem on, so the choice never depends on a download."""
    refusals: dict[str, str] = {}
    for family in families_for(device.arch):
        try:
            selection = family.open(device.arch).select(problem, device)
            return selection._replace(family=family.name, passed_over=refusals)
        except UnsupportedProblemError as refusal:
            refusals[family.name] = str(refusal)
            is_invariant = isinstance(problem, AttentionProblem) and problem.batch_invariant
            if is_invariant and isinstance(refusal, BatchTooLargeError):
                break  # another family would give other bits than smaller batches get
    reasons = [f"{name}: {reason}" for name, reason in refusals.items()]
    raise UnsupportedProblemError(
        "\n  ".join([f"No family of kernels for sm_{device.arch} takes this call.", *reasons])
        if len(refusals) > 1
        else refusals.popitem()[1]
    )
