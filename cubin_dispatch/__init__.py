"""Prebuilt, checksum-verified attention kernels, launched through the CUDA driver API.

The public API is `__all__` and the modules in `_SUBMODULES`. Names load on first use, so that the
store and the command line import neither torch nor CUDA.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cubin_dispatch._core.errors import (
    CubinDispatchError,
    DriverError,
    FetchError,
    IntegrityError,
    InvalidArgumentError,
    UnsupportedProblemError,
)
from cubin_dispatch._core.version import __version__ as __version__

if TYPE_CHECKING:
    from cubin_dispatch import bundles as bundles
    from cubin_dispatch import selectors as selectors
    from cubin_dispatch._api.attention import (
        decode,
        mla_decode,
        plan_decode,
        prefill,
        prefill_ragged,
    )
    from cubin_dispatch._api.dispatcher import Dispatcher
    from cubin_dispatch._api.explain.answer import ExplainedCall, Explanation, explain
    from cubin_dispatch._api.kernel import Kernel
    from cubin_dispatch._api.merge import merge
    from cubin_dispatch._api.plan import DecodePlan
    from cubin_dispatch._api.support import Support, preload, support
    from cubin_dispatch._api.user_kernel import load_kernel
    from cubin_dispatch._api.write_cache import write_cache, write_mla_cache
    from cubin_dispatch._integrations.transformers import register_transformers
    from cubin_dispatch._runtime.recorder import Launch, dry_run
    from cubin_dispatch._torch.tensor_map import TensorMap

__all__ = [
    "CubinDispatchError",
    "DecodePlan",
    "Dispatcher",
    "DriverError",
    "ExplainedCall",
    "Explanation",
    "FetchError",
    "IntegrityError",
    "InvalidArgumentError",
    "Kernel",
    "Launch",
    "Support",
    "TensorMap",
    "UnsupportedProblemError",
    "decode",
    "dry_run",
    "explain",
    "load_kernel",
    "merge",
    "mla_decode",
    "plan_decode",
    "prefill",
    "prefill_ragged",
    "preload",
    "register_transformers",
    "support",
    "write_cache",
    "write_mla_cache",
]

_SUBMODULES = ("bundles", "flashinfer", "selectors")

_MODULE_OF = {
    "DecodePlan": "_api.plan",
    "Dispatcher": "_api.dispatcher",
    "ExplainedCall": "_api.explain.answer",
    "Explanation": "_api.explain.answer",
    "Kernel": "_api.kernel",
    "Launch": "_runtime.recorder",
    "Support": "_api.support",
    "TensorMap": "_torch.tensor_map",
    "decode": "_api.attention",
    "dry_run": "_runtime.recorder",
    "explain": "_api.explain.answer",
    "load_kernel": "_api.user_kernel",
    "merge": "_api.merge",
    "mla_decode": "_api.attention",
    "plan_decode": "_api.attention",
    "prefill": "_api.attention",
    "prefill_ragged": "_api.attention",
    "preload": "_api.support",
    "register_transformers": "_integrations.transformers",
    "support": "_api.support",
    "write_cache": "_api.write_cache",
    "write_mla_cache": "_api.write_cache",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(
        importlib.import_module(f".{_MODULE_OF[name]}", __name__), name
    )
    return value


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
