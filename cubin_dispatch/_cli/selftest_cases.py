"""The calls that `cubin-fetch selftest` makes, and how it judges each against float64."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubin_dispatch._api.attention import decode, mla_decode, prefill, prefill_ragged
from cubin_dispatch._api.merge import merge
from cubin_dispatch._api.support import support
from cubin_dispatch._ops.checks import TORCH_DTYPES
from cubin_dispatch._ops.reference import attend, gather_tokens, relative_error

_DTYPES = {str(ours): theirs for ours, theirs in TORCH_DTYPES.items()}
# Twice what rounding the weights and the output explains.
_TOLERANCE, _LSE_TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1.5e-3}, 5e-3
# Query tokens and keys of each request. Some are long enough to be split, and one is a decode row.
_LENGTHS = {
    "decode": ((1, 3000), (1, 1), (1, 77), (1, 640)),
    "prefill": ((150, 150), (1, 2100), (40, 1500)),
    "ragged": ((150, 150), (1, 2100), (40, 1500)),
    "mla": ((1, 2500), (1, 1), (1, 130)),
}
_TABLE_TOKENS = 128  # NVIDIA's kernels read the table's entries for so many keys at a time

Expected = list[tuple[Tensor, Tensor]]  # the output and the LSE of each request


class Outcome(NamedTuple):
    name: str
    verdict: str  # "ok", "refused" or "FAILED"
    detail: str


class _Case(NamedTuple):
    phase: str
    dtypes: tuple[str, str] = ("bf16", "bf16")  # of the query and the cache
    widths: tuple[int, int] = (128, 128)
    heads: tuple[int, int] = (8, 2)
    page_size: int = 16
    options: Mapping[str, Any] = {}
    has_rotary_apart: bool = False

    def __str__(self) -> str:
        shape = f"d{self.widths[0]} h{self.heads[0]}/{self.heads[1]} page{self.page_size}"
        options = [*self.options, *["apart"] * self.has_rotary_apart]
        return " ".join([self.phase, "/".join(dict.fromkeys(self.dtypes)), shape, *options])


def _cases() -> Iterator[_Case]:
    for dtypes in (("bf16", "bf16"), ("fp16", "fp16"), ("bf16", "e4m3"), ("fp16", "e5m2")):
        for width in (64, 128, 256):
            yield from (_Case(phase, dtypes, (width, width)) for phase in ("decode", "prefill"))
    for dtype in ("bf16", "fp16"):
        yield _Case("ragged", (dtype, dtype), (192, 128), (4, 4))
    for heads in (16, 128):
        mla = _Case("mla", widths=(576, 512), heads=(heads, 1), page_size=64)
        for dtypes in (("bf16", "bf16"), ("fp16", "fp16"), ("bf16", "e4m3")):
            yield mla._replace(dtypes=dtypes)
        yield mla._replace(has_rotary_apart=True)
    for phase in ("decode", "prefill"):
        yield _Case(phase, widths=(80, 80), heads=(7, 1), page_size=3)
        for option in ({"window_left": 100}, {"soft_cap": 5.0}, {"alibi": True}):
            yield _Case(phase, options=option)
        yield from (_Case(phase, options={name: True}) for name in ("sinks", "batch_invariant"))


def _bind(case: _Case, device: str) -> tuple[Callable[..., object], Expected]:
    """The call, which takes `out` and `lse`."""
    (q_lens, kv_lens), size = zip(*_LENGTHS[case.phase], strict=True), case.page_size
    int32 = partial(torch.tensor, dtype=torch.int32, device=device)
    columns = -(-(max(kv_lens) + -max(kv_lens) % _TABLE_TOKENS) // size)
    table = torch.randperm(len(kv_lens) * columns, device=device).int().view(-1, columns)
    q_dtype, kv_dtype = (_DTYPES[name] for name in case.dtypes)
    query = torch.randn(sum(q_lens), case.heads[0], case.widths[0], device=device).to(q_dtype)
    keys, values = (
        torch.randn(table.numel(), size, case.heads[1], width, device=device).to(kv_dtype)
        for width in case.widths
    )
    if case.phase == "mla":
        values = keys[..., : case.widths[1]]
    options, scale = dict(case.options), case.widths[0] ** -0.5
    if "sinks" in options:
        options["sinks"] = 5 + torch.randn(case.heads[0], device=device)

    tokens = [
        [gather_tokens(pool, pages, length) for pages, length in zip(table, kv_lens, strict=True)]
        for pool in (keys, values)
    ]
    masking = {name: value for name, value in options.items() if name != "batch_invariant"}
    requests = zip(query.split(q_lens), *tokens, strict=True)  # type: ignore[no-untyped-call]
    expected = [attend(q, k, v, scale=scale, **masking) for q, k, v in requests]

    options["softmax_scale"] = scale
    paged, q_offsets = (table, int32(kv_lens)), int32([0, *accumulate(q_lens)])
    if case.phase == "mla":
        rows: list[Any] = [query, keys[:, :, 0]]
        if case.has_rotary_apart:
            rows = [tuple(map(Tensor.contiguous, x.split(case.widths[1], -1))) for x in rows]
        return partial(mla_decode, rows[0], rows[1], *paged, q_len=1, **options), expected
    if case.phase == "decode":
        return partial(decode, query, (keys, values), *paged, **options), expected
    if case.phase == "prefill":
        call = partial(prefill, query, (keys, values), *paged, q_offsets)
    else:
        key, value = (torch.cat(each).to(kv_dtype) for each in tokens)
        call = partial(
            prefill_ragged, query, key, value, q_offsets, int32([0, *accumulate(kv_lens)])
        )
    return partial(call, max(q_lens), **options), expected


def _bind_merge(dtype: torch.dtype, device: str) -> tuple[Callable[..., object], Expected]:
    outs, lses = torch.randn(2, 9, 8, 128, device=device), torch.randn(2, 9, 8, device=device)
    outs, logits = outs.to(dtype), lses.double() * math.log(2)

    def call(out: Tensor, lse: Tensor) -> None:
        merge(out.copy_(outs[0]), lse.copy_(lses[0]), outs[1], lses[1], in_place=True)

    return call, [((logits.softmax(0)[..., None] * outs).sum(0), logits.logsumexp(0) / math.log(2))]


def _judge(call: Callable[..., object], expected: Expected, dtype: torch.dtype) -> tuple[str, str]:
    want_out, want_lse = (torch.cat(parts) for parts in zip(*expected, strict=True))
    out = torch.full_like(want_out, math.nan, dtype=dtype, memory_format=torch.contiguous_format)
    lse = torch.full(want_lse.shape, math.nan, device=out.device)
    if not (answer := support(call, out=out, lse=lse)):
        return "refused", " ".join(str(answer.reason).split())
    again = {"out": out.clone(), "lse": lse.clone()}
    call(out=out, lse=lse)
    call(**again)
    parts = torch.split(out, [len(want) for want, _ in expected])
    error = max(relative_error(got, want) for got, (want, _) in zip(parts, expected, strict=True))
    lse_error = float((lse - want_lse).abs().nan_to_num(math.inf, math.inf).max())
    detail = f"{error:.1e}, LSE {lse_error:.0e}: {' '.join(dict.fromkeys(answer.kernels))}"
    if error > _TOLERANCE[dtype] or lse_error > _LSE_TOLERANCE:
        return "FAILED", detail
    if not (torch.equal(out, again["out"]) and torch.equal(lse, again["lse"])):
        return "FAILED", f"a second call gave other bits; {detail}"
    return "ok", detail


def run_cases(device: str) -> Iterator[Outcome]:
    """Stops at a fault, after which no call of this process can run."""
    torch.manual_seed(0)
    binders = {str(case): (partial(_bind, case), case.dtypes[0]) for case in _cases()}
    binders |= {f"merge {x}": (partial(_bind_merge, _DTYPES[x]), x) for x in ("bf16", "fp16")}
    for name, (bind, dtype) in binders.items():
        try:
            yield Outcome(name, *_judge(*bind(device), _DTYPES[dtype]))
        except RuntimeError as error:
            yield Outcome(name, "FAILED", " ".join(str(error).split()))
            return
