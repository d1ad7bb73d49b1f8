"""What the wrappers share. `plan` fills buffers and tuples, and `run` hands them on."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._ops.checks import FLOAT_DTYPES, integer, one_of, require_tensor
from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._ops.planned import PLANNED_PREFILL
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._torch.device import target_for
from cubin_dispatch._torch.entry import Attended, run
from cubin_dispatch.flashinfer._buffers import Buffers
from cubin_dispatch.flashinfer._indices import Pages, bound_of, dense_table, extremes, lens_on_host
from cubin_dispatch.flashinfer._lse import run_with_lse_as
from cubin_dispatch.flashinfer._refusals import refuse_features, wants_alibi
from cubin_dispatch.flashinfer._scales import fold_scales
from cubin_dispatch.flashinfer._shared import RESERVED_WORKSPACE_BYTES, TRTLLM_BACKENDS, extended
from cubin_dispatch.selectors._registry import Needs, needs_of

_BUFFERS = (
    "page_table", "page_offsets", "kv_lens", "q_offsets", "kv_offsets", "mask_bits", "mask_offsets",
    "prefix_lens", "item_positions",
)  # fmt: skip

# Not follows_flashinfer: the wrappers promise what the native API does, such as 0 for an empty row.
WRAPPER = Signature(
    PLANNED_PREFILL,
    options="window_left return_lse pdl skip_softmax causal alibi soft_cap lse_base kv_layout "
    "num_qo_heads num_kv_heads head_dim_qk head_dim_vo page_size q_data_type kv_data_type "
    "out_dtype batch_invariant",
    operands="query key value out lse workspace sinks q_len key_scales value_scales softmax_scale "
    "out_scale q_scale k_scale v_scale min_q_tokens min_kv_tokens batch_size max_kv_len "
    + " ".join(_BUFFERS),
    spelling={
        "query": "q",
        "key": "k",
        "value": "v",
        "workspace": "float_workspace_buffer",
        "q_offsets": "qo_indptr",
        "kv_offsets": "kv_indptr",
        "kv_lens": "seq_lens",
        "dense_table": "block_tables",
        "softmax_scale": "sm_scale",
        "out_scale": "v_scale",
        "out_dtype": "o_data_type",
        "soft_cap": "logits_soft_cap",
        "alibi": "pos_encoding_mode='ALIBI'",
        "pdl": "enable_pdl",
        "skip_softmax": "skip_softmax_threshold_scale_factor",
        "mask_bits": "custom_mask or packed_custom_mask",
        "prefix_lens": "prefix_len_ptr",
        "item_positions": "token_pos_in_items_ptr",
        "batch_invariant": "fixed_split_size or disable_split_kv",
    },
    reserved_workspace_bytes=RESERVED_WORKSPACE_BYTES,
    shared_page_table=True,
)

_BACKENDS = (*TRTLLM_BACKENDS, "fa2", "fa3", "cutlass")
_GRAPH_TABLE_TOKENS = 1 << 17  # a request's room in a dense table that can never grow


class Planned(NamedTuple):
    """What a plan was told."""

    num_qo_heads: int
    num_kv_heads: int
    head_dim_qk: int
    head_dim_vo: int
    page_size: int | None
    q_data_type: torch.dtype
    kv_data_type: torch.dtype
    o_data_type: torch.dtype | None
    batch_invariant: bool
    needs: Needs
    batch_size: int = 0
    min_q_tokens: int = 0
    min_kv_tokens: int = 0


def planned_dtype(name: str, value: Any) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise UnsupportedProblemError(
            f"No kernel takes {name}={value!r}. Pass torch.bfloat16, torch.float16, an FP8 dtype, "
            "or the name of one."
        )
    return dtype


def wants_invariance(fixed_split_size: Any, disable_split_kv: Any) -> bool:
    """Callers pin the splits to get bits that do not depend on the batch. vLLM's -1 means off."""
    if disable_split_kv is not False:
        one_of("disable_split_kv", disable_split_kv, (False, True))
    size = 0 if fixed_split_size is None else integer("fixed_split_size", fixed_split_size, -1)
    return size > 0 or bool(disable_split_kv)


def logit_options(
    causal: Any,
    pos_encoding_mode: Any,
    use_fp16_qk_reduction: Any,
    window_left: Any,
    logits_soft_cap: Any,
    sm_scale: Any,
    rope_scale: Any,
    rope_theta: Any,
) -> tuple[Any, ...]:
    """What `plan` sets and `forward` sets again, in the order of Wrapper._set_logits."""
    if not (rope_scale is rope_theta is None and use_fp16_qk_reduction is False):
        refuse_features(
            rope_scale=rope_scale,
            rope_theta=rope_theta,
            use_fp16_qk_reduction=use_fp16_qk_reduction,
        )
    if not (sm_scale is None or isinstance(sm_scale, (float, numbers.Real, Tensor))):
        raise InvalidArgumentError(f"sm_scale={sm_scale!r} must be a number, or None.")
    soft_cap = 0.0 if logits_soft_cap is None else logits_soft_cap
    return causal, wants_alibi(pos_encoding_mode), window_left, soft_cap, sm_scale


def checked_slopes(slopes: Any, pos_encoding_mode: str, planned: Planned) -> Tensor:
    if pos_encoding_mode != "ALIBI":
        raise InvalidArgumentError("alibi_slopes needs pos_encoding_mode='ALIBI'.")
    given, heads = require_tensor("alibi_slopes", slopes), planned.num_qo_heads
    if given.dtype != torch.float32 or given.shape != (heads,):
        raise InvalidArgumentError(
            f"alibi_slopes is {given.dtype} of shape {list(given.shape)}, but must be "
            f"torch.float32 of shape [{heads}]: one slope for each of num_qo_heads."
        )
    return given.detach()


@functools.cache  # launches are remembered by their signature's identity
def _with_rare_arguments(signature: Signature) -> Signature:
    return extended(signature, "window_right", "alibi_slopes")


def returning_lse(method: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """torch.compile cannot trace functools.partialmethod."""

    @functools.wraps(method)
    def with_lse(*args: Any, **kwargs: Any) -> Any:
        kwargs["return_lse"] = True
        return method(*args, **kwargs)

    return with_lse


class Wrapper:
    _signature: ClassVar[Signature]
    _least_table_width = 0  # of a dense table

    def __init__(self, workspace: Any, kv_layout: Any, backend: Any, **refused: Any) -> None:
        refuse_features(**refused)
        one_of("kv_layout", kv_layout, ("NHD", "HND"))
        one_of("backend", backend, _BACKENDS)
        self.device = require_tensor(self._signature.argument_name("workspace"), workspace).device
        self._float_workspace_buffer, self._kv_layout = workspace, kv_layout
        self._buffers = Buffers(self.device, self._signature.argument_name, None)
        self._graph_batch_size: int | None = None
        self._graph_table_entries = 0
        self._planned: tuple[Any, ...] = ()  # the options that the latest plan set
        self._o_data_type: torch.dtype | None = None
        self._alibi_slopes: Tensor | None = None

    def _fix_buffers(self, batch_size: int, given: Mapping[str, tuple[str, Tensor]]) -> None:
        """Turns CUDA-graph mode on."""
        self._buffers = Buffers(self.device, self._signature.argument_name, given)
        self._graph_batch_size = batch_size
        if "page_table" in given:
            self._paged_kv_indices_buf = given["page_table"][1]  # SGLang fills it directly
            self._graph_table_entries = len(self._paged_kv_indices_buf)

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._graph_batch_size is not None

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor | None
    ) -> None:
        """Later runs use this workspace. Nothing here needs the second one."""
        if require_tensor("float_workspace_buffer", float_workspace_buffer).device != self.device:
            raise InvalidArgumentError(f"float_workspace_buffer must stay on {self.device}.")
        self._float_workspace_buffer = float_workspace_buffer

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer: a plan holds until the next."""

    def _size(self, field: str, value: Any) -> int:
        is_plain = value.__class__ is int and value > 0
        return value if is_plain else integer(self._signature.argument_name(field), value, least=1)

    def _begin_plan(
        self,
        sizes: tuple[Any, Any, Any, Any],
        page_size: Any,
        dtypes: tuple[Any, Any, Any],
        batch_invariant: bool,
    ) -> Planned:
        """`sizes` and `dtypes` are in Planned's order. `page_size` is `...` for unpaged keys."""
        q, kv, o = dtypes
        if sizes[3] is None:
            sizes = (*sizes[:3], sizes[2])
        heads, kv_heads, qk, vo = map(self._size, Planned._fields, sizes)
        return Planned(
            heads, kv_heads, qk, vo,
            None if page_size is ... else self._size("page_size", page_size),
            planned_dtype("q_data_type", q),
            planned_dtype("kv_data_type", q if kv is None else kv),
            None if o is None else planned_dtype(self._signature.argument_name("out_dtype"), o),
            batch_invariant,
            needs_of(target_for(self.device, "float_workspace_buffer").device.arch),
        )  # fmt: skip

    @property
    def _may_be_captured(self) -> bool:
        """If so, a graph may hold the first plan's limits."""
        return self.is_cuda_graph_enabled and bool(self._planned)

    def _read_pages(self, pages: Pages, planned: Planned) -> dict[str, Tensor]:
        """The operands that find the keys. `kv_lens` is on the host."""
        batch_size, page_size = planned.batch_size, planned.page_size or 1
        spans, lens = lens_on_host(self._signature.argument_name, pages, page_size, batch_size)
        if pages.block_tables is not None:
            table = {"dense_table": pages.block_tables[:batch_size]}
        elif not planned.needs.dense_page_table:
            table = {"page_offsets": spans.offsets, "page_table": pages.page_table[: spans.end]}
        else:
            table = {"dense_table": dense_table(spans, pages.page_table)}
        return {**table, "kv_lens": lens}

    def _commit(
        self,
        planned: Planned,
        logits: tuple[Any, ...],
        contents: Mapping[str, Tensor],
        max_q_len: int,
        kv_lens: Tensor,
        non_blocking: Any,
        max_sequence_kv: Any = None,
        window_right: int | None = None,
    ) -> None:
        """Ends a plan. Until its last refusal is past, the earlier plan stands untouched."""
        if non_blocking is not True:
            one_of("non_blocking", non_blocking, (False, True))
        max_kv_len, table_width = None, self._least_table_width
        if max_sequence_kv is not None:
            bound_of("max_sequence_kv", max_sequence_kv, extremes(kv_lens)[1])
        if self.is_cuda_graph_enabled:
            if planned.batch_size != self._graph_batch_size:
                raise InvalidArgumentError(
                    f"With use_cuda_graph=True, the buffers are for {self._graph_batch_size} "
                    f"requests, but this plan has {planned.batch_size}. Pad it with empty ones."
                )
            pages = -(-(max_sequence_kv or _GRAPH_TABLE_TOKENS) // (planned.page_size or 1))
            table_width = max(min(pages, self._graph_table_entries), table_width)
        elif planned.needs.max_kv_len:
            max_kv_len = extremes(kv_lens)[1]
        held = self._buffers.store(contents, bool(non_blocking), table_width)
        if "dense_table" in held:
            held["page_table"] = held.pop("dense_table")

        *options, _, batch_size, min_q_tokens, min_kv_tokens = planned
        buffers = (batch_size, max_kv_len, *map(held.get, _BUFFERS))
        self._planned, self._run_signature = (self._kv_layout, *options), self._signature
        slopes = held.get("alibi_slopes")
        self._alibi_slopes = None if slopes is None else slopes[: planned.num_qo_heads]
        if slopes is not None or window_right is not None:
            self._run_signature = _with_rare_arguments(self._signature)
            self._planned, buffers = (*self._planned, window_right), (*buffers, self._alibi_slopes)
        self._held = self._held_for_tracing = (min_q_tokens, min_kv_tokens, *buffers)
        if self.is_cuda_graph_enabled:  # torch.compile records a graph for each value of a number
            self._held_for_tracing = (0, 0, *buffers)
        self._max_q_len, self._o_data_type = max_q_len, planned.o_data_type
        self._default_scale = planned.head_dim_qk**-0.5
        self._custom_mask_buf = held.get("mask_bits")  # SGLang asks whether there is one
        self._set_logits(logits)

    def _set_logits(self, logits: tuple[Any, ...]) -> None:
        """vLLM reads these attributes by FlashInfer's names."""
        self._causal, self._alibi, self._window_left, self._logits_soft_cap, self._sm_scale = logits

    def _run(
        self,
        tensors: tuple[Any, ...],
        scales: tuple[Any, ...],
        return_lse: Any,
        enable_pdl: Any,
        window_left: Any = None,
        sinks: Any = None,
        kv_cache_sf: Any = None,
        skip_softmax: Any = None,
        q_len_per_req: Any = None,
        o_scale: Any = None,
        lse_base: Any = "log2",
        lse_layout: Any = "NH",
        sm_scale: Any = None,
        soft_cap: Any = None,
    ) -> Attended:
        """`tensors` is q, k, v, out and lse; `scales` is as fold_scales takes them.

        `window_left`, `q_len_per_req`, `sm_scale` and `soft_cap` replace the plan's for this run.
        """
        if not self._planned:
            raise InvalidArgumentError(f"{type(self).__name__}.run needs a plan. Call plan first.")
        if sm_scale is None:
            sm_scale = self._default_scale if self._sm_scale is None else self._sm_scale
        if len(scales) == 3 and scales[0] is scales[1] is scales[2] is o_scale is None:
            scales = (sm_scale, 1.0, None, None, None)
        else:
            scales = fold_scales(self._signature, tensors[0], sm_scale, scales, o_scale)
        key_scales, value_scales = (None, None) if kv_cache_sf is None else split_cache(kv_cache_sf)
        options = (
            self._window_left if window_left is None else window_left, return_lse, enable_pdl,
            skip_softmax, self._causal, self._alibi,
            self._logits_soft_cap if soft_cap is None else soft_cap, lse_base,
        )  # fmt: skip
        q_len = self._max_q_len if q_len_per_req is None else q_len_per_req
        others = (self._float_workspace_buffer, sinks, q_len, key_scales, value_scales)
        held = self._held_for_tracing if is_dynamo_compiling() else self._held
        operands = tensors + others + scales + held
        if lse_layout == "NH":
            return run(self._run_signature, options + self._planned, operands)
        return run_with_lse_as(lse_layout, self._run_signature, options + self._planned, operands)
