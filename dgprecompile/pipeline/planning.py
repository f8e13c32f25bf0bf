"""`dgprecompile.plan`: the planner, with a way to ask the engine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.warmup import Shape
from dgprecompile.pipeline.folders import CacheDir
from dgprecompile.pipeline.options import store_named
from dgprecompile.planning import planner
from dgprecompile.planning.question import Question


def plan(
    model: str | os.PathLike[str] | None = None,
    flags: str | Sequence[str] | Mapping[str, Any] = (),
    *,
    shapes: Iterable[str | Shape] = (),
    replay: Iterable[str | os.PathLike[str]] = (),
    engine: str | None = None,
    gpu: str | Gpu | None = None,
    mode: str = "full",
    max_m: int | None = None,
    num_sms: Iterable[int] = (),
    revision: str | None = None,
    allow_empty: bool = False,
    command: str | Sequence[str] | None = None,
    env: Mapping[str, str | None] | None = None,
    folder: str | os.PathLike[str] | None = None,
    from_engine: bool | None = None,
    all_jits: bool = False,
    cache_dir: CacheDir = None,
    allow_partial: bool = False,
    **keywords: Any,
) -> Plan:
    """Find the shapes that a server will call. The arguments are the command line's options of the same names.

    `flags` are the server's own, as a string or a list; `command` is its whole command, whose model `model` replaces.
    `env` holds variables that the server has besides this process's. The files that flags name are looked for in
    `folder` first. Raises InputError for anything wrong in them, and for a value that is not known and could change
    kernels, unless `allow_partial` is set.

    For an engine that is started from Python, give the keyword arguments of `vllm.LLM` or `sglang.Engine`, either as
    further keywords or as a mapping in `flags`. That class's defaults then apply.

    `from_engine` adds the calls that the installed engine makes on the dry device, and keeps them in `cache_dir`.
    By default that is left to `bake` and `verify`, which do it if the plan has `gaps`; False forbids it.
    `all_jits` implies `from_engine`, and has `bake` and `verify` cover the caches of the other JITs too.
    """
    options = {name: value for name, value in locals().items() if name not in ("cache_dir", "keywords")}
    if keywords:
        if flags and not isinstance(flags, Mapping):
            raise InputError(f"found both flags and the keyword {next(iter(keywords))}. Give all in one of those ways.")
        options["flags"] = {**(flags if isinstance(flags, Mapping) else {}), **keywords}

    def ask(question: Question) -> list[Rehearsal]:
        from dgprecompile.pipeline.rehearsing import ask_engine

        return [] if question.unasked else ask_engine(question, remote=store_named(), cache_dir=cache_dir)

    return planner.plan(**options, ask_engine=ask)
