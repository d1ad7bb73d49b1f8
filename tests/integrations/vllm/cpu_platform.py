"""A platform on which the real engine runs without a GPU, and takes the CPU for one.

The scheduler, the GPU's model runner, the layers and the models are vLLM's. Its Triton kernels run
in Triton's interpreter, `kernels.py` stands in for its CUDA kernels, and the emulator for ours.
"""

import os

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

ARCH = "EMULATED_ARCH"  # a variable, so that the engine's own processes follow a test's choice


def arch():
    return os.environ.get(ARCH, "sm_90")


def platform():
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None
    return f"{__name__}.EmulatedGpu"


class EmulatedGpu(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"
    simple_compile_backend = "eager"

    get_device_name = classmethod(lambda cls, device_id=0: "emulated GPU")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 8 << 30)
    get_current_memory_usage = classmethod(lambda cls, device=None: 0)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    inference_mode = classmethod(lambda cls: torch.no_grad())
    is_pin_memory_available = classmethod(lambda cls: False)
    opaque_attention_op = support_hybrid_kv_cache = classmethod(lambda cls: True)
    set_device = manual_seed_all = import_kernels = classmethod(lambda cls, *args: None)
    check_runner_kv_caches_multi_layer = classmethod(lambda cls: None)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*divmod(int(arch().removeprefix("sm_")), 10))

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__package__}.cpu_worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        asked = {"device_capability": cls.get_device_capability(), **attn_selector_config._asdict()}
        if reasons := backend.validate_configuration(**asked):
            raise ValueError(f"{selected_backend.name} refuses: {reasons}")
        return ".".join(backend.full_cls_name())
