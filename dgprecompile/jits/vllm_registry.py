"""vLLM's note of what a model's class supports. No compiler makes it, but a first start imports vLLM again for it."""

import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.core.stubs import Stub
from dgprecompile.jits.protocol import OtherJit, Unit, Workshop


class VllmRegistry(OtherJit):
    name, package = "vllm_registry", "vllm"

    def folder(self, variables: Mapping[str, str]) -> str:
        root = variables.get("VLLM_CACHE_ROOT") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/vllm"
        return f"{root}/modelinfos"

    def stubs(self, workshop: Workshop) -> list[Stub]:
        target = "vllm.model_executor.models.registry:_LazyRegisteredModel._save_modelinfo_to_cache"
        noting = Stub(target, partial(_noting, workshop), "the server needs a copy")
        return [noting] if workshop.takes(self.name) else []


def _noting(workshop: Workshop, save: Any) -> Any:
    def saved(model: Any, *args: Any) -> None:
        save(model, *args)
        with workshop.asking(VllmRegistry.name):
            note = model._get_cache_dir() / model._get_cache_filename()
            folder = Path(workshop.real_folder(VllmRegistry.name, note.parent))
            workshop.later(VllmRegistry.name, note.stem, partial(_copy, note, folder))

    return saved


def _copy(note: Path, folder: Path) -> list[Unit]:
    """vLLM keeps all its notes in one folder, so each gets a folder beside it to hold its checksum."""
    unit, real = folder / f"dgprecompile-{note.stem}", folder / note.name
    unit.mkdir(parents=True, exist_ok=True)
    for target in (unit / note.name, real):
        if not target.exists() or target.read_bytes() != note.read_bytes():
            os.replace(shutil.copyfile(note, unit / f".{os.getpid()}"), target)
    return [Unit(str(unit), (str(real),))]
