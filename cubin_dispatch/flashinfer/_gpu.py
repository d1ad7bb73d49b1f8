"""Which GPU a call would run on, real or stood in for."""

import torch

from .._dry_run import stand_in
from .._errors import InvalidArgumentError
from .._problem import Device
from .._runtime import Probe, gpu_of


def describe_gpu(name: str, device: torch.device) -> Device:
    if isinstance(target := stand_in.get(), Probe):
        target = target.target(device)
    if target is None and device.type != "cuda":
        raise InvalidArgumentError(
            f"{name} is on {device}, but the kernels run on a GPU. Move it there, or make the "
            "call inside cubin_dispatch.dry_run()."
        )
    described: Device = (target or gpu_of(device)).device
    return described
