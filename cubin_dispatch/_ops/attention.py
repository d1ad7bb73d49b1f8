"""What all attention operations check alike, and what they return."""

import math
from typing import Any

import torch

from cubin_dispatch._core import settings
from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._core.problem import AttentionProblem, DType, Operand, Phase, Scale, Workspace
from cubin_dispatch._core.sizes import larger
from cubin_dispatch._ops.call import Call
from cubin_dispatch._ops.checks import (
    FLOAT32,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    RAGGED_DTYPES,
    SINK_DTYPES,
    TensorLayout,
    fold_leading_axes,
    integer,
    non_negative,
    one_of,
    require_distinct_elements,
    require_shape,
    with_unit_axis,
)
from cubin_dispatch._ops.paged import describe_cache, describe_table
from cubin_dispatch._ops.signature import Arguments, Result

_INDEXES = ("page_table", "page_offsets", "kv_lens", "q_offsets", "kv_offsets", "top_k_lens")
_MASKS = ("draft_mask", "mask_bits", "mask_offsets", "prefix_lens", "item_positions", "key_ranges")
_VARYING_AXES = {
    "query": slice(-2),
    "out": slice(-2),
    "lse": slice(-1),
    "out_scales": slice(1),
    **dict.fromkeys((*_INDEXES, *_MASKS, "sage_q", "sage_k"), slice(None)),
}


def paged_varying_axes(given: Arguments) -> dict[str, slice]:
    if given.cache_grows:  # which is laid out as HND
        return _VARYING_AXES | dict.fromkeys(("key", "value"), slice(0, 3, 2))
    return _VARYING_AXES


def unpaged_varying_axes(given: Arguments) -> dict[str, slice]:
    is_hnd = isinstance(given.kv_layout, str) and given.kv_layout == "HND"
    return _VARYING_AXES | dict.fromkeys(("key", "value"), slice(1, 2) if is_hnd else slice(1))


def attention_results(given: Arguments) -> tuple[Result, Result]:
    query, dtype = given.query, given.out_dtype
    pools = (given.value, given.key, query)
    pool = next(x for x in pools if isinstance(x, (torch.Tensor, TensorLayout)))
    width = math.prod(pool.shape[-1:]) * (2 if pool.dtype == torch.uint8 else 1)
    if not isinstance(dtype, torch.dtype):
        widens = given.widens_output and query.dtype.itemsize == 1
        dtype = torch.bfloat16 if widens else query.dtype
    rows = tuple(query.shape[:-1])
    return ((*rows, width), dtype), ((math.prod(rows[:-1]), *rows[-1:]), torch.float32)


def require_requests(operand: Operand, batch_size: int, extra_rows: int = 0) -> None:
    """More rows than requests are fine: engines pass buffers sized for their largest batch."""
    if batch_size and operand.shape[0] < batch_size + extra_rows:
        raise InvalidArgumentError(
            f"{operand.name} covers {max(operand.shape[0] - extra_rows, 0)} requests, but the "
            f"batch holds {batch_size}."
        )


class AttentionCall(Call):
    """Each operation describes its K and V. The rest is here."""

    def paged_cache(self, query: Operand) -> tuple[Operand, Operand]:
        key, value = describe_cache(self, "kv_cache", "key", "value")
        self.check_heads(query, key, f" under kv_layout={self.given.kv_layout!r}")
        return key, value

    def check_heads(self, query: Operand, key: Operand, reading: str = "") -> None:
        (_, heads, width), kv_heads = query.shape, key.shape[1]
        if heads % kv_heads:
            raise InvalidArgumentError(
                f"query has {heads} heads, which is not a multiple of the {kv_heads} KV heads "
                f"that {key.name} has{reading}. Check both shapes."
            )
        if width != key.width:
            packed = (
                " (uint8 means NVFP4, two values a byte; view an FP8 cache as torch.float8_e4m3fn)"
            )
            raise InvalidArgumentError(
                f"query has head_dim {width}, but {key.name} has {key.width}"
                f"{packed if key.dtype == DType.NVFP4 else ''}. They must match."
            )

    def pages(self, batch_size: int) -> dict[str, Any]:
        """AttentionProblem's `page_table` and `page_offsets`."""
        if (offsets := self.optional("page_offsets", INDEX_DTYPES, "requests + 1")) is None:
            return {"page_table": self.page_table(batch_size)}
        require_requests(offsets, batch_size, extra_rows=1)
        table = with_unit_axis(self.operand("page_table", INDEX_DTYPES, "pages"), 0, 1)
        return {"page_table": table, "page_offsets": offsets}

    def page_table(self, batch_size: int) -> Operand:
        table = describe_table(self)
        require_requests(table, batch_size)
        return table

    def kv_lens(self, batch_size: int) -> Operand:
        kv_lens = self.operand("kv_lens", INDEX_DTYPES, "requests")
        require_requests(kv_lens, batch_size)
        return kv_lens

    def requests(self, query: Operand, q_len: Any) -> tuple[int, int, Operand | None]:
        """How many there are, the most query tokens in one, and where each one's tokens start."""
        q_len = integer(self.name("q_len"), q_len, least=1)
        if (q_offsets := self.optional("q_offsets", INDEX_DTYPES, "requests + 1")) is None:
            if query.shape[0] % q_len:
                raise InvalidArgumentError(
                    f"query has {query.shape[0]} tokens, which is not a multiple of "
                    f"{self.name('q_len')}={q_len}. Give each request that many, or pass "
                    "cumulative query offsets."
                )
            return query.shape[0] // q_len, q_len, None
        batch_size = larger(q_offsets.shape[0] - 1, 0)
        if self.given.batch_size is not None:
            batch_size = integer("batch_size", self.given.batch_size, least=0)
            require_requests(q_offsets, batch_size, extra_rows=1)
        return batch_size, q_len, q_offsets

    def _check_out_dtype(self, out: Operand | None) -> None:
        if (asked := self.given.out_dtype) is None:
            return
        if not isinstance(asked, torch.dtype) or asked not in FLOAT_DTYPES:
            raise UnsupportedProblemError(
                f"No kernel writes {self.name('out_dtype')}={asked!r}. Pass torch.bfloat16, "
                "torch.float16 or torch.float8_e4m3fn."
            )
        if out is not None and out.dtype != FLOAT_DTYPES[asked]:
            raise InvalidArgumentError(
                f"out has dtype {self.given.out.dtype}, but out_dtype is {asked}. Drop one, or "
                "match them."
            )

    def _out(self) -> Operand:
        """As given, or as it will be allocated."""
        has_scales = self.given.out_scales is not None
        asks_for_nvfp4 = (self.given.out_dtype, getattr(self.given.out, "dtype", None))
        if not has_scales and any(x is torch.uint8 or str(x) == "nvfp4" for x in asks_for_nvfp4):
            raise UnsupportedProblemError(
                "An out or out_dtype of NVFP4 (or uint8) needs o_sf_scale and a Blackwell GPU. "
                "Otherwise ask for torch.bfloat16, torch.float16 or torch.float8_e4m3fn."
            )
        out = self.optional("out", FLOAT_DTYPES)
        self._check_out_dtype(out)
        shape, _ = result = self.results()[0]
        if out is None:
            out = self.allocated("out", result, RAGGED_DTYPES)
        else:
            stored = (*shape[:-1], shape[-1] // 2) if has_scales else shape
            require_shape(out, stored, "the query's tokens and heads, and V's head_dim")
            require_distinct_elements(out)
        return fold_leading_axes(out) if len(shape) == 4 else out

    def _lse(self, query: Operand) -> Operand | None:
        if self.given.lse is None:
            is_returned = self.given.return_lse
            return self.allocated("lse", self.results()[1], FLOAT32) if is_returned else None
        lse = self.operand("lse", FLOAT32, packed_rows=False)
        if len(lse.shape) == 3 and lse.shape == self.given.query.shape[:-1]:
            lse = fold_leading_axes(lse)
        require_shape(lse, query.shape[:2], "the query's tokens and heads")
        require_distinct_elements(lse)
        return lse

    def _qk_scale(self, query: Operand) -> Scale:
        if self.given.softmax_scale is None and not self.given.needs_softmax_scale:
            return Scale(None, query.shape[-1] ** -0.5)
        return self.scale("softmax_scale", self.given.softmax_scale_factor)

    def _scratch(self, slot: str, reserved_bytes: int = 0) -> Workspace:
        size = None if getattr(self.given, slot) is None else self.buffer_bytes(slot)
        return Workspace(self.name(slot), slot, reserved_bytes, size)

    def _amount(self, name: str) -> float | None:
        value = getattr(self.given, name)
        return None if value is None else non_negative(self.name(name), value) or None

    def _window_right(self) -> int | None:
        name, keys = self.name("window_right"), self.given.window_right
        if keys is None or (keys := integer(name, keys, least=-1)) < 0:
            return None
        if self.given.causal and keys:
            raise InvalidArgumentError(
                f"{name}={keys} shows later keys, which causal attention hides. Leave it out, or "
                f"pass {self.name('causal')}=False."
            )
        return None if self.given.causal else int(keys)

    def _alibi(self, query: Operand) -> dict[str, Any]:
        one_of("alibi", self.given.alibi, (False, True))
        if (slopes := self.optional("alibi_slopes", FLOAT32)) is not None:
            require_shape(slopes, query.shape[1:2], "one slope for each query head")
        if not (slopes or self.given.alibi):
            return {}
        name = slopes.name if slopes else self.name("alibi")
        if not self.given.causal:
            raise InvalidArgumentError(
                f"{name} goes with causal attention. Leave it out, or pass "
                f"{self.name('causal')}=True."
            )
        if self.given.draft_mask is not None:
            raise UnsupportedProblemError(
                f"No kernel takes {name} together with {self.name('draft_mask')}. Leave one out."
            )
        return {"alibi": True, "alibi_slopes": slopes}

    def _v_starts_at_k(self, value: Operand) -> bool:
        if value.slot != "value":
            return value.offset_bytes == 0
        return bool(self.given.key.start == self.given.value.start)

    def problem(
        self, phase: Phase, query: Operand, value: Operand, batch_size: int, **described: Any
    ) -> AttentionProblem:
        """Adds the results, scales, sinks, mask options and scratch to what a phase described."""
        given = self.given
        one_of(self.name("return_lse"), given.return_lse, (False, True))
        one_of(self.name("causal"), given.causal, (False, True))
        one_of(self.name("pdl"), given.pdl, (None, False, True))
        one_of(self.name("batch_invariant"), given.batch_invariant, (False, True))
        spelling = given.spelling
        if is_always_invariant := settings.is_on(settings.BATCH_INVARIANT):
            spelling = {**spelling, "batch_invariant": settings.BATCH_INVARIANT}
        if (sinks := self.optional("sinks", SINK_DTYPES)) is not None:
            require_shape(sinks, query.shape[1:2], "one logit for each query head")
        window_left = -1 if given.window_left is None else given.window_left
        window_left = integer("window_left", window_left, least=-1)
        window_right = self._window_right()
        out, lse, bound = self._out(), self._lse(query), given.max_kv_len
        return AttentionProblem(
            phase=phase,
            query=query,
            value=value,
            out=out,
            lse=lse,
            returns_lse=bool(given.return_lse),
            natural_log_lse=self.has_natural_log_lse() and lse is not None,
            workspace=self._scratch("workspace", given.reserved_workspace_bytes),
            counters=None if given.counters is None else self._scratch("counters"),
            batch_size=batch_size if query.shape[0] else 0,
            max_kv_len=None if bound is None else integer(self.name("max_kv_len"), bound, least=0),
            qk_scale=self._qk_scale(query),
            out_scale=self.scale("out_scale"),
            sinks=sinks,
            causal=bool(given.causal),
            window_left=None if window_left < 0 else window_left,
            window_right=window_right,
            **self._alibi(query),
            soft_cap=self._amount("soft_cap"),
            skip_softmax=self._amount("skip_softmax"),
            pdl=given.pdl is None or bool(given.pdl),
            batch_invariant=is_always_invariant or bool(given.batch_invariant),
            follows_flashinfer=given.follows_flashinfer,
            v_starts_at_k=self._v_starts_at_k(value),
            spelling=spelling,
            **described,
        )
