"""vLLM's note of what a model's class supports. No compiler makes it, but a first start imports vLLM again for it."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dgprecompile.core.stubs import Stub
from dgprecompile.host.library import engine_version
from dgprecompile.jits.protocol import SEAL, Builds, OtherJit

_RELEASE = "release.txt"


class VllmRegistry(OtherJit):
    """vLLM's model registry.

    It keeps all its notes in one folder, so the artifact is a copy in a folder beside them.
    """

    name, package = "vllm_registry", "vllm"
    variable, below = "VLLM_CACHE_ROOT", "modelinfos"
    compiles = False

    def default(self, variables: Mapping[str, str]) -> str:
        return f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/vllm"

    def is_input(self, name: str) -> bool:
        return True

    def why_missed(self, folder: Path) -> str | None:
        baked = (folder / _RELEASE).exists() and (folder / _RELEASE).read_text()
        return f"it is for vLLM {baked}" if baked and engine_version("vllm") not in (None, baked) else None

    def pointers_to(self, folder: Path) -> dict[Path, object]:
        # After an upgrade, vLLM's own note must not be replaced by ours at each start.
        notes = (note for note in folder.glob("*.json") if note.name != SEAL and not self.why_missed(folder))
        return {folder.parent / note.name: json.loads(note.read_bytes()) for note in notes}

    def stubs(self, builds: Builds) -> list[Stub]:
        target = "vllm.model_executor.models.registry:_LazyRegisteredModel.inspect_model_cls"
        return [Stub(target, partial(_noting, builds), "the server needs its note")] if builds.takes(self.name) else []


def _noting(builds: Builds, inspect: Any) -> Any:
    def inspected(model: Any) -> Any:
        found = inspect(model)
        with builds.asking(VllmRegistry.name):
            note = model._get_cache_dir() / model._get_cache_filename()
            builds.check_cache(VllmRegistry.name, note.parent)
            if note.exists():  # it keeps none for a class whose file it cannot find
                builds.later(VllmRegistry.name, note.stem, partial(_copy, note))
        return found

    return inspected


def _copy(note: Path) -> list[Path]:
    folder = note.with_name(f"dgprecompile-{note.stem}")
    folder.mkdir(exist_ok=True)
    # The same bytes, whether vLLM wrote the note or it was put back from an earlier bake.
    (folder / note.name).write_text(json.dumps(json.loads(note.read_bytes())))
    (folder / _RELEASE).write_text(engine_version("vllm") or "")
    return [folder]
