"""The GPU that this machine has, if any."""

import ctypes
import os

from dgprecompile.core.gpus import Gpu

_CORES_PER_SM = 128


def current_gpu() -> Gpu:
    """The device that torch is using in this process."""
    import torch

    found = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Gpu(found.name, found.major, found.minor, found.multi_processor_count, found.total_memory >> 30)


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
            or nvml.nvmlDeviceGetMemoryInfo(device, memory)
        ):
            return None
        return Gpu(name.value.decode(), major.value, minor.value, cores.value // _CORES_PER_SM, memory[0] >> 30)
    finally:
        nvml.nvmlShutdown()
