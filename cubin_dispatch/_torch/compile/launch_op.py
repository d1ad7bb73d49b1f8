"""The custom op for anyone's kernel. Its form names the kernel by its bundle's pin:

((PIN, 'axpy.cubin', 'axpy', ...), (Tensor, Written, float, int), {'grid': int, ...})
"""

import functools
import weakref
from collections import Counter
from typing import Any

from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._torch.compile.forms import Placeholder, parse_form
from cubin_dispatch._torch.compile.ops import define_op, refuse_capture_in_dry_run, to_write
from cubin_dispatch._torch.tensor_map import TensorMap

# Every Kernel, by its id. Those with equal `_identity` launch alike.
live_kernels = weakref.WeakValueDictionary[int, Any]()
live_dispatchers = weakref.WeakValueDictionary[str, Any]()  # by their `_handle`


@functools.lru_cache(1024)
def _read_form(form: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    identity, arguments, options = parse_form(form, Counter())
    for reference in live_kernels.valuerefs():  # a copy, since other threads may add to it
        if (kernel := reference()) and kernel._identity == repr(identity):
            return kernel, arguments, options
    raise InvalidArgumentError(
        f"This program launches {identity[2]} from {identity[1]} of the bundle with the pin "
        f"{identity[0]}. First make the cubin_dispatch.Kernel that it was traced with, and keep it."
    )


def _fill(node: Any, lists: dict[str, Any]) -> Any:
    if (kind := type(node)) is Placeholder:
        return lists[node.kind][node.number]
    if kind is dict:
        return TensorMap(**{name: _fill(item, lists) for name, item in node.items()})
    return kind([_fill(item, lists) for item in node]) if kind in (tuple, list) else node


def _launch(form: str, read: Any, written: list[Tensor], integers: Any, reals: Any) -> None:
    refuse_capture_in_dry_run(written[0])
    kernel, arguments, options = _read_form(form)
    written = list(map(to_write, written, read[-len(written) :]))
    lists = {"Tensor": read, "Written": written, "int": integers, "float": reals}
    kernel.launch(*_fill(arguments, lists), **{x: _fill(options[x], lists) for x in options})


launch = define_op(
    "launch",
    "(str form, Tensor[] read, Tensor(a!)[] written, SymInt[] integers, float[] reals) -> ()",
    _launch,
    lambda *arguments: None,
)
