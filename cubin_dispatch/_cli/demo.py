"""cubin-fetch demo"""

import argparse

from cubin_dispatch._artifacts import open_bundle
from cubin_dispatch._cli import output
from cubin_dispatch._cli.launches import show, show_launch

_H100 = 90, 132  # its architecture and its SMs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without a GPU it stops at the dry run. Exits with 1 on a wrong result."


def _show_verified_bundle(arch: int) -> None:
    bundle = open_bundle("hopper-fmha" if arch == 90 else "portable-fmha")
    total = sum(len(bundle.read(name)) for name in bundle.files)
    files = f"{output.format_files(len(bundle.files))} ({output.format_bytes(total)})"
    show("bundle", f"{bundle.name}: {files} verified against the pin")
    show("", bundle.sha256)


def run(args: argparse.Namespace) -> int:
    import torch

    from cubin_dispatch._cli import demo_step as demo

    device = demo.find_gpu()
    gpu = torch.cuda.get_device_properties(device) if device else None
    arch, sm_count = (10 * gpu.major + gpu.minor, gpu.multi_processor_count) if gpu else _H100
    _show_verified_bundle(arch)
    show(
        "step",
        f"Llama-3-8B decode in bf16: {demo.REQUESTS} requests of {demo.KV_LEN} tokens, "
        f"{demo.HEADS}/{demo.KV_HEADS} heads of {demo.HEAD_DIM}, pages of {demo.PAGE_SIZE}",
    )
    for launch in demo.record_launches(arch, sm_count):
        show_launch(launch)
    if device is None or gpu is None:
        print("torch sees no GPU that has kernels, so the demo stopped at the dry run for an H100.")
        return 0

    show("gpu", f"{gpu.name} ({device})")
    try:
        result = demo.measure(device)
    except torch.cuda.OutOfMemoryError:
        output.tell(f"cubin-fetch: the demo needs 3 GB of free memory on {device}.")
        return 1
    show("error", f"{result.error:.1e} against float64, relative, in the worst request")
    show(
        "speed",
        f"{result.kv_bytes / result.seconds / 1e9:,.0f} GB/s: {result.seconds * 1e6:.1f} us for "
        f"{output.format_bytes(result.kv_bytes)} of K and V, in a CUDA graph",
    )
    if result.error > demo.TOLERANCE:
        output.tell(f"cubin-fetch: the result is wrong; rounding explains {demo.TOLERANCE:.0e}.")
        return 1
    return 0
