"""Adds the kernels that a cache lacks: from the store, from other entries with the same code, or from the compiler."""

from collections.abc import Mapping
from contextlib import ExitStack

from dgprecompile.cache.files import explained
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS, sources_of
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import BakeError
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.pipeline import sharing
from dgprecompile.pipeline.builders.entries import Baked, Entries
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.targets import BakeTarget, Inspection, inspect_cache


def complete(
    cache: Cache, targets: list[BakeTarget], options: Options, baked: Baked, kernels: Mapping[str, Kernel] = {}
) -> None:
    """Add the kernels that the cache lacks, under its lock, and note them in `baked`. A whole cache is only read.

    `kernels` are those of a rehearsal. One that only the engine can ask for stays missing if it is not among them.
    """
    builder = _Builder(cache, options, baked, kernels)
    baked.inspections = [inspect_cache(cache, target) for target in targets]
    if any(map(builder.calls_to_make, baked.inspections)):
        # These are imported late, here and below, so that a bake with nothing to do does not pay for them.
        from dgprecompile.cache.lock import bake_lock
        from dgprecompile.host.resources import shortages_explained

        with shortages_explained(), bake_lock(cache):
            baked.inspections = [inspect_cache(cache, target) for target in targets]
            if any(map(builder.calls_to_make, baked.inspections)):
                baked.inspections = builder.add(baked.inspections)


def fetch(entries: Entries, writer: Writer, found: Inspection) -> Inspection:
    """Add what the store has of a target's known kernels, and give its new state."""
    if (store := entries.options.store) and (wanted := entries.lacking(found)):
        store.each(lambda entry: entries.fetch(writer, entry, wanted[entry]), wanted)
    return inspect_cache(entries.cache, found.target, found.maps)


class _Builder:
    def __init__(self, cache: Cache, options: Options, baked: Baked, kernels: Mapping[str, Kernel]) -> None:
        self._cache, self._options, self._baked, self._kernels = cache, options, baked, kernels

    def _entries(self, found: Inspection) -> Entries:
        return Entries(self._cache, found.target.stack, self._options, self._baked)

    def calls_to_make(self, found: Inspection) -> dict[Shape, MSet]:
        """The Ms that nobody has discovered yet, and one M for each known kernel that is lacking."""
        calls, lacking = found.undiscovered(), set(self._entries(found).lacking(found))
        for shape, kernels in found.maps.items():
            if wanted := lacking & kernels.sources.keys():
                firsts = kernels.first_calls()
                calls[shape] = calls.get(shape, MSet()) | MSet.of(firsts[entry][0] for entry in wanted)
                lacking -= wanted
        return calls

    def add(self, before: list[Inspection]) -> list[Inspection]:
        cache, after = self._cache, []
        # The children's watchdog removes the writer's folder as it ends, so `later` ends it.
        with Writer(cache) as writer, ExitStack() as later:
            if store := self._options.store:
                before = [inspect_cache(cache, found.target, sharing.fetch_maps(store, found)) for found in before]
                before = [fetch(self._entries(found), writer, found) for found in before]
            # One set of compilers serves all the targets that differ only in their GPUs.
            for tools in dict.fromkeys(map(_tools, before)):
                alike = [found for found in before if _tools(found) == tools]
                after += self._build(writer, later, alike) if any(map(self.calls_to_make, alike)) else alike
            for manifest in (manifest for found in after for manifest in found.manifests()):
                writer.save(MANIFESTS, manifest)
            writer.remove_withheld_values()
        return after

    def _build(self, writer: Writer, later: ExitStack, before: list[Inspection]) -> list[Inspection]:
        from dgprecompile.discovery.driver import discover
        from dgprecompile.host.resources import default_jobs
        from dgprecompile.host.toolchain import host_compiler
        from dgprecompile.pipeline.builders.kernels import KernelQueue

        host_compiler()
        options, jobs = self._options, self._options.jobs or default_jobs()
        children = later.enter_context(before[0].target.stack.children([writer.folder]))
        searched, reject = [], self._baked.rejected.__setitem__
        queue = KernelQueue(self._entries(before[0]), writer, children, jobs)
        with explained(children.folder.parent), queue.running():
            for found in before:
                stack, fixed = found.target.stack, found.target.fixed
                calls = {shape: ms for shape, ms in self.calls_to_make(found).items() if shape not in fixed}
                queue.expect(stack, calls)
                new = discover(children, stack, calls, jobs, queue.add, options.progress, None, reject)
                maps = found.maps | {shape: found.maps[shape] | kernels for shape, kernels in new.items()}
                searched.append(found._replace(maps=maps).without(calls.keys() - new.keys()))
                for entry in sources_of(fixed.values()).keys() & self._kernels.keys():
                    queue.add(self._kernels[entry])
        return [self._checked(found) for found in searched]

    def _checked(self, found: Inspection) -> Inspection:
        """Inspect a target after its bake. Raises BakeError if it still lacks a kernel."""
        found = inspect_cache(self._cache, found.target, found.maps)
        waiting = sources_of(found.target.fixed.values()).keys() - self._kernels.keys()
        for entry, source in found.sources.items():
            if self._options.owns(source) and not found.health[entry].usable and entry not in waiting:
                raise BakeError(
                    f"{entry} is {found.health[entry].state} after the bake. Either something else is changing "
                    f"{self._cache.root}, or a manifest no longer fits this DeepGEMM: delete "
                    f"{self._cache.folder_of(MANIFESTS)} and bake again."
                )
        return found


def _tools(found: Inspection) -> tuple[object, ...]:
    return found.target.stack.library.folder, found.target.stack.variables
