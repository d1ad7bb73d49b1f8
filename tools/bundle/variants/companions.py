"""The cubins of trtllm-companions: our kernels that run before and after NVIDIA's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubin_dispatch.selectors._own.write_cache_abi import KERNEL, SOURCE
from cubin_dispatch.selectors._trtllm.companions_abi import KERNELS, file_name


@dataclass(frozen=True)
class CompanionVariant:
    kernel: str
    device: int

    @property
    def source(self) -> str:
        return SOURCE if self.kernel == KERNEL else f"companions/{self.kernel}.cu"

    @property
    def name(self) -> str:
        return file_name(self.kernel, self.device).removesuffix(".cubin")

    @property
    def arch(self) -> str:
        return self.name.removeprefix(f"{self.kernel}_")

    @property
    def macros(self) -> dict[str, object]:
        return {"THREADS": KERNELS[self.kernel][1]}

    def index_rows(self) -> Iterator[dict[str, Any]]:
        yield {"name": self.kernel, "file": f"{self.name}.cubin", "arch": self.arch}


COMPANION_VARIANTS = [CompanionVariant(name, device) for name in KERNELS for device in (90, 100)]
