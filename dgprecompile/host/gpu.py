"""The GPU that this machine has, if any."""

import ctypes
import os
from dataclasses import replace

from dgprecompile.core.errors import SetupError
from dgprecompile.core.gpus import Gpu


def current_gpu() -> Gpu:
    """The device that torch is using in this process."""
    try:
        import torch

        found = torch.cuda.get_device_properties(torch.cuda.current_device())
    except (ImportError, RuntimeError, AssertionError) as error:  # the last is from a torch without CUDA
        said = str(error).strip().partition("\n")[0].partition(". ")[0][:200]
        raise SetupError(
            f"found no GPU that torch can use ({said}); loading kernels needs one. Call this in the server, once "
            "its device is set. To fill a cache with no GPU, use `bake`."
        ) from None
    return Gpu(found.name, found.major, found.minor, found.multi_processor_count, found.total_memory >> 30, found.name)


def present_gpu() -> Gpu | None:
    """The first visible GPU. NVML is asked, since it is quick and leaves CUDA uninitialised."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if not visible or visible.startswith("-") or nvml.nvmlInit_v2() != 0:
        return None
    try:
        device, name = ctypes.c_void_p(), ctypes.create_string_buffer(96)
        major, minor, cores, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint(), (ctypes.c_uint64 * 3)()
        if visible.isdecimal():
            failed = nvml.nvmlDeviceGetHandleByIndex_v2(int(visible), ctypes.byref(device))
        else:
            failed = nvml.nvmlDeviceGetHandleByUUID(visible.encode(), ctypes.byref(device))
        if (
            failed
            or nvml.nvmlDeviceGetName(device, name, len(name))
            or nvml.nvmlDeviceGetCudaComputeCapability(device, ctypes.byref(major), ctypes.byref(minor))
            or nvml.nvmlDeviceGetNumGpuCores(device, ctypes.byref(cores))
        ):
            return None
        if nvml.nvmlDeviceGetMemoryInfo(device, memory):  # a GPU that shares the host's memory reports none
            memory[0] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        title = name.value.decode()
        gpu = Gpu(title, major.value, minor.value, 0, memory[0] >> 30, title)
        # NVML counts cores, and not SMs.
        return replace(gpu, num_sms=cores.value // gpu.architecture.cores_per_sm) if gpu.supported else gpu
    finally:
        nvml.nvmlShutdown()
