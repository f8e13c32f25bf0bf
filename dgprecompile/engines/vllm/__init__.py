"""vLLM's cache folders and defaults."""

import os
import re
from dataclasses import replace
from pathlib import Path

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.engine import Draft, Engine
from dgprecompile.engines.flags import count_in
from dgprecompile.engines.vllm.flags import VllmFlags
from dgprecompile.jits.vllm_registry import VllmRegistry


def _root(variables: Variables) -> str:
    return str(VllmRegistry().setting(variables))


def _default_folder(variables: Variables) -> str:
    return os.path.join(_root(variables), "deep_gemm")


class Vllm(Engine[VllmFlags]):
    name, title, flags = "vllm", "vLLM", VllmFlags
    cache_variable = "DG_JIT_CACHE_DIR"
    own_deep_gemm = "vllm.third_party.deep_gemm"
    sets_jit_defaults = False
    ready_line = "startup complete"
    without_timings = "VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE=0"

    def cache_folder(self, variables: Variables) -> str:
        return os.path.expanduser(variables.get(self.cache_variable) or _default_folder(variables))

    def usual_folders(self, variables: Variables) -> dict[str, str]:
        return {_default_folder(variables): self.title}

    def jit_defaults(self, variables: Variables) -> dict[str, str]:
        return {"TORCHINDUCTOR_CACHE_DIR": f"{_root(variables)}/torch_compile_cache"}

    def load_baked_graphs(self, root: Path) -> None:
        self.part("graphs").patch_server(root)

    def chunk_size(self, flags: VllmFlags, variables: Variables, gpu: Gpu) -> int:
        return flags.chunk_size(gpu)

    def draft(self, flags: VllmFlags) -> Draft | None:
        given = flags.speculative or {}
        name, method = flags.draft_model or given.get("model"), flags.draft_method or given.get("method")
        if not name or name in ("ngram", "[ngram]", "suffix"):
            return None
        tp = count_in(given, "draft_tensor_parallel_size", 0, "--speculative-config") or flags.tp
        alone = replace(flags, tp=tp, pp=1, quantization=given.get("quantization"), quantization_config=None)
        alone = replace(alone, draft_model=None, speculative={**given, "model": None})
        # With no method named, vLLM tells EAGLE and its kin by the checkpoint's name.
        standalone = method == "draft_model" or not (method or re.search("(?i)eagle|dflash|dspark|mtp", str(name)))
        return Draft(str(name), given.get("revision"), alone, standalone)

    def variants(self, shape: Shape) -> list[Shape]:
        if shape.kind.endswith("contiguous"):
            return [shape, replace(shape, psum=True)]
        styled = shape.kind in ("logits", "paged_logits", "paged_metadata", "prenorm")
        return [replace(shape, style=shape.style or "vllm") if styled else shape]
