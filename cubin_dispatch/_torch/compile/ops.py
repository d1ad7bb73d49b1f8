"""Attention's custom ops. Each puts a call together again, and makes it as eager code would."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.signature import Arguments
from cubin_dispatch._runtime.target import target_override
from cubin_dispatch._torch.compile.forms import Call, read_form
from cubin_dispatch._torch.dispatch import run_eagerly

_READ = "str form, Tensor[] tensors, SymInt[] integers, float[] reals"
_WRITTEN = "Tensor(a!)? out, Tensor(b!)? lse, Tensor(c!)? out_scales"
# Nothing is copied for a caller, so the compiler must keep each layout. The first tag is newer.
_KEEPS_LAYOUTS = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)


def is_set(flag: Any) -> bool:
    """A tensor in a flag's place is refused when the op runs."""
    return not isinstance(flag, Tensor) and bool(flag)


def refuse_capture_in_dry_run(tensor: Tensor) -> None:
    if target_override.get() and tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InvalidArgumentError(
            "A compiled function is recording a CUDA graph inside dry_run, support or preload, "
            "and would replay it without this call ever after. Use the uncompiled function there."
        )


def to_write(rebuilt: Any, original: Any) -> Any:
    """An op gets each tensor that it writes twice, the second time as one that it only reads.

    torch rebuilds the first from the graph's input, and counts that input's storage offset twice.
    So the first is used only where the compiler has made a copy to write to.
    """
    is_same = rebuilt is not None and torch._C._is_alias_of(rebuilt, original)  # type: ignore[attr-defined]
    return original if is_same else rebuilt


def _launch(call: Call) -> Any:
    refuse_capture_in_dry_run(call[2][0])
    return run_eagerly(*call)


def _allocate_results(call: Call) -> list[Tensor]:
    """Those of the returned tensors that the caller did not give."""
    given = Arguments(*call)
    returned = (given.out, given.lse) if is_set(given.return_lse) else (given.out,)
    results = zip(returned, given.signature.operation.results(given), strict=False)
    return [call[2][0].new_empty(shape, dtype=dtype) for x, (shape, dtype) in results if x is None]


def _attend(form: str, tensors: Any, integers: Any, reals: Any) -> list[Tensor]:
    result = _launch(read_form(form).fill(None, None, None, *tensors, *integers, *reals))
    return list(result) if result.__class__ is tuple else [result]


def _fake_attend(form: str, tensors: Any, integers: Any, reals: Any) -> list[Tensor]:
    return _allocate_results(read_form(form).fill(None, None, None, *tensors, *integers, *reals))


def _call_into(text: str, tensors: Any, integers: Any, reals: Any, written: Any) -> Call:
    form = read_form(text)
    if originals := tensors[form.num_tensors :]:  # which programs saved by 0.1.0 lack
        tensors, each = tensors[: form.num_tensors], iter(originals)
        written = [x if x is None else to_write(x, next(each)) for x in written]
    return form.fill(*written, *tensors, *integers, *reals)


def _attend_into(form: str, tensors: Any, integers: Any, reals: Any, *written: Any) -> Any:
    """Returns the one result that was not given, or else an empty tensor.

    An op that writes to its arguments can return neither a list nor None in a tensor's place.
    """
    call = _call_into(form, tensors, integers, reals, written)
    result = _launch(call)
    for made, given in zip(
        result if result.__class__ is tuple else (result,), written, strict=False
    ):
        if given is None:
            return made
    return call[2][0].new_empty(0)


def _fake_attend_into(form: str, tensors: Any, integers: Any, reals: Any, *written: Any) -> Any:
    call = _call_into(form, tensors, integers, reals, written)
    made = _allocate_results(call)
    return made[0] if made else call[2][0].new_empty(0)


def _write_cache(form: str, tensors: Any, integers: Any, reals: Any, *pools: Any) -> None:
    """The pools are among `tensors` as well."""
    signature, options, given = read_form(form).fill(None, None, None, *tensors, *integers, *reals)
    operands = list(given)
    for place, pool in enumerate(pools, signature.operands.index("out")):
        if pool is not None:
            operands[place] = to_write(pool, operands[place])
    _launch((signature, options, tuple(operands)))


# torch.library.custom_op would add an autograd wrapper, and its host time, to every call.
_library: Any = torch.library.Library("cubin_dispatch", "DEF")  # type: ignore[no-untyped-call]


def define_op(name: str, signature: str, real: Any, fake: Any) -> Any:
    _library.define(name + signature, tags=(_KEEPS_LAYOUTS, torch.Tag.pt2_compliant_tag))
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results carry no gradient
    _library.impl(name, fake, "Meta")  # register_fake would spend milliseconds on its stack
    return getattr(torch.ops.cubin_dispatch, name).default


attend = define_op("attend", f"({_READ}) -> Tensor[]", _attend, _fake_attend)
attend_into = define_op(
    "attend_into", f"({_READ}, {_WRITTEN}) -> Tensor", _attend_into, _fake_attend_into
)
write_cache = define_op(
    "write_cache",
    f"({_READ}, Tensor(a!) out, Tensor(b!)? value_out) -> ()",
    _write_cache,
    lambda *arguments: None,
)
