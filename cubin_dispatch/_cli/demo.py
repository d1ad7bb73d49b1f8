"""cubin-fetch demo"""

import argparse
import ctypes
import textwrap
from typing import TYPE_CHECKING

from cubin_dispatch._abi import hopper
from cubin_dispatch._artifacts import open_bundle
from cubin_dispatch._cli import output
from cubin_dispatch._problem import DType

if TYPE_CHECKING:
    from cubin_dispatch._dry_run import Launch

_H100_SM_COUNT = 132
_KEY_ENUMS = {"phase": hopper.Phase, "mask": hopper.Mask, "q_dtype": DType, "kv_dtype": DType}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without a Hopper GPU it stops at the dry run. Exits with 1 on a wrong result."


def _show(label: str, text: str) -> None:
    print(textwrap.fill(text, 100, initial_indent=label.ljust(8), subsequent_indent=8 * " "))


def _show_verified_bundle() -> None:
    bundle = open_bundle("hopper-fmha")
    total = sum(len(bundle.read(name)) for name in bundle.digests)
    files = f"{output.format_files(len(bundle.digests))} ({output.format_bytes(total)})"
    _show("bundle", f"{bundle.name}: {files} verified against the pin")
    _show("", bundle.sha256)


def _key_field(name: str, value: int) -> str:
    if name in _KEY_ENUMS:
        return f"{name}={_KEY_ENUMS[name](value).name.lower()}"
    is_dynamic = (name, value) == ("tokens_per_page_log2", hopper.DYNAMIC_PAGE)
    return f"{name}={'dynamic' if is_dynamic else value}"


def _show_launch(launch: "Launch") -> None:
    fields = (_key_field(*field) for field in hopper.KEY.unpack(launch.key).items())
    _show("key", f"{launch.key:#x}: {' '.join(fields)}")
    _show("kernel", launch.kernel)
    _show(
        "launch",
        f"grid {launch.grid}, block {launch.block}, cluster {launch.cluster}, "
        f"{launch.shared_bytes:,} bytes of shared memory",
    )
    _show("", f"{ctypes.sizeof(launch.params)} bytes of KernelParams, layout {hopper.LAYOUT_ID}")
    for name, arguments in launch.tensor_maps.items():
        shown = (f"{word} {arguments[word]}" for word in ("dims", "box", "swizzle"))
        _show("", f"{name}: {', '.join(shown)}")


def run(args: argparse.Namespace) -> int:
    _show_verified_bundle()
    import torch

    from cubin_dispatch import _demo as demo

    _show(
        "step",
        f"Llama-3-8B decode in bf16: {demo.REQUESTS} requests of {demo.KV_LEN} tokens, "
        f"{demo.HEADS}/{demo.KV_HEADS} heads of {demo.HEAD_DIM}, pages of {demo.PAGE_SIZE}",
    )
    device = demo.find_hopper()
    gpu = torch.cuda.get_device_properties(device) if device else None
    for launch in demo.record_launches(gpu.multi_processor_count if gpu else _H100_SM_COUNT):
        _show_launch(launch)
    if device is None or gpu is None:
        print("torch sees no Hopper GPU, so the demo stopped at the dry run for an H100.")
        return 0

    _show("gpu", f"{gpu.name} ({device})")
    try:
        result = demo.measure(device)
    except torch.cuda.OutOfMemoryError:
        output.tell(f"cubin-fetch: the demo needs 3 GB of free memory on {device}.")
        return 1
    _show("error", f"{result.error:.1e} against float64, relative, in the worst request")
    _show(
        "speed",
        f"{result.kv_bytes / result.seconds / 1e9:,.0f} GB/s: {result.seconds * 1e6:.1f} us for "
        f"{output.format_bytes(result.kv_bytes)} of K and V, in a CUDA graph",
    )
    if result.error > demo.TOLERANCE:
        output.tell(f"cubin-fetch: the result is wrong; rounding explains {demo.TOLERANCE:.0e}.")
        return 1
    return 0
