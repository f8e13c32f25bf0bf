"""Variables that a command or a deployments file gives the server. This process's own are never changed."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from dgprecompile.core.fingerprint import HARMLESS_VARIABLE
from dgprecompile.core.variables import Variables
from dgprecompile.engines.engine import Engine


def server_variables(changes: Mapping[str, str | None]) -> Variables:
    return Variables({name: value for name, value in {**os.environ, **changes}.items() if value is not None})


def for_the_cache(changes: Mapping[str, str | None]) -> tuple[tuple[str, str | None], ...]:
    """A plan keeps only these, since the others may be keys."""
    return tuple(
        (n, v) for n, v in changes.items() if n.endswith(("CACHE_DIR", "CACHE_ROOT", "CACHE_HOME")) or n == "HOME"
    )


def without_effect(changes: Mapping[str, str | None], engine: Engine[Any]) -> Iterator[str]:
    """DeepGEMM and nvcc work in this process's environment, so their own variables must be set there."""
    for name, value in changes.items():
        chooses_compiler = name in ("CUDA_HOME", "CUDA_PATH") or name.endswith("_JIT_NVCC_COMPILER")
        in_key = name.startswith(("DG_", "DJ_")) and not HARMLESS_VARIABLE.fullmatch(name)
        nvrtc = name in engine.nvrtc_switches and (value or "0").lower() not in ("0", "false", "no", "n")
        if (chooses_compiler or in_key or nvrtc) and value != os.environ.get(name):
            yield (
                f"{name} is given to the server alone, and cannot take effect in the bake, "
                "so the server may miss the cache; set it in dgprecompile's own environment too"
            )
