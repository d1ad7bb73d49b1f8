"""Shows a dry run's launches, of any family, with the fields of their keys spelled out."""

import ctypes
import textwrap
from typing import Any

from cubin_dispatch._runtime.recorder import Launch
from cubin_dispatch.selectors import families
from cubin_dispatch.selectors._own import abi as own


def show(label: str, text: str) -> None:
    indents: dict[str, Any] = {"initial_indent": label.ljust(8), "subsequent_indent": 8 * " "}
    print(textwrap.fill(text, 100, break_long_words=False, **indents))


def key_fields(launch: Launch) -> dict[str, int | str]:
    """Empty for a kernel that no key picks."""
    keys = (x.key for x in families().values() if type(launch.params) in x.params.values())
    if not (key := next(keys, None)):
        return {}
    fields = key._spell(key.unpack(launch.key))
    if key is own.KEY and fields["tokens_per_page_log2"] == own.DYNAMIC_PAGE:
        fields["tokens_per_page_log2"] = "dynamic"
    return fields


def show_launch(launch: Launch) -> None:
    if fields := key_fields(launch):
        show("key", f"{launch.key:#x}: {' '.join(f'{k}={v}' for k, v in fields.items())}")
    show("kernel", launch.kernel)
    show(
        "launch",
        f"grid {launch.grid}, block {launch.block}, cluster {launch.cluster}, "
        f"{launch.shared_bytes:,} bytes of shared memory",
    )
    show("", f"{ctypes.sizeof(launch.params)} bytes of {type(launch.params).__name__}")
    for name, arguments in launch.tensor_maps.items():
        shown = (f"{word} {arguments[word]}" for word in ("dims", "box", "swizzle"))
        show("", f"{name}: {', '.join(shown)}")
