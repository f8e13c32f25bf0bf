"""The L2 cache and the clocks of each GPU, by which some JITs choose their tiles."""

from typing import NamedTuple

from dgprecompile.core.gpus import Gpu


class _Hardware(NamedTuple):
    l2_kib: int
    sm_mhz: int
    memory_mhz: int
    bus_bits: int


_H100 = _Hardware(50 << 10, 1980, 2619, 5120)
_A100 = _Hardware(40 << 10, 1410, 1593, 5120)

# By the name that CUDA reports.
_KNOWN = {
    "NVIDIA H100 80GB HBM3": _H100,
    "NVIDIA H800": _H100,
    "NVIDIA H100 PCIe": _Hardware(50 << 10, 1755, 1593, 5120),
    "NVIDIA H200": _Hardware(60 << 10, 1980, 3201, 6144),
    "NVIDIA H20": _Hardware(60 << 10, 1980, 2619, 6144),
    "NVIDIA B200": _Hardware(253 << 9, 1965, 3996, 7680),
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100._replace(memory_mhz=1512),
    "NVIDIA A100-SXM4-40GB": _A100._replace(memory_mhz=1215),
    "NVIDIA L40S": _Hardware(96 << 10, 2520, 9001, 384),
    "NVIDIA L4": _Hardware(48 << 10, 2040, 6251, 192),
}


def hardware_variables(gpu: Gpu) -> dict[str, str]:
    """The dry device's settings for these. Any other GPU gets a guess, and a setting that says so."""
    found = _KNOWN.get(gpu.cuda_name) or _H100._replace(l2_kib=gpu.architecture.l2_mib << 10)
    settings = {**found._asdict(), "is_exact": int(gpu.cuda_name in _KNOWN)}
    return {f"DGPRECOMPILE_DRY_{name.upper()}": str(value) for name, value in settings.items()}


def least_bandwidth(gpu: Gpu) -> float:
    """The bytes a second of its memory. For a GPU that is not listed, that of the slowest of its generation."""
    if found := _KNOWN.get(gpu.cuda_name):
        return 2 * found.memory_mhz * 1e6 * found.bus_bits / 8
    return {9: 2e12, 10: 7e12}.get(gpu.major, 0.25e12)
