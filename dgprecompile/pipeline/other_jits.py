"""The other JITs' part of a bake, of `verify` and of `status`."""

import os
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


class Survey(NamedTuple):
    inventories: list[Inventory]
    health: dict[StoredUnit, Health]
    unbaked: list[str]  # deployments that have no inventory

    @property
    def failures(self) -> list[str]:
        shares = [(jit, share) for inventory in self.inventories for jit, share in inventory.jits.items()]
        return list(dict.fromkeys(f"{jit} did not build {line}" for jit, share in shares for line in share.failed))

    @property
    def problems(self) -> list[str]:
        return [
            *(f"the other JITs were not baked for {deployment}, with these packages" for deployment in self.unbaked),
            *self.failures,
            *(
                f"{unit.folder}: {health.reason or 'missing'}"
                for unit, health in self.health.items()
                if not health.usable
            ),
        ]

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
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Returns the counts of each JIT, and what could not be built. Complete caches are only read."""
    wanted, compiled = wishes(plans), set()
    failures: list[str] = []
    found = survey(cache, wanted)
    if found.problems:
        for plan, wish in wanted:
            if options.remote and survey(cache, [(plan, wish)]).problems:
                _fetch(options.remote, cache, wish)
            if survey(cache, [(plan, wish)]).problems:
                built = wish.build(work)
                compiled |= _take_stock(cache, plan, wish, built)
                failures += filter(None, [built.failure])
        found = survey(cache, wanted)
    if options.remote and not (failures or found.problems):
        from dgprecompile.pipeline.sharing import upload_units

        for inventory in found.inventories:
            upload_units(options.remote, inventory, options.fills_store)
    return found.counts(compiled & found.health.keys()), failures or found.problems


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
            skipped = outcome.skipped if package_folder(jit.package) else "it is not installed"
            shares[name] = Share(root, sorted(u.name for u in units), outcome.not_covered, outcome.failed, skipped)
        if not built.failure:
            writer.list_units(Inventory(wish.key, plan.engine, plan.deployment, shares))
    return new
