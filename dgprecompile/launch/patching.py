"""Makes a plugin's patches as the engine's modules are imported. No failure of ours fails such an import."""

from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from types import ModuleType

from dgprecompile.core.errors import SetupError
from dgprecompile.core.imports import AfterImport
from dgprecompile.engines import ENGINES
from dgprecompile.engines.engine import Patch
from dgprecompile.host.library import package_folder
from dgprecompile.launch import once, report
from dgprecompile.launch.launcher import Launcher


@cache  # engines load their plugins more than once
def patch_engine(name: str) -> None:
    if (folder := package_folder(name)) is None:
        return
    once.join()
    report.log_through(name)
    launcher = Launcher(ENGINES[name])
    for patch in ENGINES[name].part("plugin").patches(launcher):
        if folder.joinpath(*patch.module.split(".")[1:]).with_suffix(".py").is_file():
            AfterImport([patch.module], partial(_apply, launcher, patch))
        else:
            _apply(launcher, patch, None)


def _apply(launcher: Launcher, patch: Patch, module: ModuleType | None) -> None:
    with launcher.counting() if patch.optional else launcher.guarded():
        for names in patch.needs:
            if not any(_has(module, name) for name in names.split("|")):
                raise SetupError(f"this release has no {patch.module}.{names.partition('|')[0]}.")
        patch.apply(module)


def _has(module: ModuleType | None, name: str) -> bool:
    with suppress(AttributeError):
        return attrgetter(name)(module) is not None
    return False
