"""Everything that decides which cache entries a call leads to."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from typing import Any

# What the supported builds read, after DG_ or DJ_. Other programs use these prefixes too, also for secrets.
KNOWN_VARIABLES = frozenset(
    prefix + name
    for prefix in ("DG_", "DJ_")
    for name in re.findall(
        r"\w+",
        """
        JIT_CACHE_DIR JIT_CHECK_NO_LOCAL_MEMORY JIT_CHECK_NO_SPILLS JIT_CPP_STANDARD JIT_DEBUG JIT_NVCC_COMPILER
        JIT_PTXAS_CHECK JIT_PTXAS_VERBOSE JIT_USE_RUNTIME_API JIT_WITH_LINEINFO COMM_KERNEL_DEBUG MEGA_MOE_TILES
        NVFP4_MOE_BATCHED_SF_PULLS NVFP4_MOE_BLOCK_K NVFP4_MOE_BLOCK_M NVFP4_MOE_COMPACT_DISPATCH
        NVFP4_MOE_DECODE_SHAPED NVFP4_MOE_SHARED_FULL_K SM90_FP8_SWAP_AB USE_FP4_ACTS USE_FP8_COMBINE USE_MXF4_KIND
        USE_NVIDIA_TOOLS
        """,
    )
)

# DeepGEMM's variables that change no kernel and no key. Any other one that it reads is taken to.
HARMLESS_VARIABLE = re.compile(
    r"D[GJ]_(JIT_(CACHE_DIR|NVCC_COMPILER|USE_NVRTC|PRINT_\w+|DUMP_\w+)|PRINT_CONFIGS|USE_\w*CUBLASLT\w*)"
)

# nvcc adds these to every command, and no JIT has them in its keys.
NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@dataclass(frozen=True)
class Fingerprint:
    deep_gemm: str
    deep_gemm_digest: str
    jit: str
    install_path: str  # empty under the new JIT, whose keys hold no path
    nvcc: str  # as much of `nvcc --version` as is in the key
    architecture: str
    num_sms: int
    variables: dict[str, str]
    revision: int

    @property
    def key(self) -> str:
        return digest(asdict(self))[:16]

    @property
    def gpu(self) -> str:
        return f"{self.architecture}:{self.num_sms}"

    @property
    def nvcc_release(self) -> str:
        found = re.search(r"release [\d.]+(, V\S+)?", self.nvcc)
        return found[0] if found else self.nvcc

    def differences(self, baked: Fingerprint, *, gpu: bool = True) -> list[str]:
        """How this environment differs from the one that a cache was baked in."""
        same_version = self.deep_gemm == baked.deep_gemm
        same_release = self.nvcc_release == baked.nvcc_release
        pairs = [
            ("DeepGEMM version", self.deep_gemm, baked.deep_gemm),
            ("DeepGEMM build", self.deep_gemm_digest[:12], baked.deep_gemm_digest[:12]) if same_version else None,
            ("install path", self.install_path, baked.install_path) if self.jit == baked.jit else None,
            ("nvcc", self.nvcc_release, baked.nvcc_release) if self.jit == baked.jit else None,
            ("nvcc --version", repr(self.nvcc), repr(baked.nvcc)) if same_release else None,
            ("GPU", self.architecture, baked.architecture) if gpu else None,
            ("SM count", self.num_sms, baked.num_sms) if gpu else None,
            ("JIT variables", _spell(self.variables), _spell(baked.variables)),
            ("dgprecompile's calls (revision)", self.revision, baked.revision) if gpu else None,
        ]
        return [f"{pair[0]}: {pair[1]} here, {pair[2]} in the bake" for pair in pairs if pair and pair[1] != pair[2]]


def _spell(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(variables.items())) or "none"
