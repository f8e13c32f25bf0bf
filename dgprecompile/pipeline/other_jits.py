"""The other JITs' part of a bake, of `verify` and of `status`."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dgprecompile.cache import inventories
from dgprecompile.cache.entries import Health
from dgprecompile.cache.files import explained
from dgprecompile.cache.inventories import Inventory, Share
from dgprecompile.cache.store import Cache
from dgprecompile.cache.units import StoredUnit
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Built, JitOutcome, OtherJits
from dgprecompile.host.library import package_folder
from dgprecompile.jits import JITS
from dgprecompile.pipeline.options import Options

if TYPE_CHECKING:
    from dgprecompile.cache.remote import Remote


_NOT_INSTALLED = "it is not installed"

# No bake can do these: they time kernels on the GPU, or need the other GPUs. Inventories hold only their words.
_LEFT_TO_SERVER = re.compile(r"torch_compile: |\w+: (timing the|the all-reduce) ")


class Survey(NamedTuple):
    inventories: list[Inventory]
    health: dict[StoredUnit, Health]
    unbaked: list[str]  # deployments that have no inventory

    @property
    def _shares(self) -> list[tuple[str, Share]]:
        return [(jit, share) for inventory in self.inventories for jit, share in inventory.jits.items()]

    @property
    def _left_out(self) -> list[str]:
        return list(dict.fromkeys(f"{jit}: {line}" for jit, share in self._shares for line in share.not_covered))

    @property
    def left_to_server(self) -> list[str]:
        return list(filter(_LEFT_TO_SERVER.match, self._left_out))

    @property
    def failures(self) -> list[str]:
        """What the next bake tries again."""
        lines = [f"{jit} did not build {line}" for jit, share in self._shares for line in share.failed]
        lines += [
            f"{jit} was skipped, since {share.skipped}. Install a release of it that dgprecompile was tested with."
            for jit, share in self._shares
            if share.skipped not in (None, _NOT_INSTALLED)
        ]
        return list(dict.fromkeys(lines))

    @property
    def gaps(self) -> list[str]:
        """What the server will compile even if every listed kernel is there."""
        remedy = "Choose a backend that does without it, or ship the cache of a server that has run."
        beyond = (line for line in self._left_out if not _LEFT_TO_SERVER.match(line))
        return [*self.failures, *(f"not covered, of {line}. {remedy}" for line in beyond)]

    @property
    def problems(self) -> list[str]:
        """What is absent or damaged."""
        return [
            *(f"the other JITs were not baked for {deployment}, with these packages" for deployment in self.unbaked),
            *(
                f"{unit.folder}: {health.reason or 'missing'}"
                for unit, health in self.health.items()
                if not health.usable
            ),
        ]

    @property
    def needs_a_bake(self) -> bool:
        return bool(self.problems or self.failures)

    def counts(self, compiled: Collection[StoredUnit] | None = None) -> dict[str, dict[str, Any]]:
        """For each JIT, as the JSON has it: those of a bake if `compiled` is given, and otherwise those of a check."""
        counts = {}
        for jit in JITS:
            if shares := [inventory.jits[jit] for inventory in self.inventories if jit in inventory.jits]:
                states = [health.state for unit, health in self.health.items() if unit.jit == jit]
                new = sum(unit.jit == jit for unit in compiled or ())
                checked = {state: states.count(state) for state in ("missing", "corrupt")}
                counts[jit] = {
                    "kernels": len(states),
                    **(checked if compiled is None else {"compiled": new, "cached": len(states) - new}),
                    "folder": shares[0].folder,
                    "not_covered": list(dict.fromkeys(line for share in shares for line in share.not_covered)),
                    "skipped": next((share.skipped for share in shares if share.skipped), None),
                }
        return counts


def wishes(plans: Iterable[Plan]) -> list[tuple[Plan, OtherJits]]:
    return [(plan, rehearsal.others) for plan in plans for rehearsal in plan.rehearsals if rehearsal.others]


def survey(cache: Cache, wanted: Sequence[tuple[Plan, OtherJits]]) -> Survey:
    """In the folders that the servers will read, wherever the bake was."""
    found, unbaked = [], []
    for plan, wish in wanted:
        listed = inventories.kept(cache, wish.key)
        found += [inventory.moved_to(wish.folders) for inventory in listed[:1]]
        unbaked += [] if listed else [plan.deployment]
    return Survey(found, inventories.health_of(found), unbaked)


def survey_all(cache: Cache) -> Survey:
    listed = inventories.kept(cache)
    return Survey(listed, inventories.health_of(listed), [])


def discard_damaged(cache: Cache, folders: Mapping[str, str]) -> None:
    """A JIT takes whatever it finds, so this goes before a build, and is for every deployment's units."""
    for unit in {unit for inventory in inventories.kept(cache) for unit in inventory.moved_to(folders).units}:
        if unit.examine()[0].state == "corrupt":
            with explained(unit.root):
                unit.remove()


def bake_others(
    cache: Cache, plans: Sequence[Plan], work: object, options: Options
) -> tuple[dict[str, dict[str, Any]], list[list[str]], list[str]]:
    """Returns the counts of each JIT, each plan's gaps, and what is left to the server. Whole caches are only read."""
    surveys, gaps, compiled = [], [], set()
    for plan in plans:
        wanted, failures = wishes([plan]), list[str]()
        found = survey(cache, wanted)
        for _, wish in wanted:
            if found.needs_a_bake and options.remote:
                _fetch(options.remote, cache, wish)
                found = survey(cache, wanted)
            if found.needs_a_bake:
                built = wish.build(work)
                compiled |= _take_stock(cache, plan, wish, built)
                failures += filter(None, [built.failure])
                found = survey(cache, wanted)
        if options.remote and not (failures or found.needs_a_bake):
            from dgprecompile.pipeline.sharing import upload_units

            for inventory in found.inventories:
                upload_units(options.remote, inventory, options.fills_store)
        surveys.append(found)
        gaps.append(
            [line for line in failures if line not in plan.failures] if failures else found.gaps + found.problems
        )
    health = {unit: health for found in surveys for unit, health in found.health.items()}
    whole = Survey([inventory for found in surveys for inventory in found.inventories], health, [])
    return whole.counts(compiled & health.keys()), gaps, whole.left_to_server


def _fetch(remote: "Remote", cache: Cache, wish: OtherJits) -> None:
    from dgprecompile.cache.writer import Writer
    from dgprecompile.pipeline.importing import publish_units
    from dgprecompile.pipeline.sharing import fetch_units

    if contents := fetch_units(remote, wish.key):
        with Writer(cache) as writer:
            publish_units(writer, contents, wish.folders)


def _take_stock(cache: Cache, plan: Plan, wish: OtherJits, built: Built) -> set[StoredUnit]:
    """Seal what a rehearsal has built or found, and list it. Returns the units that it built."""
    from dgprecompile.cache.writer import Writer

    shares, new = {}, set()
    with Writer(cache) as writer:
        for name, jit in JITS.items():
            outcome, root = built.outcomes.get(name, JitOutcome()), wish.folders.get(name)
            units = {StoredUnit(name, str(root), os.path.relpath(f, root)): i for f, i in outcome.units.items()}
            for unit, inputs in units.items():
                with explained(unit.root):
                    if unit.seal(inputs) >= built.since:
                        new.add(unit)
                        writer.own(unit)
            skipped = outcome.skipped if package_folder(jit.package) else _NOT_INSTALLED
            shares[name] = Share(root, sorted(u.name for u in units), outcome.not_covered, outcome.failed, skipped)
        if not built.failure:
            writer.list_units(Inventory(wish.key, plan.engine, plan.deployment, shares))
    return new
