"""A decode call that is checked and loaded ahead of time."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cubin_dispatch._ops.decode import DECODE
from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._torch.dispatch import hold, prepare
from cubin_dispatch._torch.entry import Attended, run
from cubin_dispatch._torch.guards import Repeat, never

NATIVE_DECODE = Signature(
    DECODE,
    options="kv_layout causal window_left window_right alibi soft_cap out_dtype return_lse "
    "lse_base pdl batch_invariant shared_prefixes",
    operands="query key value out lse page_table kv_lens q_offsets q_len softmax_scale out_scale "
    "k_scale v_scale sinks alibi_slopes draft_mask",
)


class DecodePlan:
    """A decode call, checked and loaded ahead of time. Get one from `plan_decode`.

    It holds the page table, lengths and other tensors that it was given, and each run reads their
    present contents. Threads and streams may share it.
    """

    def __init__(
        self, options: Any, query: Any, kv_cache: Any, out: Any, lse: Any, held: tuple[Any, ...]
    ) -> None:
        self._options, self._out, self._lse, self._held = options, out, lse, held
        self._repeat: Repeat = never
        if not is_dynamo_compiling():
            prepare(NATIVE_DECODE, options, (query, *split_cache(kv_cache), out, lse, *held))

    def run(
        self,
        query: Tensor,
        kv_cache: Tensor | tuple[Tensor, Tensor],
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Attended:
        """Returns what `decode` would. `out` and `lse` default to those that the plan was given.

        Tensors laid out otherwise than before are checked afresh, which takes longer.
        """
        key, value = (kv_cache, ...) if type(kv_cache) is Tensor else split_cache(kv_cache)
        if out is None:
            out = self._out
        if lse is None:
            lse = self._lse
        operands = (query, key, value, out, lse) + self._held  # noqa: RUF005  (twice as fast)
        if is_dynamo_compiling():
            return run(NATIVE_DECODE, self._options, operands)
        if (result := self._repeat(operands)) is None:
            result = run(NATIVE_DECODE, self._options, operands)
            self._repeat = hold(NATIVE_DECODE, self._options, operands)
        return result
