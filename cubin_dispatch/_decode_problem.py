"""From a decode call's arguments to a Problem. Runs once for each new kind of call."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ._arguments import (
    BIT_DTYPES,
    FLOAT32,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Describer,
    integer,
    non_negative,
    one_of,
    require_distinct_elements,
    require_rank,
    require_shape,
)
from ._errors import InvalidArgumentError, UnsupportedProblemError
from ._paged import describe_cache, describe_table
from ._problem import DType, Operand, Problem, Scale, Workspace


@dataclass(frozen=True, eq=False)
class Dialect:
    """What sets one entry point apart from the native one."""

    spelling: Mapping[str, str] = field(default_factory=dict)  # its words for the native names
    reserved_workspace_bytes: int = 0
    qk_scale_factor: float = 1.0

    def word(self, native_name: str) -> str:
        return self.spelling.get(native_name, native_name)


class DecodeOptions(NamedTuple):
    """Unchecked, as the caller gave them. The warm path passes a plain tuple in this order."""

    dialect: Dialect
    kv_layout: Any
    q_len: Any
    window_left: Any
    soft_cap: Any
    out_dtype: Any
    return_lse: Any
    pdl: Any
    shared_page_table: bool | None


class DecodeOperands(NamedTuple):
    """Likewise. `key` and `value` come from split_cache."""

    query: Any
    key: Any
    value: Any
    out: Any
    lse: Any
    workspace: Any
    page_table: Any
    kv_lens: Any
    q_offsets: Any
    sinks: Any
    draft_mask: Any
    qk_scale: Any
    out_scale: Any


_SLOT = {name: slot for slot, name in enumerate(DecodeOperands._fields)}


def _check_heads(query: Operand, key: Operand, kv_layout: str) -> None:
    (_, heads, width), kv_heads = query.shape, key.shape[1]
    if heads % kv_heads:
        raise InvalidArgumentError(
            f"query has {heads} heads, which is not a multiple of the {kv_heads} KV heads that "
            f"{key.name} has under kv_layout={kv_layout!r}. Check both shapes, and kv_layout."
        )
    if width != key.shape[-1] * (2 if key.dtype == DType.NVFP4 else 1):
        packed = " (uint8 means NVFP4; view an FP8 cache as torch.float8_e4m3fn)"
        raise InvalidArgumentError(
            f"query has head_dim {width}, but {key.name} has {key.shape[-1]}"
            f"{packed if key.dtype == DType.NVFP4 else ''}. They must match."
        )


def _count_requests(query: Operand, q_offsets: Operand | None, q_len: int, name: str) -> int:
    if q_offsets is not None:
        require_rank(q_offsets, "requests + 1")
        return max(q_offsets.shape[0] - 1, 0)
    if query.shape[0] % q_len:
        raise InvalidArgumentError(
            f"query has {query.shape[0]} tokens, which is not a multiple of {name}={q_len}. "
            "Give each request that many, or pass cumulative query offsets."
        )
    return query.shape[0] // q_len


def _require_requests(operand: Operand, batch_size: int) -> None:
    """More rows than requests are fine: engines pass buffers sized for their largest batch."""
    if operand.shape[0] < batch_size:
        raise InvalidArgumentError(
            f"{operand.name} covers {operand.shape[0]} requests, but query holds {batch_size}."
        )


def _packed(name: str, dtype: DType, shape: tuple[int, ...]) -> Operand:
    strides, span = [], 1
    for size in reversed(shape):
        strides.append(span if size > 1 else 0)
        span *= size
    return Operand(name, _SLOT[name], dtype, shape, tuple(reversed(strides)))


def _output_dtype(query: torch.Tensor, out: Any, out_dtype: Any) -> torch.dtype:
    if out_dtype is None:
        return query.dtype if out is None else out.dtype
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in FLOAT_DTYPES:
        raise UnsupportedProblemError(
            f"No kernel writes out_dtype={out_dtype!r}. Pass torch.bfloat16, torch.float16 or "
            "torch.float8_e4m3fn."
        )
    if out is not None and out.dtype != out_dtype:
        raise InvalidArgumentError(
            f"out has dtype {out.dtype}, but out_dtype is {out_dtype}. Drop one, or match them."
        )
    return out_dtype


def _describe_results(
    describer: Describer, call: DecodeOperands, options: DecodeOptions, shape: tuple[int, ...]
) -> tuple[Operand, Operand | None]:
    """`out` and `lse` as given, or as they will be allocated."""
    out = lse = None
    if call.out is not None:
        out = describer.operand("out", _SLOT["out"], call.out, FLOAT_DTYPES)
        require_shape(out, shape, "the query's tokens and heads, and V's head_dim")
        require_distinct_elements(out)
    dtype = FLOAT_DTYPES[_output_dtype(call.query, call.out, options.out_dtype)]
    if call.lse is not None:
        lse = describer.operand("lse", _SLOT["lse"], call.lse, FLOAT32, packed_rows=False)
        require_shape(lse, shape[:2], "the query's tokens and heads")
        require_distinct_elements(lse)
    elif options.return_lse:
        lse = _packed("lse", DType.FP32, shape[:2])
    return out or _packed("out", dtype, shape), lse


def _describe_draft_mask(mask: Operand, tokens: int, q_len: int) -> Operand:
    """[tokens, words], from that or from [requests, q_len, words]."""
    words = 2 * -(-q_len // 32)
    if len(mask.shape) == 3:
        requests = max(mask.shape[0], tokens // q_len)
        require_shape(mask, (requests, q_len, words), "a bit for each pair of draft tokens")
        request_stride, token_stride = mask.strides[:2]
        if q_len == 1:
            token_stride = request_stride
        if requests > 1 and request_stride != q_len * token_stride:
            raise UnsupportedProblemError(
                f"{mask.name} has strides {mask.strides}; make it contiguous."
            )
        mask = replace(mask, shape=(requests * q_len, words), strides=(token_stride, 1))
    rows = max(mask.shape[0] if mask.shape else 0, tokens)
    require_shape(mask, (rows, words), "a bit for each pair of draft tokens")
    return mask


def describe_decode(given_options: tuple[Any, ...], operands: tuple[Any, ...]) -> Problem:
    options, call = DecodeOptions(*given_options), DecodeOperands(*operands)
    dialect, describer = options.dialect, Describer("query", call.query)
    word = dialect.word

    def optional(name: str, dtypes: dict[torch.dtype, DType]) -> Operand | None:
        value = getattr(call, name)
        return None if value is None else describer.operand(word(name), _SLOT[name], value, dtypes)

    one_of("return_lse", options.return_lse, (False, True))
    one_of(word("pdl"), options.pdl, (None, False, True))
    query = describer.operand("query", _SLOT["query"], call.query, FLOAT_DTYPES)
    require_rank(query, "tokens, heads, head_dim")
    key, value = describe_cache(
        describer, (call.key, call.value), (_SLOT["key"], _SLOT["value"]), options.kv_layout
    )
    _check_heads(query, key, options.kv_layout)
    out_width = value.shape[-1] * (2 if value.dtype == DType.NVFP4 else 1)
    out, lse = _describe_results(describer, call, options, (*query.shape[:2], out_width))

    q_len = integer(word("q_len"), options.q_len, least=1)
    q_offsets = optional("q_offsets", INDEX_DTYPES)
    batch_size = _count_requests(query, q_offsets, q_len, word("q_len"))
    table = describe_table(
        describer,
        word("page_table"),
        _SLOT["page_table"],
        call.page_table,
        options.shared_page_table,
    )
    kv_lens = describer.operand(word("kv_lens"), _SLOT["kv_lens"], call.kv_lens, INDEX_DTYPES)
    require_rank(kv_lens, "requests")
    _require_requests(table, batch_size)
    _require_requests(kv_lens, batch_size)

    if (sinks := optional("sinks", FLOAT32)) is not None:
        require_shape(sinks, query.shape[1:2], "one logit for each query head")
    if (draft_mask := optional("draft_mask", BIT_DTYPES)) is not None:
        draft_mask = _describe_draft_mask(draft_mask, query.shape[0], q_len)
    window_left = -1 if options.window_left is None else options.window_left
    window_left = integer("window_left", window_left, least=-1)
    soft_cap = 0.0 if options.soft_cap is None else non_negative("soft_cap", options.soft_cap)
    if call.qk_scale is None and word("softmax_scale") == "softmax_scale":
        qk_scale = Scale(None, query.shape[-1] ** -0.5)
    else:
        qk_scale = describer.scale(
            word("softmax_scale"), _SLOT["qk_scale"], call.qk_scale, dialect.qk_scale_factor
        )
    workspace = Workspace(word("workspace"), _SLOT["workspace"], dialect.reserved_workspace_bytes)
    if call.workspace is not None:
        size = describer.workspace_bytes(workspace.name, call.workspace)
        workspace = replace(workspace, given_bytes=size)

    return Problem(
        query=query,
        key=key,
        value=value,
        out=out,
        lse=lse,
        returns_lse=bool(options.return_lse),
        page_table=table,
        kv_lens=kv_lens,
        workspace=workspace,
        batch_size=batch_size if query.shape[0] else 0,
        max_q_len=q_len,
        q_offsets=q_offsets,
        qk_scale=qk_scale,
        out_scale=describer.scale(word("out_scale"), _SLOT["out_scale"], call.out_scale),
        sinks=sinks,
        draft_mask=draft_mask,
        window_left=None if window_left < 0 else window_left,
        soft_cap=soft_cap or None,
        pdl=options.pdl is None or bool(options.pdl),
    )
