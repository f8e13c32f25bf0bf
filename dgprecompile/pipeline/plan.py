"""`plan`: the planner, with the engine's answer where the plan needs one, and a count of the plan's kernels."""

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

from dgprecompile.cache.manifests import key_for
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan
from dgprecompile.core.warmup import Shape
from dgprecompile.host.build import Build
from dgprecompile.pipeline import sharing
from dgprecompile.pipeline.folders import CacheDir, cache_for
from dgprecompile.pipeline.options import Options, store_named
from dgprecompile.pipeline.rehearsing import answered, is_open, request_for
from dgprecompile.pipeline.targets import group, inspect_cache
from dgprecompile.planning import planner

# CPU time for one kernel, about as in the benchmarks.
_BATCHED_SECONDS = 2.5
_SINGLE_SECONDS = 5.0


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
    multi_gpu_graphs: bool = False,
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
    `multi_gpu_graphs` implies `all_jits`, and stores torch.compile's graphs even for a server of several GPUs.
    """
    options = {name: value for name, value in locals().items() if name not in ("cache_dir", "keywords")}
    if keywords:
        if flags and not isinstance(flags, Mapping):
            raise InputError(f"found both flags and the keyword {next(iter(keywords))}. Give all in one of those ways.")
        options["flags"] = {**(flags if isinstance(flags, Mapping) else {}), **keywords}
    plans = planner.each_server([planner.plan(**options)])
    # A program does not expect a minute's wait, even for an unknown model.
    if not (from_engine or all_jits or multi_gpu_graphs):
        plans = [p.inputs.answered(p, []) if p.inputs and p.inputs.refusal else p for p in plans]
    first, *others = with_required_answers(plans, cache_dir, Options(store=store_named(None, True)))
    return replace(first, other_servers=tuple(others))


def with_required_answers(plans: Sequence[Plan], cache_dir: CacheDir, options: Options) -> list[Plan]:
    """Ask the engine where the user said so, or the rules have no plan. Other gaps are left to `bake` and `verify`."""
    return [answered(p, cache_dir, options.store) if p.inputs and p.inputs.required else p for p in plans]


def cache_key(plans: Sequence[Plan]) -> str | None:
    """A key for a CI's cache. None where DeepGEMM or nvcc is missing, since the kernels depend on both."""
    try:
        keys = sorted(key_for(target.stack.fingerprint, target.everything) for target in group(plans))
        keys += sorted(request_for(plan).key_for_other_jits for plan in plans if plan.all_jits)
        for plan in filter(is_open, plans):
            with suppress(InputError):  # the bake will say so
                keys.append(request_for(plan).key)
    except SetupError:
        return None
    return f"dgprecompile-{digest(keys)[:32]}"


def count_kernels(plans: Sequence[Plan], cache_dir: CacheDir, options: Options) -> dict[str, Any]:
    """The keys that `plan --kernels` adds. Nothing is compiled or written, and manifests save their discovery."""
    from dgprecompile.discovery.driver import discover
    from dgprecompile.host.resources import default_jobs

    cache, jobs, store = cache_for(plans, cache_dir), options.jobs or default_jobs(), options.store
    usable, in_store, discovering = dict[str, bool](), set[str](), 0.0
    for target in group(plans):
        found = inspect_cache(cache, target)
        found = inspect_cache(cache, target, sharing.fetch_maps(store, found)) if store else found
        if calls := found.undiscovered():
            started = time.monotonic()
            with target.stack.children() as children:
                new = discover(children, target.stack, calls, jobs, progress=options.progress)
            discovering += time.monotonic() - started
            found = inspect_cache(cache, target, found.maps | {s: found.maps[s] | more for s, more in new.items()})
        own = {entry: found.health[entry].usable for entry, source in found.sources.items() if options.owns(source)}
        usable |= own
        if store and (lacking := [entry for entry in own if not own[entry]]):
            shared = sharing.SharedEntries(store, Build(target.stack))
            in_store.update(compress(lacking, store.each(shared.has, lacking)))
    if store:
        store.warn_if_empty()
    cached = sum(usable.values())
    rounds = math.ceil((len(usable) - cached - len(in_store)) / jobs)
    compiling = rounds * (_BATCHED_SECONDS if options.batch else _SINGLE_SECONDS)
    seconds = round(discovering + compiling, 1)
    return {"kernels": len(usable), "cached": cached, "in_store": len(in_store), "estimated_seconds": seconds}
