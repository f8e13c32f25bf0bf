"""The GPUs that kernels are baked for."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.warmup import Target


class Architecture(NamedTuple):
    least_nvcc: tuple[int, int]
    nvcc_target: str
    gemm_header: str  # of DeepGEMM's FP8 GEMM; empty where DeepGEMM does not run
    l2_mib: int
    shared_kib: int  # the most shared memory of one block
    memory_gib: int  # of its usual GPU
    cores_per_sm: int = 128
    threads_per_sm: int = 2048


_HOPPER = Architecture((12, 3), "sm_90a", "sm90_fp8_gemm_1d2d", 50, 227, 79)
_BLACKWELL = Architecture((12, 9), "sm_100f", "sm100_fp8_fp4_gemm_1d1d", 126, 227, 178)
_SM120 = Architecture((12, 9), "sm_120f", "sm120_fp8_fp4_gemm_1d1d", 128, 99, 95, threads_per_sm=1536)

# By compute capability: those that the engines serve on.
_ARCHITECTURES = {
    (7, 5): Architecture((12, 0), "sm_75", "", 4, 64, 15, cores_per_sm=64, threads_per_sm=1024),
    (8, 0): Architecture((12, 0), "sm_80", "", 40, 163, 79, cores_per_sm=64),
    (8, 6): Architecture((12, 0), "sm_86", "", 6, 99, 23, threads_per_sm=1536),
    (8, 9): Architecture((12, 0), "sm_89", "", 96, 99, 44, threads_per_sm=1536),
    (9, 0): _HOPPER,
    **dict.fromkeys([(10, 0), (10, 3), (10, 7)], _BLACKWELL),
    **dict.fromkeys([(12, 0), (12, 1)], _SM120),
}
_SPELLED = ", ".join(f"sm{major}{minor}" for major, minor in _ARCHITECTURES)


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    minor: int
    num_sms: int
    memory_gib: int  # the engines' default chunk size goes by it
    cuda_name: str = ""  # engines choose tuned kernels by it
    arm_host: bool = False  # it comes only with an aarch64 CPU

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
    def runs_deep_gemm(self) -> bool:
        return self.supported and bool(self.architecture.gemm_header)

    @property
    def architecture(self) -> Architecture:
        if not self.supported:
            raise SetupError(f"the {self.name} is {self.spec}; expected one of {_SPELLED}. Name another with --gpu.")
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
    Gpu("h100-nvl", 9, 0, 132, 93, "NVIDIA H100 NVL"),
    Gpu("h200", 9, 0, 132, 139, "NVIDIA H200"),
    Gpu("h200-nvl", 9, 0, 132, 139, "NVIDIA H200 NVL"),
    Gpu("gh200", 9, 0, 132, 95, "NVIDIA GH200 480GB", arm_host=True),
    Gpu("h800", 9, 0, 132, 79, "NVIDIA H800"),
    Gpu("h800-pcie", 9, 0, 114, 79, "NVIDIA H800 PCIe"),
    Gpu("h20", 9, 0, 78, 95, "NVIDIA H20"),
    Gpu("h20-3e", 9, 0, 78, 140, "NVIDIA H20-3e"),
    Gpu("b200", 10, 0, 148, 178, "NVIDIA B200"),
    Gpu("gb200", 10, 0, 152, 184, "NVIDIA GB200", arm_host=True),
    Gpu("b300", 10, 3, 148, 267, "NVIDIA B300 SXM6 AC"),
    Gpu("gb300", 10, 3, 152, 276, "NVIDIA GB300", arm_host=True),
    Gpu("vera-rubin", 10, 7, 212, 278, "NVIDIA VR NVL72", arm_host=True),
    Gpu("rtx-pro-6000", 12, 0, 188, 95, "NVIDIA RTX PRO 6000 Blackwell Server Edition"),
    Gpu("rtx-5090", 12, 0, 170, 31, "NVIDIA GeForce RTX 5090"),
    Gpu("gb10", 12, 1, 48, 119, "NVIDIA GB10", arm_host=True),
    Gpu("a100", 8, 0, 108, 79, "NVIDIA A100-SXM4-80GB"),
    Gpu("a100-pcie", 8, 0, 108, 79, "NVIDIA A100 80GB PCIe"),
    Gpu("a100-40gb", 8, 0, 108, 39, "NVIDIA A100-SXM4-40GB"),
    Gpu("a100-pcie-40gb", 8, 0, 108, 39, "NVIDIA A100-PCIE-40GB"),
    Gpu("a800", 8, 0, 108, 79, "NVIDIA A800-SXM4-80GB"),
    Gpu("a30", 8, 0, 56, 23, "NVIDIA A30"),
    Gpu("a40", 8, 6, 84, 44, "NVIDIA A40"),
    Gpu("a10", 8, 6, 72, 22, "NVIDIA A10"),
    Gpu("a10g", 8, 6, 80, 22, "NVIDIA A10G"),
    Gpu("rtx-a6000", 8, 6, 84, 47, "NVIDIA RTX A6000"),
    Gpu("rtx-a5000", 8, 6, 64, 23, "NVIDIA RTX A5000"),
    Gpu("rtx-3090", 8, 6, 82, 23, "NVIDIA GeForce RTX 3090"),
    Gpu("rtx-3090-ti", 8, 6, 84, 23, "NVIDIA GeForce RTX 3090 Ti"),
    Gpu("l40s", 8, 9, 142, 44, "NVIDIA L40S"),
    Gpu("l40", 8, 9, 142, 44, "NVIDIA L40"),
    Gpu("l20", 8, 9, 92, 44, "NVIDIA L20"),
    Gpu("l4", 8, 9, 58, 22, "NVIDIA L4"),
    Gpu("rtx-6000-ada", 8, 9, 142, 47, "NVIDIA RTX 6000 Ada Generation"),
    Gpu("rtx-4090", 8, 9, 128, 23, "NVIDIA GeForce RTX 4090"),
    Gpu("rtx-4090-d", 8, 9, 114, 23, "NVIDIA GeForce RTX 4090 D"),
    Gpu("t4", 7, 5, 40, 15, "Tesla T4"),
)
KNOWN = {gpu.name: gpu for gpu in _GPUS}

# Editions that differ only in the name that CUDA reports.
_EDITIONS = {
    "NVIDIA GH200 120GB": "gh200",
    "NVIDIA GH200 144G HBM3e": "gh200",
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": "rtx-pro-6000",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "rtx-pro-6000",
    "NVIDIA A800 80GB PCIe": "a800",
}


def _letters(name: str) -> str:
    """A GPU's name without its brand, case or separators, in which labels, nvidia-smi and people differ."""
    return re.sub(r"nvidia|geforce|[\s_-]", "", name.lower())


_BY_LETTERS = {
    **{_letters(name): gpu for gpu in _GPUS for name in (gpu.name, gpu.cuda_name)},
    **{_letters(name): replace(KNOWN[short], cuda_name=name) for name, short in _EDITIONS.items()},
    **{f"{short}sxm": KNOWN[short] for short in ("h100", "h200", "h800", "a100", "a800")},
    "a10080gb": KNOWN["a100"],
}


def parse(text: str) -> Gpu:
    if known := _BY_LETTERS.get(_letters(text)):
        return known
    name = text.strip().lower().replace("_", "-")
    spec = re.fullmatch(r"sm-?([0-9]{1,2})([0-9])[af]?:([0-9]{1,3})", name)
    if spec and (architecture := _ARCHITECTURES.get((int(spec[1]), int(spec[2])))) and int(spec[3]) >= 2:
        gpu = Gpu(name, int(spec[1]), int(spec[2]), int(spec[3]), architecture.memory_gib)
        # The engines choose tuned kernels by the name, so a made-up one would match no server's.
        usual = next((known for known in _GPUS if known.spec == gpu.spec), gpu)
        return replace(gpu, memory_gib=usual.memory_gib, cuda_name=usual.cuda_name)
    raise InputError(
        f"--gpu is {text!r}; expected one of {', '.join(KNOWN)}, the name that nvidia-smi prints for one of them, "
        f"or an architecture ({_SPELLED}) with its SM count, such as sm90:114."
    )


# The clouds' own names for these GPUs, and for the machines that have them, in lower case.
_CLOUD_NAMES = {
    "h100": r"(nvidia-)?h100-(mega-)?80gb|p5(\.\w+)?|a3-(high|mega|edge)gpu-\w+(-nolssd)?|standard_nd\w+_h100_v5",
    "h100-nvl": r"standard_nc\w+_h100_v5",
    "h200": r"(nvidia-)?h200-141gb|p5en?(\.\w+)?|a3-ultragpu-\w+(-nolssd)?|standard_nd\w+_h200_v5",
    "b200": r"p6-b200(\.\w+)?|a4-highgpu-\w+(-nolssd)?",
    "b300": r"p6-b300(\.\w+)?",
    "gb200": r"p6e-gb200(\.\w+)?|a4x-highgpu-\w+(-nolssd)?|standard_nd\w+_gb200_v6",
    "a100": r"p4de(\.\w+)?|a2-ultragpu-\w+|standard_nd\w+_a100_v4",
    "a100-pcie": r"standard_nc\w+_a100_v4",
    "a100-40gb": r"nvidia-tesla-a100|p4d(\.\w+)?|a2-(high|mega)gpu-\w+|standard_nd96asr_v4",
    "a10g": r"g5(\.\w+)?",
    "l40s": r"g6e(\.\w+)?",
    "l4": r"gr?6(\.\w+)?|g2-standard-\d+",
    "t4": r"g4dn(\.\w+)?|standard_nc\w+_t4_v3",
}


def of_label(value: str) -> Gpu | None:
    """The GPU that a Kubernetes node label's value names. A MIG slice has fewer SMs than its GPU, and is none."""
    name = value.lower().removesuffix("-shared").removeprefix("ml.")  # time slicing, and SageMaker's machines
    name = re.sub(r"^bm\.gpu\.(\w+)\.\d+$", r"\1", name)  # Oracle's machines
    by_cloud = (KNOWN[short] for short, pattern in _CLOUD_NAMES.items() if re.fullmatch(pattern, name))
    return _BY_LETTERS.get(_letters(name)) or next(by_cloud, None)
