"""The cubins that merge partial attention results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubin_dispatch._core.problem import DType
from cubin_dispatch.selectors._own.merge import ROW_LANES, key_for
from tools.bundle.params_header import enumerator

_THREADS = 256


@dataclass(frozen=True)
class MergeVariant:
    dtype: DType

    source = "any_arch/merge.cu"

    @property
    def name(self) -> str:
        return f"merge_{self.dtype}"

    @property
    def macros(self) -> dict[str, object]:
        return {
            "KERNEL_NAME": self.name,
            "DTYPE": enumerator(self.dtype),
            "THREADS": _THREADS,
            "ROW_LANES": ROW_LANES,
        }

    def index_rows(self) -> Iterator[dict[str, Any]]:
        yield {
            "name": self.name,
            "file": f"{self.name}.cubin",
            "arch": "sm_90a",
            "key": key_for(self.dtype),
            "kv_dtype": str(self.dtype),
            "head_dims": list(range(16, 513, 16)),
            "threads": _THREADS,
            "shared_bytes": 0,
        }


MERGE_VARIANTS = [MergeVariant(DType.BF16), MergeVariant(DType.FP16)]
