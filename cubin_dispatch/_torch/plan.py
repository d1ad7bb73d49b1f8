"""A plan: all that is settled once for calls that differ only in sizes, addresses and scales."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from torch import Tensor

from cubin_dispatch._core.cache import Cache
from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._core.launch import PRIVATE_SCRATCH, Selection
from cubin_dispatch._core.problem import AttentionProblem, Problem
from cubin_dispatch._core.sizes import Trace
from cubin_dispatch._ops.checks import TensorLayout, contiguous_strides
from cubin_dispatch._ops.signature import Arguments, Signature
from cubin_dispatch._runtime.params import LaunchWriter, address_of
from cubin_dispatch._runtime.source import Source
from cubin_dispatch._runtime.target import Target, target_override
from cubin_dispatch._torch import device as devices
from cubin_dispatch._torch.guards import Guard, Repeat, Varying, find_varying, never, with_layouts
from cubin_dispatch._torch.scratch import scratch_provider
from cubin_dispatch.selectors._registry import select

if TYPE_CHECKING:
    from cubin_dispatch._runtime.driver import Gpu

Attended = Tensor | tuple[Tensor, Tensor]  # `out`, or `(out, lse)`
Launch = Callable[[tuple[Any, ...]], Attended]  # takes a call's operands, and makes the call

_MAX_BRANCHES = 64  # only a size that a selector needs the very value of can have so many
_MAX_SIZES = 8  # for the kinds of layer that share a plan and take turns within a step
# These seldom change in length, and their tensor maps would be encoded again at each resize.
_POOL_AXES = dict.fromkeys(
    ("key", "value", "key_scales", "value_scales", "window_cache", "workspace", "counters"),
    slice(1),
)


class _Variant(NamedTuple):
    """One path through the checks and the selector."""

    # Takes the sizes, and returns `launch`, or a key of `branches` if a condition fails.
    resize: Callable[..., Any]
    known: list[tuple[str, object]]  # the conditions that lead here, and then those that it checks
    branches: Cache[tuple[int, object], "_Variant"]


def _check_workspace(problem: Problem, selection: Selection) -> None:
    if isinstance(problem, AttentionProblem):
        given, needed = problem.workspace.given_bytes, selection.workspace_bytes
        if given is not None and given < needed:
            raise InvalidArgumentError(
                f"{problem.workspace.name} has {given} bytes, but this call needs {needed}. Pass a "
                "larger one; cubin_dispatch.support(...).workspace_bytes tells the size beforehand."
            )


def _aligned_copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _write_launch(
    source: Source, given: Arguments, selection: Selection, target: Target, never_null: set[str]
) -> None:
    """Ends `resize` with the function that it returns."""
    signature, constant, number = given.signature, source.constant, source.number
    device, is_real = getattr(given, signature.operands[0]).device, not target_override.get()
    stream = f"{constant(devices.raw_stream)}({device.index})" if is_real else "0"
    lines = [f"_stream = {stream}"]

    if moved := selection.realigned:
        lines.append(f"if {moved}.data_ptr() % 16: {moved} = {constant(_aligned_copy)}({moved})")

    returned = ("out", "lse") if given.return_lse else ("out",)
    for slot, (shape, dtype) in zip(returned, signature.operation.results(given), strict=False):
        if getattr(given, slot) is None:
            layout = (source.assign(number(x)) for x in (shape, contiguous_strides(shape)))
            allocate = constant(devices.allocator(device))
            lines.append(f"{slot} = {allocate}({', '.join(layout)}, {constant(dtype)})")

    writer = LaunchWriter(source, target, never_null)
    for spec in selection.launches:
        writer.add(spec)
        spec.kernel.bundle._note_use(spec.kernel.file)

    # What we provide lies in one buffer: a workspace if the caller has none, then private scratch.
    ours = [PRIVATE_SCRATCH, *["workspace"] * (given.workspace is None)]
    if any(slot in writer.slots for slot in ours):
        start = selection.workspace_bytes + -selection.workspace_bytes % 16 if ours[1:] else 0
        size = number(start + selection.private_scratch_bytes)
        provide = constant(scratch_provider(device, cast("Gpu", target) if is_real else None))
        lines.append(f"_start, _, _scratch = {provide}(_stream, {size})")
    for slot in writer.slots:
        address = f"{slot}.data_ptr()"
        if slot in ours:
            address = f"_start + {number(start)}" if slot == PRIVATE_SCRATCH else "_start"
        lines.append(f"{address_of(slot)} = {address}")
    lines += (*writer.lines(), f"return {', '.join(returned)}")
    used = {moved, *returned, *writer.slots, *writer.variables}
    source.lines += (
        "def launch(_operands):",
        *(f" {x} = _operands[{i}]" for i, x in enumerate(signature.operands) if x in used),
        *(" " + line for line in lines),
        "return launch",
    )


class Plan:
    """Its variants form a tree: each is tried where one of its parent's conditions fails.

    Threads and streams share all of this. What a call changes is in a Stage of its stream.
    """

    launch: Launch  # for the call that the plan was made for
    repeat: Repeat  # for the latest sizes

    def __init__(
        self,
        signature: Signature,
        options: tuple[Any, ...],
        operands: tuple[Any, ...],
        is_kept: bool,
        pools_vary: bool = False,
    ) -> None:
        """One that is not kept serves this call alone, and so traces no sizes."""
        self._signature, self._options = signature, options
        self.late_finds = 0  # calls that tried another plan first
        self._names: dict[str, str] = {}
        self._varying: list[Varying] = []
        named = dict(zip(signature.operands, operands, strict=True))
        if not is_kept:
            self.launch = self._trace(named, []).resize()
            return
        axes = signature.operation.varying_axes(Arguments(signature, options, operands))
        self._varying = find_varying(named, {**_POOL_AXES, **axes} if pools_vary else axes)
        self._root, self._guard = self._trace(named, []), Guard(named, self._varying)
        self.read_sizes = self._guard.read_sizes
        self._sized = Cache[tuple[int, ...], tuple[Launch, Repeat]](_MAX_SIZES)
        self.launch = self.at(cast(tuple[int, ...], self.read_sizes(operands)), operands)

    def at(self, sizes: tuple[int, ...], operands: tuple[Any, ...]) -> Launch:
        """`sizes` are those of the operands."""
        if (sized := self._sized.get(sizes)) is None:
            variant = self._root
            while type(answer := variant.resize(*sizes)) is tuple:
                variant = variant.branches.get(answer) or self._branch(variant, answer, operands)
            sized = self._sized.put(sizes, (answer, never))
        elif sized[1] is never:  # sizes that come twice are likely to come for every layer
            repeat = self._guard.repeater(operands, sizes, sized[0])
            sized = self._sized.put(sizes, (sized[0], repeat))
        launch, self.repeat = sized
        return launch

    def hold(self, sizes: tuple[int, ...], operands: tuple[Any, ...]) -> Repeat:
        return self._guard.repeater(operands, sizes, self.at(sizes, operands), is_held=True)

    def _branch(
        self, parent: _Variant, failure: tuple[int, object], operands: tuple[Any, ...]
    ) -> _Variant:
        named = dict(zip(self._signature.operands, operands, strict=True))
        return parent.branches.put(failure, self._trace(named, parent.known[: failure[0]]))

    def _trace(self, operands: Mapping[str, Any], known: list[tuple[str, object]]) -> _Variant:
        """Checks the call and selects for it. The `known` conditions need no second check."""
        signature, trace = self._signature, Trace(self._names)
        given = Arguments(signature, self._options, with_layouts(operands, self._varying, trace))
        never_null = {
            slot
            for slot, x in vars(given).items()
            if isinstance(x, TensorLayout) and x.device.type != "meta" and 0 not in x.shape
        }
        problem, first = signature.operation.describe(given), signature.operands[0]
        target = devices.target_for(operands[first].device, signature.argument_name(first))
        selection = select(problem, target.device)
        if stand_in := target_override.get():
            stand_in.note(selection)
        _check_workspace(problem, selection)

        source = Source()
        _write_launch(source, given, selection, target, never_null)
        skipped = set(known)
        conditions = [x for x in trace.conditions.values() if x[:2] not in skipped]
        for label, condition in enumerate(conditions, len(known)):
            source.check_first(condition, label)
        source.namespace |= trace.functions
        resize = source.define("resize", ", ".join(f"_s{i}" for i in range(len(self._varying))))
        return _Variant(resize, known + [x[:2] for x in conditions], Cache(_MAX_BRANCHES))
