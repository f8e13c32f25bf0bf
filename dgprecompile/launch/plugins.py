"""What the two engines' plugins share. Every process of a server imports this, so it imports little."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dgprecompile._warmup import Shape
    from dgprecompile.planning.plan import Plan

log = logging.getLogger(__name__)

_registered: set[str] = set()


def install(engine: str, patches: Mapping[str, Callable[[ModuleType], None]]) -> None:
    """Patch each module when the engine imports it. Nothing happens unless DGPRECOMPILE=1."""
    if os.environ.get("DGPRECOMPILE", "").lower() not in ("1", "true") or engine in _registered:
        return
    _registered.add(engine)
    from dgprecompile.environment.library import package_folder
    from dgprecompile.serving.imports import AfterImport

    folder = package_folder(engine)
    for name in patches:
        if folder is None or not folder.joinpath(*name.split(".")[1:]).with_suffix(".py").is_file():
            warn_gone(engine, name)
    AfterImport(patches, lambda module: patches[module.__name__](module))


def warn_gone(engine: str, point: str) -> None:
    log.warning(
        "dgprecompile: this %s has no %s, so that hook is off and its own warmup is left in place", engine, point
    )


def has_all(engine: str, owner: Any, names: Sequence[str]) -> bool:
    gone = [name for name in names if not hasattr(owner, name)]
    if gone:
        warn_gone(engine, f"{getattr(owner, '__name__', owner)}.{gone[0]}")
    return not gone


def max_m() -> int | None:
    from dgprecompile.engines.needs import number

    return number("DGPRECOMPILE_MAX_M", 0) or None


def launch_options() -> dict[str, Any]:
    from dgprecompile.engines.needs import number
    from dgprecompile.errors import InputError
    from dgprecompile.sizes import parse_size

    try:
        budget = os.environ.get("DGPRECOMPILE_MEMORY_BUDGET")
        return {
            "memory_budget": parse_size(budget) if budget else None,
            "timeout": number("DGPRECOMPILE_TIMEOUT", 1800),
        }
    except ValueError as problem:
        raise InputError(f"DGPRECOMPILE_MEMORY_BUDGET: {problem}") from None


def plan_or_nothing(engine: str, make: Callable[[], Plan]) -> Plan:
    """The ranks must meet even if the model is unknown; its shapes are then read off its modules."""
    from dgprecompile import gpus
    from dgprecompile.errors import DgprecompileError
    from dgprecompile.planning.plan import Plan

    try:
        return make()
    except (DgprecompileError, AttributeError, ImportError, TypeError, ValueError) as error:
        log.warning("dgprecompile: no plan for this model, so its shapes are read once it is loaded (%s)", error)
        return Plan(engine, gpus.current(), ())


def unplanned(shapes: Sequence[Shape], plan: Plan | None) -> list[Shape]:
    """The weights that the plan does not have, under any kind."""
    known = {(shape.n, shape.k, shape.groups) for shape in plan.requests} if plan else set()
    return [shape for shape in dict.fromkeys(shapes) if (shape.n, shape.k, shape.groups) not in known]
