"""Which of the MLA kernels serves a problem."""

from typing import NamedTuple

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import Kernel
from cubin_dispatch._core.problem import SCALED_ROW_BYTES, AttentionProblem, DType, Phase
from cubin_dispatch.selectors._hopper.abi import KEY
from cubin_dispatch.selectors._hopper.index import HopperIndex
from cubin_dispatch.selectors._hopper.operands import fits_tensor_map
from cubin_dispatch.selectors._own.abi import DYNAMIC_PAGE, Mask

TILE_ROWS = TILE_KEYS = ROTARY_DIM = 64
BOX_ROWS = THIN_ROWS = 16
LATENT_DIMS = (256, 512)
DTYPES = (DType.BF16, DType.FP16, DType.E4M3)
ONLY_SPARSE_DTYPES = (DType.BF16, DType.E4M3)


class MlaKind(NamedTuple):
    """What an MLA kernel is compiled for."""

    dtype: DType  # of the cache's latent columns
    latent_dim: int
    gathers: bool  # copies rows one by one, where the others load runs of them by TMA
    fixed_chunks: bool  # for batch invariance; the other kernels have no registers for it
    only_sparse: bool = False  # gathers only listed, whole rows, which saves a few percent
    widens: bool = False  # multiplies an 8-bit K in fp16, and so takes any query
    has_scales: bool = False  # reads fp8_ds_mla rows
    tile_rows: int = TILE_ROWS

    def key(self, phase: Phase = Phase.MLA) -> int:
        """Of the kernel that attends or, with Phase.MERGE, the one that merges its chunks."""
        width = SCALED_ROW_BYTES if self.has_scales else self.latent_dim + ROTARY_DIM
        return KEY.pack(
            phase=phase,
            mask=Mask.LISTED if self.only_sparse else Mask.CUSTOM if self.gathers else Mask.CAUSAL,
            tokens_per_page_log2=DYNAMIC_PAGE,
            q_dtype=DType.BF16 if self.widens else self.dtype,
            kv_dtype=self.dtype,
            head_dim_by_16=width // 16,
            value_dim_by_16=self.latent_dim // 16,
            tile_q_by_8=self.tile_rows // 8,
            tile_kv_by_16=TILE_KEYS // 16,
            fixed_chunks=self.fixed_chunks,
        )

    def merging(self) -> "MlaKind":
        """Of the kernel that merges this one's chunks, whose records are all alike."""
        return MlaKind(DType.BF16, self.latent_dim, gathers=True, fixed_chunks=True)


def _check_dtypes(problem: AttentionProblem) -> None:
    query, key = problem.query, problem.key
    if problem.latent_scales is not None and query.dtype != DType.BF16:
        raise UnsupportedProblemError(
            f"{query.name} is {query.dtype}, but {key.name} has bf16 rotary columns. Pass a bf16 "
            "query."
        )
    if not (query.dtype in DTYPES and key.dtype in (query.dtype, DType.E4M3)):
        raise UnsupportedProblemError(
            f"{query.name} is {query.dtype} and {key.name} is {key.dtype}, but sm_90 MLA kernels "
            "need a bf16, fp16 or e4m3 query, and a cache of the same dtype or of e4m3."
        )


def _check_widths(problem: AttentionProblem) -> None:
    key, rotary, latent_dim = problem.key, problem.key_rotary, problem.value.width
    width = key.width + (rotary.width if rotary else 0)
    if latent_dim not in LATENT_DIMS or width - latent_dim not in (0, ROTARY_DIM):
        raise UnsupportedProblemError(
            f"{key.name} has {width} columns, of which {latent_dim} are latent (kv_lora_rank or "
            f"latent_dim), but sm_90 MLA kernels need 512 or 256 latent columns, and {ROTARY_DIM} "
            "more or none."
        )


def _has_boxes(problem: AttentionProblem) -> bool:
    """Whether TMA can load each warp's keys as one box of whole rows."""
    apart = (problem.sparse_rows, problem.page_offsets, problem.key_rotary, problem.latent_scales)
    tokens = problem.tokens_per_page
    is_even = tokens >= BOX_ROWS and tokens.bit_count() == 1
    return not any(apart) and is_even and fits_tensor_map(problem.key)


def _lists_whole_rows(problem: AttentionProblem) -> bool:
    has_rotary_panel = problem.key.width > problem.value.width
    is_sparse = problem.sparse_rows is not None
    return is_sparse and has_rotary_panel and problem.tokens_per_page.bit_count() == 1


def choose_kind(problem: AttentionProblem, query_rows: int) -> MlaKind:
    """`query_rows` share their keys. They vary with the batch, so invariance ignores them."""
    _check_dtypes(problem)
    _check_widths(problem)
    dtype = problem.key.dtype
    is_thin = dtype == DType.E4M3 and not problem.batch_invariant and query_rows <= THIN_ROWS
    widens = is_thin or problem.query.dtype != dtype
    return MlaKind(
        dtype,
        problem.value.width,
        gathers=not _has_boxes(problem),
        fixed_chunks=problem.batch_invariant,
        only_sparse=not widens and dtype in ONLY_SPARSE_DTYPES and _lists_whole_rows(problem),
        widens=widens,
        has_scales=problem.latent_scales is not None,
        tile_rows=THIN_ROWS if is_thin else TILE_ROWS,
    )


def find_kernel(
    problem: AttentionProblem, index: HopperIndex, kind: MlaKind, phase: Phase = Phase.MLA
) -> Kernel:
    if (kernel := index.kernels.get(kind.key(phase))) is None:
        raise UnsupportedProblemError(
            f"This bundle lacks the {'gathering' if kind.gathers else 'dense'} sm_90 MLA kernel "
            f"for a {problem.key.dtype} {problem.key.name} of {kind.latent_dim} latent columns. "
            "Use the bundle of this release."
        )
    return kernel
