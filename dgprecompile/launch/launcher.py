"""What the engines' plugins call, and the variables that set it up."""

import logging
import os
import time
from collections.abc import Iterable
from enum import IntEnum
from functools import cache, partial
from operator import attrgetter
from types import ModuleType
from typing import Any

from dgprecompile.core.errors import DgprecompileError, InputError
from dgprecompile.core.imports import AfterImport
from dgprecompile.core.plan import Plan
from dgprecompile.core.sizes import parse_size
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines import ENGINES
from dgprecompile.engines.engine import Engine, Patch
from dgprecompile.engines.flags import Flags
from dgprecompile.host.gpu import current_gpu
from dgprecompile.host.library import package_folder
from dgprecompile.launch import first_use, loader
from dgprecompile.launch.hook import Launch, warm_up

log = logging.getLogger(__name__)

_GONE = "dgprecompile: this %s has no %s, so that hook is off and its own warmup is left in place"
_RETRY_SECONDS = 60


@cache  # engines load their plugins more than once
def patch_engines() -> None:
    for name, engine in ENGINES.items():
        if folder := package_folder(name):
            for patch in engine.part("plugin").patches(Launcher(engine)):
                if not folder.joinpath(*patch.module.split(".")[1:]).with_suffix(".py").is_file():
                    log.warning(_GONE, name, patch.module)
                AfterImport([patch.module], partial(_apply, name, patch))


def _apply(engine: str, patch: Patch, module: ModuleType) -> None:
    for name in patch.needs:
        try:
            attrgetter(name)(module)
        except AttributeError:
            log.warning(_GONE, engine, f"{patch.module}.{name}")
            return
    patch.apply(module)


def launch_options() -> dict[str, Any]:
    budget = os.environ.get("DGPRECOMPILE_MEMORY_BUDGET")
    try:
        timeout = Variables(os.environ).number("DGPRECOMPILE_TIMEOUT", 1800)
        return {"memory_budget": parse_size(budget) if budget else None, "timeout": timeout}
    except ValueError as problem:
        raise InputError(f"DGPRECOMPILE_MEMORY_BUDGET: {problem}") from None


def max_m() -> int | None:
    return Variables(os.environ).number("DGPRECOMPILE_MAX_M", 0) or None


class Launcher:
    def __init__(self, engine: Engine[Any]) -> None:
        self._engine = engine
        self._planned: set[tuple[int, int, int]] = set()
        self._launch: Launch | None = None
        self._retry_at = 0.0

    def configure(self, flags: Flags) -> None:
        first_use.configure(self._engine, flags, max_m(), None, launch_options()["memory_budget"])

    def start(self, meet: bool) -> None:
        try:
            plan = first_use.settings.plan_for()
        except (DgprecompileError, AttributeError, ImportError, TypeError, ValueError) as error:
            log.warning("dgprecompile: no plan for this model, so its shapes are read once it is loaded (%s)", error)
            plan = Plan(self._engine.name, current_gpu(), ())  # the ranks must meet all the same
        self._planned = {(shape.n, shape.k, shape.groups) for shape in plan.requests}
        self._launch = Launch(plan, meet=meet, **launch_options())

    def finish(self, shapes: Iterable[Shape]) -> None:
        # The plan may have a weight under another kind.
        new = [s for s in dict.fromkeys(shapes) if not ((s.n, s.k, s.groups) in self._planned or loader.is_covered(s))]
        more = first_use.settings.plan_for(new) if new else None
        launch, self._launch = self._launch, None
        if launch is not None:
            launch.finish(more)
        elif more is not None:
            warm_up(more, meet=False, **launch_options())

    def first_use(self, kernel_type: IntEnum, n: int, k: int, groups: int) -> None:
        if not self._retry_at or time.monotonic() > self._retry_at:
            try:
                first_use.deep_gemm_execution_hook(1, n, k, groups, kernel_type)
            except DgprecompileError as error:  # in mid-serving, a slow call is better than a dead server
                log.warning("dgprecompile: %s DeepGEMM compiles what it needs meanwhile.", error)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
