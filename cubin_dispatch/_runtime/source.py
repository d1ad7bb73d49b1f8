"""Writes the few small functions that a warm call runs.

A loop over a call's fields costs several times what straight-line code does, and the host has about
ten microseconds a layer. The text holds only our own names and numbers; all else is a constant.
"""

from collections.abc import Callable, Iterable
from typing import Any

from cubin_dispatch._core.sizes import Condition, Size, text_of


class Source:
    def __init__(self, given: Iterable[str] = ()) -> None:
        """The sizes named in `given` are parameters, even if they have a formula."""
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._head: list[str] = []
        self._numbers: list[Any] = []
        self._computed = set(given)

    def constant(self, value: object) -> str:
        self.namespace[name := f"_c{len(self.namespace)}"] = value
        return name

    def assign(self, expression: str) -> str:
        self.lines.append(f"{(name := f'_t{len(self.lines)}')} = {expression}")
        return name

    def number(self, value: Any) -> str:
        """A number or a tuple of them. Any sizes among them are computed before all `lines`."""
        if isinstance(value, tuple):
            return f"({''.join(self.number(item) + ', ' for item in value)})"
        self._numbers.append(value)
        return text_of(value)

    def _compute(self, numbers: Iterable[Any]) -> None:
        for size in numbers:
            if isinstance(size, Size) and size.formula and size.name not in self._computed:
                self._compute(size.inputs)
                self._computed.add(size.name)
                self._head.append(f"{size.name} = {size.formula}")

    def check_first(self, condition: Condition, label: int) -> None:
        """Before all else, returns the label and the other outcome unless the condition holds."""
        formula, outcome, inputs = condition
        self._compute(inputs)
        if isinstance(outcome, bool):
            self._head.append(f"if {'not ' * outcome}{formula}: return {label}, {not outcome}")
        else:
            self._head.append(f"if {formula} != {outcome!r}: return {label}, {formula}")

    def define(self, name: str, parameters: str) -> Callable[..., Any]:
        self._compute(self._numbers)
        text = "\n ".join([f"def {name}({parameters}):", *self._head, *self.lines])
        exec(compile(text, f"<cubin_dispatch {name}>", "exec"), self.namespace)
        function: Callable[..., Any] = self.namespace.pop(name)  # or the two would form a cycle
        return function
