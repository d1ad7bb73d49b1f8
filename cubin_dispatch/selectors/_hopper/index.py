"""Finds a hopper-fmha kernel by key, or says which argument has none."""

from collections.abc import Iterable, Iterator, Mapping

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.key import listed
from cubin_dispatch._core.launch import Kernel
from cubin_dispatch._core.problem import AttentionProblem, DType, Phase
from cubin_dispatch.selectors._hopper.abi import KEY
from cubin_dispatch.selectors._own.abi import DYNAMIC_PAGE, Mask
from cubin_dispatch.selectors._own.checks import head_dim_step as head_dim_step

HEAD_DIM_STEP = 16  # of the kernels' own widths
WIDEST_WHOLE_HEAD = 256  # kernels divide the columns of wider ones among warps or CTAs
_SHAPE = ("head_dim_by_16", "value_dim_by_16", "tile_q_by_8", "tile_kv_by_16")


def splits_columns(kernel: Kernel) -> bool:
    value_dim: int = KEY.unpack(kernel.key)["value_dim_by_16"] * HEAD_DIM_STEP
    return value_dim > WIDEST_WHOLE_HEAD


def has_custom_mask(problem: AttentionProblem) -> bool:
    return bool(problem.mask_bits or problem.prefix_lens or problem.key_ranges)


def _mask_of(problem: AttentionProblem) -> Mask:
    if problem.draft_mask is not None:
        return Mask.DRAFT
    if has_custom_mask(problem):
        return Mask.CUSTOM
    if problem.chunk_size is not None:
        return Mask.CHUNKED
    if problem.window_left is not None or problem.window_right is not None:
        return Mask.WINDOW
    return Mask.CAUSAL if problem.causal else Mask.NONE


def _page_log2_of(problem: AttentionProblem) -> int:
    size = problem.tokens_per_page
    if problem.page_table is None or size.bit_count() > 1:
        return DYNAMIC_PAGE
    return min(size.bit_length() - 1, DYNAMIC_PAGE)


class HopperIndex:
    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self.kernels: Mapping[int, Kernel] = {kernel.key: kernel for kernel in kernels}
        self._pages_log2 = set(KEY._column("tokens_per_page_log2", self.kernels)) - {DYNAMIC_PAGE}
        shapes = set(zip(*(KEY._column(name, self.kernels) for name in _SHAPE), strict=True))
        self._shapes = sorted(shapes, key=lambda shape: (shape[0] + shape[1], shape[2], shape))

    def has(self, problem: AttentionProblem, phase: Phase) -> bool:
        return any(self._candidates(problem, phase))

    def find(self, problem: AttentionProblem, phase: Phase, query_rows: int) -> Kernel:
        """The narrowest kernel that is wide enough, with the Q tile that fits `query_rows` best."""
        best_shape, best = (0, 0), None
        for (width, rows), kernel in self._candidates(problem, phase):
            if best and (width > best_shape[0] or best_shape[1] >= query_rows):
                break
            if (width, rows) > best_shape:
                best_shape, best = (width, rows), kernel
        if best is None:
            raise self._refusal(problem, phase)
        return best

    def _candidates(
        self, problem: AttentionProblem, phase: Phase
    ) -> Iterator[tuple[tuple[int, int], Kernel]]:
        """With their widths and their Q tiles' rows, in that order."""
        widths = problem.key.shape[-1], problem.value.shape[-1]
        page_log2 = _page_log2_of(problem)
        is_built = any(page_log2 == built for built in self._pages_log2)
        for shape in self._shapes:
            if shape[0] * HEAD_DIM_STEP < widths[0] or shape[1] * HEAD_DIM_STEP < widths[1]:
                continue
            for page in (page_log2, DYNAMIC_PAGE) if is_built else (DYNAMIC_PAGE,):
                key = KEY.pack(
                    phase=phase,
                    mask=_mask_of(problem),
                    tokens_per_page_log2=page,
                    q_dtype=problem.query.dtype,
                    kv_dtype=problem.key.dtype,
                    fixed_chunks=False,
                    **dict(zip(_SHAPE, shape, strict=True)),
                )
                if key in self.kernels:
                    yield (shape[0] + shape[1], 8 * shape[2]), self.kernels[key]

    def _refusal(self, problem: AttentionProblem, phase: Phase) -> UnsupportedProblemError:
        """Narrows the index one argument at a time, and blames the first that leaves nothing."""
        query, key = problem.query, problem.key
        head_dim = max(key.shape[-1], problem.value.shape[-1])
        pages = (_page_log2_of(problem), DYNAMIC_PAGE)
        mask = _mask_of(problem)
        narrowings = (
            ("phase", "the phase", phase.name.lower(), [phase], lambda x: Phase(x).name.lower()),
            ("kv_dtype", f"the dtype of {key.name}", key.dtype, [key.dtype], DType),
            ("q_dtype", f"the dtype of {query.name}", query.dtype, [query.dtype], DType),
            ("mask", "the mask", mask.name.lower(), [mask], lambda x: Mask(x).name.lower()),
            ("tokens_per_page_log2", "the page size", problem.tokens_per_page, pages, (2).__pow__),
        )

        def refusal(what: str, asked: object, offered: str) -> UnsupportedProblemError:
            return UnsupportedProblemError(
                f"No sm_90 {phase.name.lower()} kernel exists where {what} is {asked!s} "
                f"({query.dtype} query, {key.dtype} cache, head_dim {head_dim}, "
                f"{problem.tokens_per_page} tokens per page). It can be {offered}."
            )

        rows = list(map(KEY.unpack, self.kernels))
        for field, what, asked, accepted, show in narrowings:
            offered = sorted({row[field] for row in rows})
            if not (rows := [row for row in rows if row[field] in accepted]):
                return refusal(what, asked, listed(map(show, offered)))
        widest = max(row["head_dim_by_16"] for row in rows) * HEAD_DIM_STEP
        step = head_dim_step(key.dtype)
        return refusal("head_dim", head_dim, f"any multiple of {step} up to {widest}")
