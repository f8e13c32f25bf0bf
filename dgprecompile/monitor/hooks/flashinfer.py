"""FlashInfer's modules, the compiler that TensorRT-LLM's GEMMs bring, and its autotuner."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.core.stubs import replace
from dgprecompile.jits import flashinfer_modules
from dgprecompile.jits.sources import write
from dgprecompile.monitor import choices, compiles, journal, nvcc
from dgprecompile.monitor.hooks.wrapping import after, around, forgiven

_NAME = "flashinfer"
_engines_files: set[Path] = set()


def _built_at(spec: Any) -> int | None:
    return spec.jit_library_path.stat().st_mtime_ns if spec.jit_library_path.exists() else None


@contextmanager
def _building(spec: Any, before: int | None) -> Iterator[None]:
    with compiles.compiling(_NAME, spec.name, spec.name, partial(_built_at, spec)):
        yield
    with forgiven(_NAME):
        # ninja may have linked objects from before, which nobody saw built.
        if before is None and compiles.is_learning():
            compiles.built(_NAME, flashinfer_modules.keep(spec))


def _turn(spec: Any, *args: Any, **kwargs: Any) -> Any:
    """A server that has built a module in an earlier start does not wait minutes for the bake's."""
    is_there = hasattr(spec, "ninja_path") and (spec.is_aot or _built_at(spec))
    return nullcontext() if is_there else compiles.turn(_NAME, spec.name)


def _modules(core: Any) -> None:
    flashinfer_modules.load_baked(core)  # inside the turn, since a module may arrive while that is awaited
    around(f"{core.__name__}:JitSpec.build_and_load", _turn)
    with_ninja = "JitSpecNvcc" if hasattr(core, "JitSpecNvcc") else "JitSpec"
    around(f"{core.__name__}:{with_ninja}.build", lambda spec, *args, **kwargs: _building(spec, _built_at(spec)))
    if (script := nvcc.script_for("trtllm", Path(journal.path()).parent)).is_file():
        os.environ.setdefault("TRTLLM_DG_NVCC_COMPILER", str(script))


def _key_of(file: Path) -> list[str]:
    """A file's folder is named for all that its contents depend on, and the file for a rank or an operator."""
    folder = file.parent.parent if file.parent.name == "entries" else file.parent
    return [sys.modules[_NAME].__version__, folder.name, file.name]


def _restore(file: Path) -> None:
    if not file.exists() and (choice := choices.find(_NAME, _key_of(file))):
        write(file, lambda path: path.write_bytes(choice))


def _keep(file: Path) -> None:
    if file.exists():
        choices.keep(_NAME, _key_of(file), file.read_bytes())


def _autotuner(module: Any) -> None:
    def saved(_: None, tuner: Any, path: str) -> None:
        if Path(path) in _engines_files:
            _keep(Path(path))

    around(f"{module.__name__}:AutoTuner._profile_single_kernel", lambda *args, **kwargs: compiles.tuning())
    after(f"{module.__name__}:AutoTuner.save_configs", saved)
    compiles.server.tuners.append(lambda: bool(module.AutoTuner.get().is_tuning_mode))


def _own_cache(module: Any) -> None:
    """The cache with a file for each operator and size. Requests may look one up too, so only the first look costs."""
    seen: set[tuple[int, str]] = set()

    def restoring(look_up: Any) -> Any:
        def looked_up(cache: Any, file_key: str) -> Any:
            if (id(cache), file_key) not in seen:
                seen.add((id(cache), file_key))
                with forgiven(module.__name__):
                    _restore(cache._entry_path(file_key))
            return look_up(cache, file_key)

        return looked_up

    target = f"{module.__name__}:ManagedAutotuneCache"
    name = "_lookup_record" if hasattr(module.ManagedAutotuneCache, "_lookup_record") else "lookup"
    replace(f"{target}.{name}", restoring)
    after(f"{target}.publish", lambda _, own, file_key, *args, **kwargs: _keep(own._entry_path(file_key)))


def _engines_cache(module: Any) -> None:
    """Put a kept file where the engine looks. It then checks by itself that all ranks have one that fits."""

    def named(file: Path, *args: Any, **kwargs: Any) -> None:
        _engines_files.add(file)
        _restore(file)

    names = (
        "flashinfer_autotune_cache_path",
        "resolve_flashinfer_autotune_file",
        "resolve_rank_flashinfer_autotune_file",
    )
    for name in filter(partial(hasattr, module), names):
        after(f"{module.__name__}:{name}", named)


HOOKS = {
    "flashinfer.jit.core": _modules,
    "flashinfer.autotuner": _autotuner,
    "flashinfer.autotune_cache": _own_cache,
    "sglang.srt.model_executor.runner.flashinfer_autotune": _engines_cache,
    "vllm.model_executor.warmup.flashinfer_autotune_cache": _engines_cache,
}
