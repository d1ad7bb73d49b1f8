"""A case can ready fresh outputs, make its call into one, and judge that against float64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cubin_dispatch import flashinfer
from tools.cases.batch import Batch
from tools.cases.cache_writes import CacheWrite, WriteSpec
from tools.cases.calls import bind, poisoned_outputs
from tools.cases.errors import TOLERANCE, fault, has_8_bit_logits, tolerance
from tools.cases.expected import Expected, expected
from tools.cases.spec import Spec

# Among thousands of tiny requests, some have errors that do not average out.
_SLACK = 2
_LSE_LIMIT, _LSE_LIMIT_8_BIT = 2e-3, 5e-2


@dataclass(frozen=True)
class MergeSpec:
    dtype: torch.dtype
    shape: tuple[int, int, int]  # tokens, heads and width
    parts: int = 2


AnySpec = Spec | MergeSpec | WriteSpec


class AttentionCase:
    """Inputs, outputs and float64 are made on `home`; the call takes its outputs on `device`."""

    def __init__(self, spec: Spec, seed: int, home: str, device: str) -> None:
        self.batch = Batch(spec, seed, home)
        self.call = bind(self.batch, device)
        self.blank = poisoned_outputs(self.batch)

    def fault(self, out: Tensor, lse: Tensor) -> str | None:
        spec = self.batch.spec
        lse_limit = _LSE_LIMIT_8_BIT if has_8_bit_logits(spec) else _LSE_LIMIT
        return fault(out, lse, expected(self.batch), _SLACK * tolerance(spec), lse_limit)


class MergeCase:
    """Two parts merge in place, so a fresh output holds the first state, and not NaN."""

    def __init__(self, spec: MergeSpec, seed: int, home: str, device: str) -> None:
        torch.manual_seed(seed)
        self._v = torch.randn(spec.parts, *spec.shape, device=home).to(spec.dtype)
        self._s = 3 * torch.randn(spec.parts, *spec.shape[:2], device=home)
        self.blank = self._v[0], self._s[0]
        self._states = self._v.to(device), self._s.to(device)

    def call(self, out: Tensor, lse: Tensor) -> None:
        v, s = self._states
        if len(v) == 2:
            flashinfer.merge_state_in_place(out, lse, v[1], s[1])
        else:  # that function allocates its results
            out[:], lse[:] = flashinfer.merge_states(v.transpose(0, 1), s.transpose(0, 1))

    def fault(self, out: Tensor, lse: Tensor) -> str | None:
        logits, tokens = self._s.double() * math.log(2), torch.arange(len(out), device=out.device)
        merged = (logits.softmax(0)[..., None] * self._v).sum(0)
        want = Expected(tokens, tokens, merged, logits.logsumexp(0) / math.log(2))
        return fault(out, lse, want, _SLACK * TOLERANCE[out.dtype], _LSE_LIMIT)


Case = AttentionCase | MergeCase | CacheWrite


def make_case(spec: AnySpec, seed: int, home: str, device: str) -> Case:
    if isinstance(spec, WriteSpec):
        return CacheWrite(spec, seed, home, device)
    if isinstance(spec, MergeSpec):
        return MergeCase(spec, seed, home, device)
    return AttentionCase(spec, seed, home, device)
