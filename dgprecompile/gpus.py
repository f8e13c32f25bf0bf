"""The GPUs that kernels are baked for."""

from __future__ import annotations

import ctypes
import os
import re
from dataclasses import dataclass

from dgprecompile._warmup import Target
from dgprecompile.errors import InputError

# Compute capabilities that DeepGEMM's Hopper and data-centre Blackwell kernels run on.
_CAPABILITIES = ((9, 0), (10, 0), (10, 3))
_CORES_PER_SM = 128


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    minor: int
    num_sms: int
    memory_gib: int  # the engines' default chunk size goes by it

    @property
    def spec(self) -> str:
        """All that kernels depend on, as `--gpu` spells it."""
        return f"sm{self.major}{self.minor}:{self.num_sms}"

    @property
    def target(self) -> Target:
        return Target(self.major, self.num_sms)

    @property
    def supported(self) -> bool:
        return (self.major, self.minor) in _CAPABILITIES


KNOWN = {
    gpu.name: gpu
    for gpu in (
        Gpu("h100", 9, 0, 132, 79),
        Gpu("h100-pcie", 9, 0, 114, 79),
        Gpu("h200", 9, 0, 132, 139),
        Gpu("h800", 9, 0, 132, 79),
        Gpu("h20", 9, 0, 78, 95),
        Gpu("b200", 10, 0, 148, 178),
    )
}


def parse(text: str) -> Gpu:
    name = text.strip().lower().replace("_", "-")
    if name in KNOWN:
        return KNOWN[name]
    spec = re.fullmatch(r"sm-?([0-9]{1,2})([0-9])[af]?:([0-9]{1,3})", name)
    if spec:
        major = int(spec[1])
        gpu = Gpu(name, major, int(spec[2]), int(spec[3]), KNOWN["h100" if major == 9 else "b200"].memory_gib)
        if gpu.supported and gpu.num_sms >= 2:
            return gpu
    raise InputError(
        f"--gpu is {text!r}; expected one of {', '.join(KNOWN)}, or an architecture (sm90, sm100 or sm103) "
        "with its SM count, such as sm90:114."
    )


def current() -> Gpu:
    """The device that torch is using in this process."""
    import torch

    found = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Gpu(found.name, found.major, found.minor, found.multi_processor_count, found.total_memory >> 30)


def present() -> Gpu | None:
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
