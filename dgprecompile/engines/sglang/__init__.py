"""SGLang 0.5.x and 1.0."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import replace

from dgprecompile.core.errors import SetupError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.variables import Variables
from dgprecompile.engines.engine import Draft, Engine, before
from dgprecompile.engines.sglang.flags import SglangFlags
from dgprecompile.host.library import engine_version, library_named, package_folder

log = logging.getLogger(__name__)

_OLD_FOLDER = "~/.cache/deep_gemm"
_LOCKS_SINCE = (0, 5, 17)  # 0.5.16 takes no lock around its sweep


def as_read(variables: Variables, version: str | None) -> Variables:
    """The variables as SGLang reads them: 0.5.x copies each SGL_ variable over its SGLANG_ namesake."""
    old = {f"SGLANG_{name[4:]}": value for name, value in variables.items() if name.startswith("SGL_")}
    return variables if re.match(r"[1-9]", version or "") else Variables(variables | old)


def _as_read_here(variables: Variables) -> Variables:
    if not any(name.startswith("SGL_") for name in variables):  # the version is slow to find
        return variables
    return as_read(variables, engine_version("sglang"))


def _reads_old_folder() -> bool:
    """Whether SGLang reads the cache folder of before 0.5.18. Without SGLang, its DeepGEMM's version decides."""
    if package_folder("sglang"):
        return before(engine_version("sglang"), 0, 5, 18)
    with suppress(SetupError):
        library = library_named("deep_gemm")
        return before(library.version if library else None, 0, 1, 5)
    return False


def _root(variables: Variables) -> str:
    return _as_read_here(variables).get("SGLANG_CACHE_DIR") or "~/.cache/sglang"


def _new_folder(variables: Variables) -> str:
    return os.path.join(_root(variables), "deep_gemm")


class Sglang(Engine[SglangFlags]):
    name, title, flags = "sglang", "SGLang", SglangFlags
    cache_variable = "SGLANG_DG_CACHE_DIR"
    nvrtc_switches = ("SGLANG_DG_USE_NVRTC", "SGL_DG_USE_NVRTC")  # it overwrites DeepGEMM's own switch from these
    model_flag = "--model-path"
    sweep_overshoots = True
    ready_line = "fired up"
    without_timings = "SGLANG_TORCH_COMPILE_MODE=default"

    def cache_folder(self, variables: Variables) -> str:
        default = _OLD_FOLDER if _reads_old_folder() else _new_folder(variables)
        folder = os.path.expanduser(_as_read_here(variables).get(self.cache_variable) or default)
        if (variables.get("DG_JIT_CACHE_DIR") or folder) != folder:
            log.info("SGLang overwrites DG_JIT_CACHE_DIR, so %s is used; set SGLANG_DG_CACHE_DIR instead", folder)
        return folder

    def usual_folders(self, variables: Variables) -> dict[str, str]:
        return {_OLD_FOLDER: "SGLang before 0.5.18", _new_folder(variables): "SGLang from 0.5.18"}

    def jit_defaults(self, variables: Variables) -> dict[str, str]:
        root = _root(variables)
        moved = {"TRITON_CACHE_DIR": f"{root}/triton", "TILELANG_CACHE_DIR": f"{root}/tilelang"}
        moved["TORCHINDUCTOR_CACHE_DIR"] = f"{root}/inductor"
        return {} if _reads_old_folder() else {**moved, "FLASHINFER_WORKSPACE_BASE": root}

    def imports_before_plugins(self, version: str | None, flags: SglangFlags) -> tuple[str, ...]:
        """FlashInfer, for `Engine` and in 0.5.16. The server of 0.5.23 does not, and those between are taken to."""
        return ("flashinfer",) if flags.entry_point or before(version, 0, 5, 23) else ()

    def chunk_size(self, flags: SglangFlags, variables: Variables, gpu: Gpu) -> int:
        return flags.chunk_size(gpu)

    def draft(self, flags: SglangFlags) -> Draft | None:
        if not flags.draft_model:
            return None
        alone = replace(flags, draft_model=None, pp=1, quantization=flags.draft_quantization or flags.quantization)
        alone = replace(alone, a2a=flags.draft_a2a or flags.a2a, runner=flags.draft_runner or flags.runner)
        return Draft(flags.draft_model, flags.draft_revision, alone, str(flags.speculative).upper() == "STANDALONE")

    def sweep_writes(self, version: str | None, variables: Variables) -> str | None:
        name = "SGLANG_JIT_DEEPGEMM_PRECOMPILE"
        return name if as_read(variables, version).switch(name, True) and not before(version, *_LOCKS_SINCE) else None

    def sweep_mode(self, variables: Variables) -> str:
        return "fast" if _as_read_here(variables).switch("SGLANG_JIT_DEEPGEMM_FAST_WARMUP", False) else "full"
