"""vLLM 0.35."""

import os
from dataclasses import replace

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.vllm.flags import VllmFlags


def _default_folder(variables: Variables) -> str:
    root = variables.get("VLLM_CACHE_ROOT") or os.path.join(variables.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    return os.path.join(root, "deep_gemm")


class Vllm(Engine[VllmFlags]):
    name, title, flags = "vllm", "vLLM", VllmFlags
    cache_variable = "DG_JIT_CACHE_DIR"
    own_deep_gemm = "vllm.third_party.deep_gemm"

    def cache_folder(self, variables: Variables) -> str:
        return os.path.expanduser(variables.get(self.cache_variable) or _default_folder(variables))

    def usual_folders(self, variables: Variables) -> dict[str, str]:
        return {_default_folder(variables): self.title}

    def chunk_size(self, flags: VllmFlags, variables: Variables, gpu: Gpu) -> int:
        return flags.chunk_size(gpu)

    def variants(self, shape: Shape) -> list[Shape]:
        if shape.kind.endswith("contiguous"):
            return [shape, replace(shape, psum=True)]
        styled = shape.kind in ("logits", "paged_logits", "paged_metadata", "prenorm")
        return [replace(shape, style=shape.style or "vllm") if styled else shape]
