"""The kernels that a bundle has for one GPU, and how many CTAs of each an SM holds."""

from typing import NamedTuple

from cubin_dispatch._artifacts import Bundle
from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import Kernel
from cubin_dispatch._core.problem import AttentionProblem, DType, Phase
from cubin_dispatch.selectors._own.index import read_own_index
from cubin_dispatch.selectors._portable import abi
from cubin_dispatch.selectors._portable.mla import key_width

THIN_ROWS = 16


class Tile(NamedTuple):
    """An attention kernel, with the query rows and the keys that it takes at a time."""

    kernel: Kernel
    rows: int
    keys: int
    widths: tuple[int, int]  # of K and of V
    ctas_per_sm: int


class PortableIndex:
    def __init__(self, bundle: Bundle, arch: int) -> None:
        index = read_own_index(bundle, abi.LAYOUT_ID)
        columns = ("fields", "name", "file", "key", "threads", "shared_bytes")
        self.kernels: dict[int, Kernel] = {}
        self.most_sms: int | None = None  # a test bundle can stand in for a smaller GPU
        self._tiles: dict[tuple[bool, DType], dict[tuple[int, int], list[Tile]]] = {}
        for fields, *row in zip(*map(index.column, columns), strict=True):
            if fields and fields.get("gpu") == arch and None not in row:
                self._add(Kernel._make((*row, bundle)), fields.get("ctas_per_sm", 1))
                self.most_sms = fields.get("most_sms")
        if not self.kernels:
            raise UnsupportedProblemError(
                f"This GPU is sm_{arch}, and this build of {bundle.name} has no kernels for it. "
                "On Hopper the family runs only from a test bundle, which "
                "`python -m tools.bundle --stand-in sm_89` builds in a checkout."
            )

    def _add(self, kernel: Kernel, ctas_per_sm: int) -> None:
        self.kernels[kernel.key] = kernel
        key = abi.KEY.unpack(kernel.key)
        if key["tile_q_by_8"]:
            by_width = self._tiles.setdefault((key["phase"] == Phase.MLA, key["kv_dtype"]), {})
            widths = 16 * key["head_dim_by_16"], 16 * key["value_dim_by_16"]
            tile = Tile(
                kernel, 8 * key["tile_q_by_8"], 16 * key["tile_kv_by_16"], widths, ctas_per_sm
            )
            by_width.setdefault(widths, []).append(tile)

    def tiles_for(self, problem: AttentionProblem) -> tuple[Tile, Tile]:
        """The narrowest thin tile and the narrowest full one that are wide enough."""
        key, value, is_mla = problem.key, problem.value, problem.phase == Phase.MLA
        by_width = self._tiles.get((is_mla, DType.E4M3 if key.dtype == DType.E5M2 else key.dtype))
        if not by_width:
            raise UnsupportedProblemError(
                f"{key.name} is {key.dtype}, but {abi.BUNDLE} has kernels only for bf16, fp16, "
                "e4m3 or e5m2. Keep the cache in one of those."
            )
        width = key_width(problem)
        fitting = [
            tile
            for widths in sorted(by_width)
            if widths[0] >= width and widths[1] >= value.width
            for tile in by_width[widths]
        ]
        thin = next((tile for tile in fitting if tile.rows == THIN_ROWS), None)
        full = next((tile for tile in fitting if tile.rows > THIN_ROWS), None)
        if thin is None or full is None:
            widest = max(by_width)
            raise UnsupportedProblemError(
                f"{key.name} has head_dim {width} and its values {value.width}, but "
                f"{abi.BUNDLE} has kernels only up to {widest[0]} and {widest[1]}. Use another "
                "attention backend for this layer."
            )
        return thin, full
