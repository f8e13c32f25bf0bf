"""Which engine is meant, and the cache folder that it will read."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from dgprecompile.environment.library import engine_version, find_library, package_folder
from dgprecompile.errors import InputError, SetupError

log = logging.getLogger(__name__)

ENGINES = ("sglang", "vllm")


def choose_engine(name: str | None) -> str:
    if name is None:
        return next((engine for engine in ENGINES if package_folder(engine)), "sglang")
    if name.lower() not in ENGINES:
        raise InputError(f"the engine is {name!r}; expected sglang or vllm.")
    return name.lower()


def _before(version: str | None, *release: int) -> bool:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version or "")
    return found is not None and (0, 0, 0) < tuple(map(int, found.groups())) < release


def _sglang_has_old_default() -> bool:
    """The folder moved in 0.5.18. Without SGLang, its DeepGEMM's version tells which one is meant."""
    if package_folder("sglang"):
        return _before(engine_version("sglang"), 0, 5, 18)
    with suppress(SetupError):
        return _before(find_library("sglang").version, 0, 1, 5)
    return False


def _vllm_default() -> str:
    root = os.environ.get("VLLM_CACHE_ROOT") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    return os.path.join(root, "deep_gemm")


def _sglang_default() -> str:
    return os.path.join(os.environ.get("SGLANG_CACHE_DIR") or "~/.cache/sglang", "deep_gemm")


def cache_folder(engine: str) -> str:
    own = os.environ.get("DG_JIT_CACHE_DIR")
    if engine == "vllm":
        return os.path.expanduser(own or _vllm_default())
    default = "~/.cache/deep_gemm" if _sglang_has_old_default() else _sglang_default()
    folder = os.path.expanduser(os.environ.get("SGLANG_DG_CACHE_DIR") or default)
    if own and own != folder:
        log.warning("SGLang overwrites DG_JIT_CACHE_DIR, so %s is used; set SGLANG_DG_CACHE_DIR instead", folder)
    return folder


def usual_folders() -> dict[Path, str]:
    """Wherever a cache may have been left, and who reads each place."""
    places = {
        "~/.deep_gemm": "DeepGEMM by itself",
        "~/.dj": "DeepGEMM's new JIT by itself",
        "~/.cache/deep_gemm": "SGLang before 0.5.18",
        _sglang_default(): "SGLang from 0.5.18",
        _vllm_default(): "vLLM",
        **{os.environ.get(name, "").partition(":")[0]: name for name in ("DG_JIT_CACHE_DIR", "SGLANG_DG_CACHE_DIR")},
    }
    return {Path(os.path.abspath(os.path.expanduser(place))): reader for place, reader in places.items() if place}
