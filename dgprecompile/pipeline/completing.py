"""Adds the kernels that a cache lacks: from the store, from other entries with the same code, or from the compiler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dgprecompile.cache.files import explained
from dgprecompile.cache.manifests import sources_of
from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import BakeError
from dgprecompile.core.kernels import Kernel, KernelMap
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.targets import BakeTarget, Inspection, inspect_cache

if TYPE_CHECKING:
    from dgprecompile.cache.index import Pointer
    from dgprecompile.cache.writer import Writer


class Baked(NamedTuple):
    inspections: list[Inspection]
    compiled: frozenset[str] = frozenset()
    repaired: frozenset[str] = frozenset()
    rejected: Mapping[Shape, str] = {}  # what DeepGEMM cannot run, and why; the inspections leave these out
    fetched: frozenset[str] = frozenset()
    reused: frozenset[str] = frozenset()
    pointers: Sequence[Pointer] = ()
    uploaded: int = 0


def complete(cache: Cache, targets: list[BakeTarget], options: Options) -> Baked:
    """Check, lock, check again, build. Nothing is written here if nothing is missing."""
    baked = Baked([inspect_cache(cache, target) for target in targets])
    if lacking := _lacks(baked.inspections, options):
        from dgprecompile.cache.lock import bake_lock
        from dgprecompile.host.resources import shortages_explained

        with shortages_explained(), bake_lock(cache):
            inspections = [inspect_cache(cache, target) for target in targets]
            baked = _add(cache, inspections, options) if _lacks(inspections, options) else Baked(inspections)
    if options.remote and options.remote.writable and (lacking or options.fills_store):
        from dgprecompile.pipeline.sharing import upload

        count = upload(options.remote, cache, baked.inspections, baked.pointers, options.fills_store)
        return baked._replace(uploaded=count)
    return baked


def _lacks(inspections: list[Inspection], options: Options) -> bool:
    return any(_calls_to_make(found, options) for found in inspections)


def _add(cache: Cache, before: list[Inspection], options: Options) -> Baked:
    # These are imported late, here and below, so that a bake with nothing to do does not pay for them.
    from dgprecompile.cache.writer import Writer

    baked = Baked(before)
    with Writer(cache) as writer, ExitStack() as later:
        if options.remote:
            from dgprecompile.pipeline.sharing import fetch

            states, added = zip(*(fetch(options.remote, writer, found, options.owns) for found in before), strict=True)
            baked = Baked(list(states), fetched=frozenset().union(*added))
        # One set of compilers serves all the targets whose servers give them the same variables.
        waiting, baked = baked.inspections, baked._replace(inspections=[])
        for variables in dict.fromkeys(found.target.stack.variables for found in waiting):
            alike = [found for found in waiting if found.target.stack.variables == variables]
            baked = _joined(baked, _build(writer, later, alike, options) if _lacks(alike, options) else Baked(alike))
        for manifest in (manifest for found in baked.inspections for manifest in found.manifests()):
            writer.save(manifest)
        writer.remove_withheld_values()
    damaged = {entry for found in before for entry, health in found.health.items() if health.state == "corrupt"}
    return baked._replace(repaired=baked.repaired | (damaged & baked.fetched))


def _joined(first: Baked, second: Baked) -> Baked:
    return Baked(
        [*first.inspections, *second.inspections],
        first.compiled | second.compiled,
        first.repaired | second.repaired,
        {**first.rejected, **second.rejected},
        first.fetched | second.fetched,
        first.reused | second.reused,
        [*first.pointers, *second.pointers],
    )


def _calls_to_make(found: Inspection, options: Options) -> dict[Shape, MSet]:
    """The Ms that nobody has discovered yet, and one M for each known kernel whose files are not usable."""
    calls = found.undiscovered()
    asked: set[str] = set()
    for shape, kernels in found.maps.items():
        wanted = {e for e, source in kernels.sources.items() if not found.health[e].usable and options.owns(source)}
        if wanted - asked:
            firsts = kernels.first_calls()
            calls[shape] = calls.get(shape, MSet()) | MSet.of(firsts[entry][0] for entry in wanted - asked)
            asked |= wanted
    return calls


def _build(writer: Writer, later: ExitStack, before: list[Inspection], options: Options) -> Baked:
    """The children's watchdog removes the writer's folder as it ends, so `later` ends it."""
    from dgprecompile.discovery.driver import discover
    from dgprecompile.host.resources import default_jobs
    from dgprecompile.host.toolchain import host_compiler
    from dgprecompile.pipeline.supply import Supply

    host_compiler()
    cache, jobs = writer.cache, options.jobs or default_jobs()
    maps = [dict(found.maps) for found in before]
    rejected: list[dict[Shape, str]] = [{} for _ in before]
    children = later.enter_context(before[0].target.stack.children([writer.folder]))
    with (
        explained(children.folder.parent),
        Supply(writer, children, before[0].target.stack.toolchain, replace(options, jobs=jobs)) as supply,
    ):
        for found, known, left_out in zip(before, maps, rejected, strict=True):
            calls, stack = _calls_to_make(found, options), found.target.stack
            fixed = [found.maps[shape] for shape in found.target.fixed if calls.pop(shape, None)]
            supply.expect(stack, calls)
            if calls:
                new = discover(children, stack, calls, jobs, supply.add, options.progress, None, left_out.__setitem__)
                known.update({shape: known[shape] | kernels for shape, kernels in new.items()})
            for kernel in _from_rehearsals(found.target, fixed):
                supply.add(kernel)

    after = [
        inspect_cache(cache, found.target, known).without(left_out)
        for found, known, left_out in zip(before, maps, rejected, strict=True)
    ]
    for found in after:
        for entry, source in found.sources.items():
            if options.owns(source) and not found.health[entry].usable:
                raise BakeError(
                    f"{entry} is {found.health[entry].state} after the bake. Either something else is changing "
                    f"{cache.root}, or a manifest no longer fits this DeepGEMM: delete {cache.manifests_folder} "
                    "and bake again."
                )
    reasons = {shape: why for left_out in rejected for shape, why in left_out.items()}
    counted = {name: frozenset(getattr(supply, name)) for name in ("compiled", "repaired", "fetched", "reused")}
    return Baked(after, rejected=reasons, pointers=supply.pointers, uploaded=0, **counted)


def _from_rehearsals(target: BakeTarget, fixed: list[KernelMap]) -> Iterator[Kernel]:
    """Kernels whose sources only the engine can bring about."""
    wanted = set(sources_of(fixed))
    for rehearsal in (rehearsal for plan in target.plans for rehearsal in plan.rehearsals):
        if own := wanted & sources_of(rehearsal.fixed).keys():
            wanted -= own
            yield from (kernel for entry, kernel in rehearsal.sources(own).items() if entry in own)
