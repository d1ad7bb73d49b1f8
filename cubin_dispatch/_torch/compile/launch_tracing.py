"""What dynamo traces in the place of `Kernel.launch`. It keeps to the plainest Python."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._torch.compile import launch_op
from cubin_dispatch._torch.compile.tracing import FormWriter
from cubin_dispatch._torch.tensor_map import TensorMap


class _LaunchWriter(FormWriter):
    def __init__(self, const_paths: tuple[str, ...]) -> None:
        super().__init__()
        self.const_paths = const_paths
        self.stored: list[Tensor] = []

    def _tensor(self, tensor: Any, is_const: bool) -> str:
        if is_const or not isinstance(tensor, Tensor):
            return self.text_of(tensor)
        self.stored.append(tensor)
        return "Written"

    def argument(self, value: Any, path: str) -> str:
        if isinstance(value, tuple):
            items = [self.argument(item, f"{path}/{i}") + ", " for i, item in enumerate(value)]
            return "(" + "".join(items) + ")"
        if isinstance(value, TensorMap):
            text = "{'tensor': " + self._tensor(value._tensor, value._read_only)
            for i, name in enumerate(("box", "swizzle", "l2_promotion")):
                text += ", '" + name + "': " + self.text_of(value._tiling[i])
            return text + "}"
        return self._tensor(value, path in self.const_paths)


# These break the graph. Under fullgraph=True, a name is all the explanation that a user sees.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def launch_with_a_stream_or_ctypes_value(kernel: Any, *arguments: Any, **options: Any) -> None:
    kernel.launch(*arguments, **options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def launch_that_writes_no_tensor(kernel: Any, *arguments: Any, **options: Any) -> None:
    kernel.launch(*arguments, **options)


def launch_traced(kernel: Any, arguments: tuple[Any, ...], stream: Any, **options: Any) -> None:
    writer = _LaunchWriter(kernel._const_paths)
    given = writer.argument(arguments, "")
    named = writer.arguments(tuple(options.keys()), tuple(options.values()))
    if stream is not None or not writer.is_complete:
        launch_with_a_stream_or_ctypes_value(kernel, *arguments, stream=stream, **options)
    elif not writer.stored:  # the compiler would drop it
        launch_that_writes_no_tensor(kernel, *arguments, **options)
    else:
        form = "(" + kernel._identity + ", " + given + ", " + named + ")"
        read = writer.tensors + writer.stored  # see ops.to_write
        launch_op.launch(form, read, writer.stored, writer.integers, writer.reals)
