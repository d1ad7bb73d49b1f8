"""What dynamo traces in the place of the eager path: it writes a form, and calls an op.

Dynamo traces only the plainest Python, and so this keeps to it.
"""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._ops.signature import WRITTEN, Signature
from cubin_dispatch._torch.compile import ops
from cubin_dispatch._torch.dispatch import run_eagerly


class FormWriter:
    def __init__(self, written_names: tuple[str, ...] = WRITTEN) -> None:
        self.written_names = written_names
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.written: list[Tensor | None] = [None, None, None]
        self.is_complete = True  # False once it has met a value that no op can carry

    def text_of(self, value: Any) -> str:
        if value is None:
            return "None"
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return "Tensor"
        if isinstance(value, bool):
            return "True" if value else "False"
        if type(value) is int:
            self.integers.append(value)
            return "int"
        if type(value) is float:
            self.reals.append(value)
            return "float"
        if isinstance(value, (str, torch.dtype)):
            return f"{value!r}"
        if isinstance(value, (tuple, list)):
            items = "".join([self.text_of(item) + ", " for item in value])
            return "(" + items + ")" if isinstance(value, tuple) else "[" + items + "]"
        if value is not ...:
            self.is_complete = False
        return "..."

    def _argument(self, name: str, value: Any) -> str:
        if name in self.written_names and value is not None:
            self.is_complete = self.is_complete and isinstance(value, Tensor)
            self.written[WRITTEN.index(name)] = value
            return name
        if name == "workspace" and (value is None or isinstance(value, Tensor)):
            # An input that is written would be copied for each call, or rule out a CUDA graph.
            return "..."
        # FMHAv2's table may count V's pages from K's first, and a graph may move the two apart.
        if name == "v_distance_bytes" and value is not None:
            self.is_complete = False
        return self.text_of(value)

    def arguments(self, names: tuple[str, ...], values: tuple[Any, ...]) -> str:
        texts = ["'" + x + "': " + self._argument(x, values[i]) for i, x in enumerate(names)]
        return "{" + ", ".join(texts) + "}"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_with_an_argument_that_no_graph_can_hold(*call: Any) -> Any:
    """Breaks the graph. Under fullgraph=True, this name is all the explanation that a user sees."""
    return run_eagerly(*call)


def run_traced(signature: Signature, options: tuple[Any, ...], operands: tuple[Any, ...]) -> Any:
    writes_cache = "value_out" in signature.operands
    writer = FormWriter(() if writes_cache else WRITTEN)
    texts = [
        "'" + signature.operation.name + "'",
        signature.fixed_text,
        writer.arguments(signature.options, options),
        writer.arguments(signature.operands, operands),
    ]
    if not (isinstance(operands[0], Tensor) and writer.is_complete):
        return attend_with_an_argument_that_no_graph_can_hold(signature, options, operands)

    read = ("(" + ", ".join(texts) + ")", writer.tensors, writer.integers, writer.reals)
    if writes_cache:
        place = signature.operands.index("out")
        out, value_out = operands[place], operands[place + 1]
        if not isinstance(out, Tensor):
            return attend_with_an_argument_that_no_graph_can_hold(signature, options, operands)
        return ops.write_cache(*read, out, value_out if isinstance(value_out, Tensor) else None)
    out, lse, out_scales = writer.written
    if out is None and lse is None and out_scales is None:
        made = list(ops.attend(*read))
        return made[0] if len(made) == 1 else tuple(made)
    writer.tensors.extend([x for x in writer.written if x is not None])  # see ops.to_write
    missing = ops.attend_into(*read, out, lse, out_scales)
    asked = "return_lse" in signature.options and options[signature.options.index("return_lse")]
    out = missing if out is None else out
    return (out, missing if lse is None else lse) if ops.is_set(asked) else out
