"""A server's step as one prefill call, whose operands a test can change before it is judged."""

from functools import cached_property

import torch

import cubin_dispatch
from cubin_dispatch import flashinfer
from tests.support.cases import same_bits
from tools.cases.batch import Batch
from tools.cases.calls import bind, poison, poisoned_outputs
from tools.cases.errors import fault, has_8_bit_logits, tolerance
from tools.cases.expected import expected
from tools.cases.pages import owners_and_places
from tools.cases.realistic import MEANS
from tools.cases.spec import Spec

DEVICE = "cuda"
SLACK = 2  # the errors of a single decode row do not average out
STALE = 7  # in an output, so that NaN can come only from the kernel
RESERVED_BYTES = 8 << 20  # of a workspace of FlashInfer's trtllm functions


def step_spec(requests, shuffled_by=None, **fields):
    """A tile of 128 rows has 32 tokens, and a request with over 16 tokens is not thin."""
    fields = {"heads": 8, "kv_heads": 2, "data": MEANS, **fields}
    return Spec("prefill", **requests.fields(shuffled_by), **fields)


def assert_same_bits(got, want):
    for name, a, b in zip(("out", "lse"), got, want, strict=True):
        assert same_bits(a, b), f"{name} differs"


class Step:
    """A native paged call also has `query`, `cache`, `table`, `kv_lens` and `q_offsets`."""

    def __init__(self, spec, tokens=None):
        self.spec, self.batch = spec, Batch(spec, 0, DEVICE, tokens)
        self.rebind()

    def rebind(self):
        """Lays the batch out again, as a test must after it changes the batch's mask."""
        self.call = bind(self.batch)
        if self.call.func is cubin_dispatch.prefill:
            self.query, self.cache, self.table, self.kv_lens, self.q_offsets, _ = self.call.args
            self.options = self.call.keywords
            self.call = self._call_with_own_operands

    def _call_with_own_operands(self, **options):
        return cubin_dispatch.prefill(
            self.query, self.cache, self.table, self.kv_lens, self.q_offsets, max(self.spec.q_lens),
            **{**self.options, "sinks": self.batch.sinks, **options},
        )  # fmt: skip

    @cached_property
    def want(self):
        return expected(self.batch)

    def run(self, **options):
        out, lse = poisoned_outputs(self.batch)
        self.call(out=out, lse=lse, **options)
        return out, lse

    def run_in(self, workspace):
        spec, (out, lse) = self.spec, poisoned_outputs(self.batch)
        kv_offsets = torch.tensor(self.batch.kv_starts, dtype=torch.int32, device=DEVICE)
        flashinfer.prefill.trtllm_batch_context_with_kv_cache(
            self.query, self.cache, workspace, self.table, self.kv_lens, max(spec.q_lens),
            max(spec.kv_lens), spec.softmax_scale, 1.0, len(spec.q_lens), self.q_offsets,
            kv_offsets, kv_layout=spec.kv_layout, out=out, lse=lse,
        )  # fmt: skip
        return out, lse

    def compare(self, out, lse, limit=None):
        lse_limit = 5e-2 if has_8_bit_logits(self.spec) else 2e-3
        found = fault(out, lse, self.want, limit or SLACK * tolerance(self.spec), lse_limit)
        assert found is None, f"{found}; {self.spec}"

    def check(self, **options):
        """The second call meets what the first one left in scratch memory."""
        first, second = self.run(**options), self.run(**options)
        self.compare(*first)
        assert_same_bits(second, first)

    def check_with_head_scales(self):
        batch, scales = self.batch, {}
        for name, part in (("q_scale", "query"), ("k_scale", "keys"), ("v_scale", "values")):
            tokens = getattr(batch, part)
            scales[name] = torch.linspace(-0.75, 1.25, tokens.shape[1], device=DEVICE)
            setattr(batch, part, tokens.double() * scales[name].double()[:, None])
        self.check(**scales)

    def check_nan_in(self, requests):
        """These requests must be all NaN, and the others right."""
        out, lse = (x.fill_(STALE) for x in poisoned_outputs(self.batch))
        self.call(out=out, lse=lse)
        rows = torch.isin(self.want.owners, torch.tensor(list(requests), device=DEVICE))
        assert rows.any() and out[rows].isnan().all() and lse[rows].isnan().all()
        out[rows], lse[rows] = self.want.out[rows].to(out.dtype), self.want.lse[rows].float()
        self.compare(out, lse)

    def follow_tables(self):
        """Makes the reference read the pages that the changed table names. Pools must be NHD."""
        owners, places = (x.to(DEVICE) for x in owners_and_places(self.spec.kv_lens))
        size = self.spec.page_size
        tables = self.table.unbind(1) if self.table.ndim == 3 else (self.table, self.table)
        self.batch.keys, self.batch.values = (
            pool[table[owners, places // size].long(), places % size]
            for pool, table in zip(self.cache, tables, strict=True)
        )
        vars(self).pop("want", None)


def step_of_large_logits(spec, magnitude, sign):
    """All logits are equal. V grows along a request, so a piece with a wrong weight shows."""
    places = owners_and_places(spec.kv_lens)[1].to(DEVICE)
    shape = len(places), spec.kv_heads, spec.widths[0]
    query = torch.full((sum(spec.q_lens), spec.heads, shape[2]), sign * magnitude, device=DEVICE)
    values = (1 + 8 * places / max(spec.kv_lens))[:, None, None].expand(shape)
    return Step(spec, (query, torch.full(shape, magnitude, device=DEVICE), values.contiguous()))


class Buffers:
    """Operands with room for any of `steps`, as an engine keeps them for a captured graph."""

    def __init__(self, steps, least_tokens=0, max_q_len=None):
        def room_for(tensors, rows=0):
            shape = [max(sizes) for sizes in zip(*(x.shape for x in tensors), strict=True)]
            return tensors[0].new_empty(max(shape[0] + 3, rows), *shape[1:])

        self.query = room_for([step.query for step in steps], least_tokens)
        self.max_q_len = max_q_len or len(self.query)
        self.cache = tuple(room_for([step.cache[i] for step in steps]) for i in (0, 1))
        self.table = room_for([step.table for step in steps])
        self.kv_lens = self.table.new_empty(len(self.table))
        self.q_offsets = self.table.new_empty(len(self.table) + 1)
        self.out = torch.empty_like(self.query, dtype=steps[0].spec.out_dtype)
        self.lse = torch.empty(self.query.shape[:2], device=DEVICE)

    def load(self, step):
        for mine, its in zip((self.query, *self.cache), (step.query, *step.cache), strict=True):
            poison(mine)[: len(its)] = its
        requests, pages = step.table.shape
        self.table.fill_(-1)[:requests, :pages] = step.table
        self.kv_lens.zero_()[:requests] = step.kv_lens
        self.q_offsets.fill_(len(step.query))[: requests + 1] = step.q_offsets

    def call(self):
        operands = self.query, self.cache, self.table, self.kv_lens, self.q_offsets
        cubin_dispatch.prefill(*operands, self.max_q_len, out=self.out, lse=self.lse)

    def check(self, step, launch):
        """`launch` must get `step` right, leave the padded rows alone, and give the eager bits."""
        self.load(step)
        results, tokens = [], len(step.query)
        for run in (launch, self.call, launch):
            outputs = self.out.fill_(STALE), self.lse.fill_(STALE)
            run()
            assert all((x[tokens:] == STALE).all() for x in outputs), "a padded row is written"
            results.append([x[:tokens].clone() for x in outputs])
        step.compare(*results[0])
        for later in results[1:]:
            assert_same_bits(later, results[0])


def pieces_and_groups(step):
    """What a launch leaves in its scratch. No result shows whether it split keys or shared them."""
    workspace = torch.zeros(64 << 20, dtype=torch.uint8, device=DEVICE)
    step.compare(*step.run_in(workspace))
    words = workspace[RESERVED_BYTES:].view(torch.int32)  # see kernels/hopper/prefill/scratch.cuh
    return int(words[16]), int(words[32])


def check_in_workspace(steps, size):
    """Whatever the workspace holds, the bits are the same, and nothing past it is written."""
    memory = torch.randint(256, (RESERVED_BYTES + size + 4096,), dtype=torch.uint8, device=DEVICE)
    workspace, beyond = memory[:-4096], memory[-4096:].clone()
    firsts = [step.run_in(workspace) for step in steps]
    for step, first in zip(steps, firsts, strict=True):
        step.compare(*first)
        assert_same_bits(step.run_in(workspace), first)
    for byte in (0, 1, 0xFF):
        assert_same_bits(steps[0].run_in(workspace.fill_(byte)), firsts[0])
    assert torch.equal(memory[-4096:], beyond)
