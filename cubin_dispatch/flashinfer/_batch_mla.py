"""`BatchMLAPagedAttentionWrapper`."""

import numbers
from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._ops.checks import integer, one_of, require_tensor
from cubin_dispatch._ops.planned import PLANNED_MLA
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._torch.entry import Attended, lse_method_overloads
from cubin_dispatch.flashinfer._batch_prefill import PrefillWrapper
from cubin_dispatch.flashinfer._buffers import graph_buffer
from cubin_dispatch.flashinfer._indices import Pages, Spans, bound_of, read_spans
from cubin_dispatch.flashinfer._latent_rows import cache_rows, query_rows
from cubin_dispatch.flashinfer._refusals import refuse_features
from cubin_dispatch.flashinfer._scales import product
from cubin_dispatch.flashinfer._wrapper import WRAPPER, logit_options

_LISTED = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
_DENSE = ("cum_seq_lens_q", "block_tables", "seq_lens", "max_q_len")
_TILE_KEYS = 128  # Blackwell's kernels read the table's entries for so many keys at a time
_LEAST_TABLE_PAGE = 16  # a dense table of smaller pages would be large, and no faster

# What a plan says of later runs. Kernels are chosen in `run`, from the arguments themselves.
_DECLARATIONS = {
    "query_layout": (None, "packed", "split"),
    "kv_cache_layout": (None, "packed", "split"),
    "lse_mode": ("none", "base2", "basee"),
    "output_scale": ("none", "per-tensor"),
    "scale_mode": ("default", "kv-per-tensor", "bmm-scalar", "bmm-tensor"),
    "skip_softmax": (False, True),
    "enable_pdl": (None, False, True),
    "use_sinks": (False, True),
}


def _read_batch(metadata: Any, listed: Any, dense: Any) -> tuple[Spans, Pages, Any]:
    """The queries, their pages and `max_q_len`, from whichever form was given."""
    has_listed, has_dense = (any(x is not None for x in form) for form in (listed, dense))
    if has_listed + has_dense + (metadata is not None) != 1:
        raise InvalidArgumentError(
            f"plan takes a batch in one of three forms: {', '.join(_LISTED)}; or "
            f"{', '.join(_DENSE)}; or metadata."
        )
    if metadata is not None:
        if not all(hasattr(metadata, name) for name in (*_LISTED, *_DENSE)):
            raise InvalidArgumentError(
                f"metadata is a {type(metadata).__name__}, but must have the attributes "
                f"{', '.join((*_LISTED, *_DENSE))}. Or pass those as arguments."
            )
        listed, dense = ([getattr(metadata, name) for name in form] for form in (_LISTED, _DENSE))
        has_dense = dense[1] is not None
    if has_dense:
        queries = read_spans("cum_seq_lens_q", dense[0])
        table, lens = require_tensor("block_tables", dense[1]), require_tensor("seq_lens", dense[2])
        return queries, Pages(torch.zeros_like(queries.offsets), None, None, lens, table), dense[3]
    pages = Pages(listed[1], listed[2], None, require_tensor("kv_len_arr", listed[3]))
    return read_spans("qo_indptr", listed[0]), pages, dense[3]


def _cache_scale(ckv_scale: Any, kpe_scale: Any) -> Any:
    """The one scale of a row, or None."""
    are_numbers = isinstance(ckv_scale, numbers.Real) and isinstance(kpe_scale, numbers.Real)
    if not (ckv_scale is kpe_scale or (are_numbers and ckv_scale == kpe_scale)):
        raise UnsupportedProblemError(
            "MLA kernels have one scale for a whole row, so ckv_scale and kpe_scale must be the "
            "same number. Multiply q_pe by kpe_scale / ckv_scale, and pass ckv_scale as both."
        )
    return ckv_scale


def _with_rotary_parts(signature: Signature) -> Signature:
    """They follow the query, with the other tensors that `run` passes."""
    query, *rest = signature.operands
    options, operands = signature.options, (query, "query_rotary", "key_rotary", *rest)
    return Signature(signature.operation, " ".join(options), " ".join(operands), **signature.fixed)


class BatchMLAPagedAttentionWrapper(PrefillWrapper):
    """MLA over a paged latent cache. `plan` once a step, then `run` once a layer."""

    _signature = _with_rotary_parts(WRAPPER).varied(
        PLANNED_MLA,
        spelling={
            "query": "query",
            "query_rotary": "q_pe",
            "key_rotary": "kpe_cache apart from ckv_cache",
            "page_offsets": "kv_indptr",
            "page_table": "kv_indices",
            "dense_table": "kv_indices or block_tables",
            "kv_lens": "kv_len_arr or seq_lens",
            "num_qo_heads": "num_heads",
            "head_dim_qk": "head_dim_ckv + head_dim_kpe",
            "head_dim_vo": "head_dim_ckv",
            "latent_dim": "head_dim_ckv",
            "out_dtype": "output_dtype",
        },
        widens_output=True,
    )

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        super().__init__(float_workspace_buffer, "HND", "auto" if backend == "xqa" else backend)
        one_of("fp8q_backend", fp8q_backend, ("auto", "specialized", "dequant"))
        self._lse_mode, self._needs_whole_rows = "none", True
        self._enable_pdl: bool | None = None
        if use_cuda_graph:
            offsets = graph_buffer("qo_indptr", qo_indptr, self.device)
            batch_size = max(len(offsets) - 1, 0)
            given = {"q_offsets": ("qo_indptr", offsets)}
            for field, name, buffer, size in (
                ("kv_lens", "kv_len_arr", kv_len_arr, batch_size),
                ("page_table", "kv_indices", kv_indices, None),  # its size bounds the table's width
            ):
                given[field] = name, graph_buffer(name, buffer, self.device, size)
            self._fix_buffers(batch_size, given)

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: torch.dtype | None = None,
        kv_data_type: torch.dtype | None = None,
        use_profiler: bool = False,
        *,
        metadata: Any = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: torch.dtype | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Checks and copies a batch's index tensors. Those on the GPU are waited for.

        The arguments from `num_heads` to `q_data_type` are required.
        """
        refuse_features(use_profiler=use_profiler)
        declared = (
            query_layout, kv_cache_layout, lse_mode, output_scale, scale_mode, skip_softmax,
            enable_pdl, use_sinks,
        )  # fmt: skip
        for (name, choices), value in zip(_DECLARATIONS.items(), declared, strict=True):
            one_of(name, value, choices)
        one_of("causal", causal, (False, True))
        if sm_scale is None:
            raise InvalidArgumentError(
                "sm_scale is required, since it follows from the head dim before absorption, which "
                "plan is not told. For DeepSeek it starts from 192 ** -0.5."
            )
        latent_dim = integer("head_dim_ckv", head_dim_ckv, least=1)
        sizes = (num_heads, 1, latent_dim + integer("head_dim_kpe", head_dim_kpe, 0), latent_dim)
        dtypes = (q_data_type, kv_data_type, output_dtype)
        planned = self._begin_plan(sizes, page_size, dtypes, batch_invariant=False)
        queries, pages, max_q_len = _read_batch(
            metadata,
            (qo_indptr, kv_indptr, kv_indices, kv_len_arr),
            (cum_seq_lens_q, block_tables, seq_lens, max_q_len),
        )
        # The grid grows with this bound, so in a graph it is not the batch's total, as in prefill.
        bound = bound_of("max_q_len", max_q_len, queries.longest) or max(queries.longest, 1)
        needs = planned.needs
        causal = causal or (needs.plain_mla and bound == 1)  # a lone token sees every key anyway
        logits = logit_options(causal, "NONE", False, -1, None, sm_scale, None, None)
        if (planned.page_size or 1) >= _LEAST_TABLE_PAGE:
            needs = needs._replace(dense_page_table=True)
        planned = planned._replace(batch_size=len(queries.lens), needs=needs)
        contents = self._read_pages(pages, planned)
        self._least_table_width = _TILE_KEYS // (planned.page_size or 1)
        lens = contents["kv_lens"]
        self._commit_queries(queries, planned, logits, contents, lens, True, (bound, None, None))
        self._lse_mode, self._enable_pdl = lse_mode, enable_pdl
        self._needs_whole_rows = needs.whole_mla_query

    @lse_method_overloads
    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Any = None,
        kv_cache: Any = None,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: float | Tensor | None = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: float | Tensor | None = None,
        bmm2_scale: float | Tensor | None = None,
    ) -> Attended:
        """Returns `out`, or `(out, lse)` with `return_lse`.

        `query` and `kv_cache` are each whole rows, or a pair of their latent and rotary parts.
        """
        if not (profiler_buffer is None and kv_len is page_table is ckv_scale_arr is None):
            refuse_features(
                profiler_buffer=profiler_buffer, kv_len=kv_len, page_table=page_table,
                ckv_scale_arr=ckv_scale_arr,
            )  # fmt: skip
        if return_lse_base_on_e is not False:
            one_of("return_lse_base_on_e", return_lse_base_on_e, (False, True))
        contradicts = self._lse_mode == ("base2" if return_lse_base_on_e else "basee")
        if contradicts and (lse is not None or return_lse):
            raise InvalidArgumentError(
                f"The plan has lse_mode={self._lse_mode!r}, but run has return_lse_base_on_e="
                f"{return_lse_base_on_e}. Make them agree."
            )
        cache, k_rotary = cache_rows(kv_cache, ckv_cache, kpe_cache)
        q, q_rotary = query_rows(query, q_nope, q_pe, self._needs_whole_rows)
        scales: tuple[Any, ...] = (None, None, None)
        if not (q_scale is None and ckv_scale is kpe_scale is bmm2_scale is None):
            scale = _cache_scale(ckv_scale, kpe_scale)
            qk_scale = product(q, q_scale=q_scale, ckv_scale=scale)
            scales = (qk_scale, None, product(q, ckv_scale=scale, bmm2_scale=bmm2_scale))
        return self._run(
            (q, q_rotary, k_rotary, cache, None, out, lse), scales, return_lse, self._enable_pdl,
            sinks=sinks, skip_softmax=skip_softmax_threshold_scale_factor, o_scale=o_scale,
            lse_base="ln" if return_lse_base_on_e else "log2",
            sm_scale=None if bmm1_scale is None else product(q, bmm1_scale=bmm1_scale),
        )  # fmt: skip
