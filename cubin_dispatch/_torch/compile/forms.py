"""Reads a *form*: the text that, beside its tensors and numbers, an op takes for a call.

A form names the operation, and then the fixed arguments, the options and the operands. It has a
placeholder for each tensor or number:

    ('decode', {'spelling': {}}, {'kv_layout': 'NHD', 'window_left': int}, {'query': Tensor})

Compiled graphs are cached on disk and exported, so it holds no module's path and no position.
It is parsed, and never evaluated.
"""

import ast
import functools
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from cubin_dispatch._ops.registry import OPERATIONS
from cubin_dispatch._ops.signature import WRITTEN, Signature
from cubin_dispatch._torch.compile.legacy import is_legacy, translate

Call = tuple[Signature, tuple[Any, ...], tuple[Any, ...]]

_LISTED = ("Tensor", "int", "float")  # an op has a list of each


class Placeholder(NamedTuple):
    kind: str
    number: int  # among those of its kind


def _read(node: Any, counts: Counter[str]) -> Any:
    if isinstance(node, ast.Name):
        counts[node.id] += 1
        return Placeholder(node.id, counts[node.id] - 1)
    if isinstance(node, ast.Tuple | ast.List):
        items = [_read(item, counts) for item in node.elts]
        return tuple(items) if isinstance(node, ast.Tuple) else items
    if isinstance(node, ast.Dict):
        return {key.value: _read(x, counts) for key, x in zip(node.keys, node.values, strict=True)}  # type: ignore[union-attr]
    if isinstance(node, ast.Call):
        return {item.arg: _read(item.value, counts) for item in node.keywords}
    if isinstance(node, ast.Attribute):
        return getattr(torch, node.attr) if ast.unparse(node.value) == "torch" else node.attr
    return ast.literal_eval(node)


def parse_form(text: str, counts: Counter[str]) -> Any:
    """Adds to `counts` the number of placeholders of each kind."""
    return _read(ast.parse(text, mode="eval").body, counts)


class Form:
    def __init__(self, text: str) -> None:
        counts = Counter[str]()
        parts = parse_form(text, counts)
        name, fixed, options, operands = translate(text, *parts) if is_legacy(parts) else parts
        if operands.get("workspace") is ...:  # the call provides its own
            del operands["workspace"]
            fixed["reserved_workspace_bytes"] = 0
        self._signature = Signature(
            OPERATIONS[name], " ".join(options), " ".join(operands), **fixed
        )
        self.num_tensors = counts["Tensor"]
        self._starts = {name: place for place, name in enumerate(WRITTEN)}
        self._first_constant = len(WRITTEN)
        for kind in _LISTED:
            self._starts[kind] = self._first_constant
            self._first_constant += counts[kind]
        self._constants: list[Any] = []
        self._options, self._operands = (self._builder((*x.values(),)) for x in (options, operands))

    def _place(self, leaf: Any) -> int:
        if isinstance(leaf, Placeholder):
            return self._starts[leaf.kind] + leaf.number
        self._constants.append(leaf)
        return self._first_constant + len(self._constants) - 1

    def _builder(self, value: Any) -> Callable[[tuple[Any, ...]], Any]:
        if (kind := type(value)) not in (tuple, list):
            return itemgetter(self._place(value))
        if kind is tuple and len(value) > 1 and not {tuple, list} & set(map(type, value)):
            return itemgetter(*map(self._place, value))
        builders = list(map(self._builder, value))
        return lambda values: kind([build(values) for build in builders])

    def fill(self, *values: Any) -> Call:
        """From the three written tensors, and then the items of an op's three lists."""
        values = (*values, *self._constants)
        return self._signature, self._options(values), self._operands(values)


read_form = functools.lru_cache(1024)(Form)
