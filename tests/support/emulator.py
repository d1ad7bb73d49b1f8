"""Float64 arithmetic in the place of the kernels, so that a CPU can check what a call asks for.

Each call first goes through a dry run, so what a selector would refuse is refused. The emulator
then reads memory as the problem describes it, and nothing of the entry point's own arguments.
tests/selectors checks the next step: that all which a problem asks for reaches the params.
"""

import contextlib
import math

import pytest
import torch

import cubin_dispatch
from cubin_dispatch._core.problem import DType, MergeProblem, Operand, WriteProblem
from cubin_dispatch._core.sizes import Trace
from cubin_dispatch._ops.checks import TORCH_DTYPES
from cubin_dispatch._ops.reference import attend, gather_tokens
from cubin_dispatch._ops.signature import Arguments
from cubin_dispatch._torch import dispatch, entry
from cubin_dispatch._torch.compile import ops
from cubin_dispatch._torch.guards import with_layouts
from tests.support import emulated_writes

_HEADS = ("query", "query_rotary", "key", "key_rotary", "value", "out")


def lse_unit(problem):
    return math.log(2) if problem.natural_log_lse else 1


def _bits(words, count):
    return (words[..., None] >> torch.arange(count) & 1).bool().flatten(-2)


class _Launch:
    def __init__(self, problem, operands):
        self.problem, self.operands = problem, operands

    def read(self, operand):
        tensor = self.operands[operand.slot]
        start = tensor.storage_offset() + operand.offset_bytes // operand.dtype.itemsize
        return tensor.as_strided(operand.shape, operand.strides, start)

    def rows(self, operand):
        """Like `read`, but with MLA's rotary part, and with the scales of an fp8_ds_mla row."""
        problem = self.problem
        rotary = {id(problem.query): problem.query_rotary, id(problem.key): problem.key_rotary}
        if problem.latent_scales is None or operand is problem.query:
            parts = [self.read(x) for x in (operand, rotary.get(id(operand))) if x]
            return torch.cat([x.double() for x in parts], -1) if parts[1:] else parts[0]

        def values(part):
            shape = (*part.shape[:-1], part.shape[-1] * part.dtype.itemsize)
            raw = part._replace(
                dtype=DType.UINT8, shape=shape, strides=(*part.stride_bytes[:-1], 1)
            )
            return self.read(raw).contiguous().view(TORCH_DTYPES[part.dtype]).double()

        latent = values(operand) * values(problem.latent_scales).repeat_interleave(128, -1)
        return torch.cat((latent, *map(values, filter(None, [rotary.get(id(operand))]))), -1)

    def factor(self, scale):
        if scale is None or scale.source is None:
            return 1.0 if scale is None else scale.factor
        if isinstance(scale.source, Operand):
            return scale.factor * self.read(scale.source).double().view(-1, 1)
        return scale.factor * self.operands[scale.source.slot]

    def span(self, offsets, request, otherwise):
        if offsets is None:
            return otherwise
        return slice(*self.read(offsets)[request : request + 2].tolist())

    def tokens(self, pool, request, q_len):
        problem, pages = self.problem, self.rows(pool).transpose(1, 2)
        if problem.page_table is None:
            tokens = pages[0, self.span(problem.kv_offsets, request, slice(None))].double()
        else:
            row = self.read(problem.page_table)[0 if problem.page_offsets else request, 0]
            entries = row[self.span(problem.page_offsets, request, slice(None))]
            length = int(self.read(problem.kv_lens)[request])
            assert 0 <= length <= len(entries) * problem.tokens_per_page
            tokens = gather_tokens(pages, entries, length)
        if problem.window_left is not None:  # keys before it may hold NaN, even at a weight of 0
            tokens[: max(len(tokens) - q_len - problem.window_left, 0)] = 0
        return tokens

    def mask(self, request, q_len, kv_len):
        problem = self.problem
        if problem.prefix_lens:
            prefix = int(self.read(problem.prefix_lens)[request])
            back = self.read(problem.item_positions)[request, : kv_len - prefix].long()
            keys = torch.arange(kv_len)
            first = keys - torch.cat((keys[:prefix] + 1, back)) + 1
            return ((keys < prefix) | (keys >= first[:, None]))[kv_len - q_len :]
        bits = _bits(self.read(problem.mask_bits), 8)
        if not problem.mask_offsets:
            return bits[request % len(bits), :q_len, :kv_len].expand(q_len, kv_len)
        start = int(self.read(problem.mask_offsets)[request])
        return bits.flatten()[start : start + q_len * kv_len].view(q_len, kv_len)

    def write(self, rows, q, k, v, **options):
        problem = self.problem
        out, lse = attend(
            q, k, v, scale=float(self.factor(problem.qk_scale)), soft_cap=problem.soft_cap,
            sinks=problem.sinks and self.read(problem.sinks), **options,
        )  # fmt: skip
        self.read(problem.out)[rows] = out * float(self.factor(problem.out_scale))
        if problem.lse:
            self.read(problem.lse)[rows] = lse * lse_unit(problem)

    def attend(self, request, rows):
        problem, q = self.problem, self.rows(self.problem.query)[rows].double()
        assert len(q) <= problem.max_q_len
        k, v = (self.tokens(pool, request, len(q)) for pool in (problem.key, problem.value))
        scales = map(self.factor, problem.input_scales)
        names = ("causal", "alibi", "window_left", "window_right", "chunk_size")
        options = {name: getattr(problem, name) for name in names}
        if len(q) and (problem.mask_bits or problem.prefix_lens):
            options["mask"] = self.mask(request, len(q), len(k))
        if problem.alibi_slopes:
            options["alibi"] = self.read(problem.alibi_slopes)
        if problem.key_ranges:
            begin, end = self.read(problem.key_ranges)[rows].split(1, 1)
            keys = torch.arange(len(k))
            options["mask"] = (begin <= keys) & (keys < end) & options.get("mask", True)
        if problem.draft_mask:
            words = self.read(problem.draft_mask).view(torch.int16)[rows]
            options["draft_mask"] = _bits(words, 16)[:, : len(q)]
        self.write(rows, *(x * s for x, s in zip((q, k, v), scales, strict=True)), **options)

    def attend_listed(self, token):
        problem, rows = self.problem, slice(token, token + 1)
        pool = self.rows(problem.key).flatten(0, 2)[:, None, None]
        listed = self.read(problem.sparse_rows)[token]
        if problem.top_k_lens:
            listed = listed[: self.read(problem.top_k_lens)[token]]
        keys = gather_tokens(pool, listed[listed >= 0], len(listed))
        self.write(rows, self.rows(problem.query)[rows], keys, keys[..., : problem.value.width])

    def merge(self):
        problem = self.problem
        v = torch.cat((self.read(problem.first)[:, None], self.read(problem.rest)), 1).double()
        s = torch.cat((self.read(problem.first_lse)[:, None], self.read(problem.rest_lse)), 1)
        s = s / lse_unit(problem)
        total = (s.double() * math.log(2)).logsumexp(1) / math.log(2)
        rows = self.read(problem.token_mask).bool() if problem.token_mask else slice(None)
        merged = (v * (s - total[:, None]).exp2()[..., None]).sum(1)
        for result, values in ((problem.out, merged), (problem.lse, total * lse_unit(problem))):
            self.read(result)[rows] = values[rows].to(self.read(result).dtype)

    def __call__(self):
        if isinstance(self.problem, WriteProblem):
            return emulated_writes.write(self.problem, self.read, self.factor)
        if isinstance(problem := self.problem, MergeProblem):
            return self.merge()
        for request in range(problem.batch_size):
            uniform = slice(request * problem.max_q_len, (request + 1) * problem.max_q_len)
            rows = self.span(problem.q_offsets, request, uniform)
            if not problem.sparse_rows:
                self.attend(request, rows)
            for token in range(rows.start, rows.stop) if problem.sparse_rows else ():
                self.attend_listed(token)


def _as_bfloat16(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.bfloat16)


class Emulator:
    """With `takes_float32`, float32 heads pass for bf16, so that results can be compared finely."""

    def __init__(self, takes_float32=False, arch="sm_90"):
        self.arch = arch
        self.calls = []  # each one's launches and arguments
        self._takes_float32, self._capture = takes_float32, None

    def run(self, signature, options, operands):
        named = dict(zip(signature.operands, operands, strict=True))
        is_float32 = self._takes_float32 and operands[0].dtype == torch.float32
        shown = {
            name: _as_bfloat16(x) if is_float32 and name in _HEADS and x is not None else x
            for name, x in named.items()
        }
        with cubin_dispatch.dry_run(self.arch) as launches:
            result = dispatch.run_eagerly(signature, options, tuple(shown.values()))
        given = Arguments(signature, options, with_layouts(shown, [], Trace({})))
        problem = signature.operation.describe(given)
        self.calls.append((launches, Arguments(signature, options, operands)))

        results = dict(zip(("out", "lse"), result if given.return_lse else (result,), strict=False))
        if is_float32:
            made = torch.full(results["out"].shape, math.nan)
            results["out"] = made if named.get("out") is None else named["out"]
        launch = _Launch(problem, named | results)
        launch() if self._capture is None else self._capture.append(launch)
        return tuple(results.values()) if given.return_lse else results["out"]

    def capture(self, call):
        """Like a CUDA graph, the replay keeps the tensors' addresses and every number."""
        launches = self._capture = []
        call()
        self._capture = None
        return lambda: [launch() for launch in launches]


@contextlib.contextmanager
def emulating(**options):
    """Puts an Emulator behind every entry point, eager or compiled."""
    emulator = Emulator(**options)
    with pytest.MonkeyPatch.context() as patch, cubin_dispatch.dry_run(emulator.arch):
        for module in (entry, ops):
            patch.setattr(module, "run_eagerly", emulator.run)
        yield emulator
