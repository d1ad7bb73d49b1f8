"""Prebuilt, checksum-verified attention kernels, launched through the CUDA driver API.

The public API is `__all__` and `cubin_dispatch.flashinfer`. Names load on first use, so that the
store and the command line import neither torch nor CUDA.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._errors import (
    CubinDispatchError,
    DriverError,
    FetchError,
    IntegrityError,
    InvalidArgumentError,
    UnsupportedProblemError,
)

if TYPE_CHECKING:
    from ._api import decode, mla_decode, plan_decode, prefill, prefill_ragged
    from ._decode_plan import DecodePlan
    from ._dry_run import Launch, dry_run
    from ._support import Support, preload, support
    from ._transformers import register_transformers
    from ._user_kernel import load_kernel

__version__ = "0.1.0"

__all__ = [
    "CubinDispatchError",
    "DecodePlan",
    "DriverError",
    "FetchError",
    "IntegrityError",
    "InvalidArgumentError",
    "Launch",
    "Support",
    "UnsupportedProblemError",
    "decode",
    "dry_run",
    "load_kernel",
    "mla_decode",
    "plan_decode",
    "prefill",
    "prefill_ragged",
    "preload",
    "register_transformers",
    "support",
]

_MODULE_OF = {
    "DecodePlan": "_decode_plan",
    "Launch": "_dry_run",
    "Support": "_support",
    "decode": "_api",
    "dry_run": "_dry_run",
    "load_kernel": "_user_kernel",
    "mla_decode": "_api",
    "plan_decode": "_api",
    "prefill": "_api",
    "prefill_ragged": "_api",
    "preload": "_support",
    "register_transformers": "_transformers",
    "support": "_support",
}


def __getattr__(name: str) -> Any:
    if name == "flashinfer":
        return importlib.import_module(".flashinfer", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(
        importlib.import_module(f".{_MODULE_OF[name]}", __name__), name
    )
    return value


def __dir__() -> list[str]:
    return [*__all__, "flashinfer"]
