"""The GPUs that kernels are baked for."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.warmup import Target


class Architecture(NamedTuple):
    least_nvcc: tuple[int, int]
    nvcc_target: str
    gemm_header: str  # of DeepGEMM's FP8 GEMM
    l2_mib: int
    shared_kib: int  # the most shared memory of one block
    memory_gib: int  # of its usual GPU


_HOPPER = Architecture((12, 3), "sm_90a", "sm90_fp8_gemm_1d2d", 50, 227, 79)
_BLACKWELL = Architecture((12, 9), "sm_100f", "sm100_fp8_fp4_gemm_1d1d", 126, 227, 178)

# By compute capability: those that DeepGEMM runs on.
_ARCHITECTURES = {(9, 0): _HOPPER, (10, 0): _BLACKWELL, (10, 3): _BLACKWELL}


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    minor: int
    num_sms: int
    memory_gib: int  # the engines' default chunk size goes by it
    cuda_name: str = ""  # engines choose tuned kernels by it

    @property
    def spec(self) -> str:
        """All that kernels depend on, as `--gpu` spells it."""
        return f"sm{self.major}{self.minor}:{self.num_sms}"

    @property
    def target(self) -> Target:
        return Target(self.major, self.num_sms)

    @property
    def supported(self) -> bool:
        return (self.major, self.minor) in _ARCHITECTURES

    @property
    def architecture(self) -> Architecture:
        if not self.supported:
            raise SetupError(f"DeepGEMM does not run on the {self.name} ({self.spec}); expected Hopper or Blackwell.")
        return _ARCHITECTURES[self.major, self.minor]

    @property
    def hopper(self) -> bool:
        return self.target.hopper

    @property
    def blackwell(self) -> bool:
        return self.target.blackwell


_GPUS = (
    Gpu("h100", 9, 0, 132, 79, "NVIDIA H100 80GB HBM3"),
    Gpu("h100-pcie", 9, 0, 114, 79, "NVIDIA H100 PCIe"),
    Gpu("h200", 9, 0, 132, 139, "NVIDIA H200"),
    Gpu("h800", 9, 0, 132, 79, "NVIDIA H800"),
    Gpu("h20", 9, 0, 78, 95, "NVIDIA H20"),
    Gpu("b200", 10, 0, 148, 178, "NVIDIA B200"),
)
KNOWN = {gpu.name: gpu for gpu in _GPUS}


def parse(text: str) -> Gpu:
    name = text.strip().lower().replace("_", "-")
    if name in KNOWN:
        return KNOWN[name]
    spec = re.fullmatch(r"sm-?([0-9]{1,2})([0-9])[af]?:([0-9]{1,3})", name)
    if spec and (architecture := _ARCHITECTURES.get((int(spec[1]), int(spec[2])))) and int(spec[3]) >= 2:
        return Gpu(name, int(spec[1]), int(spec[2]), int(spec[3]), architecture.memory_gib)
    raise InputError(
        f"--gpu is {text!r}; expected one of {', '.join(KNOWN)}, or an architecture (sm90, sm100 or sm103) "
        "with its SM count, such as sm90:114."
    )
