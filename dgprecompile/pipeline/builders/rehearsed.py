"""Adds the other JITs' artifacts that a cache lacks: from the store, or from a rehearsal that builds them."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dgprecompile.cache import placing, users
from dgprecompile.cache.artifacts import Artifact, examine, files_in, inspect, scan
from dgprecompile.cache.files import make_folder
from dgprecompile.cache.inventories import INVENTORIES, Inventory, Listing
from dgprecompile.cache.local import Cache
from dgprecompile.cache.roots import roots_for
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.variables import Variables, server_variables
from dgprecompile.engines import ENGINES
from dgprecompile.host.library import package_folder
from dgprecompile.host.slots import Slots
from dgprecompile.jits import OTHER_JITS
from dgprecompile.pipeline import sharing
from dgprecompile.pipeline.nearest import differences, is_same_build, nearest_inventory
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.rehearsing import request_for
from dgprecompile.pipeline.survey import NOT_INSTALLED, Survey, survey
from dgprecompile.rehearsal.request import MODEL, installed

if TYPE_CHECKING:
    from dgprecompile.cache.store import Store
    from dgprecompile.rehearsal.building import BuildTracker

log = logging.getLogger(__name__)

_TIMEOUT = "DGPRECOMPILE_BUILD_TIMEOUT"
_OF_ANY_MODEL = ("flashinfer", "sglang")


def look_up(cache: Cache, plan: Plan, roots: Mapping[str, Path], store: Store | None) -> Survey:
    """Survey a plan's artifacts, after fetching what the store has of those that are lacking."""
    found = survey(cache, plan, roots)
    if store and found.needs_a_bake:
        with Writer(cache) as writer:
            if fetched := sharing.fetch_inventory(store, writer, request_for(plan).key_for_other_jits, roots):
                writer.save(INVENTORIES, _as_baked_here(fetched, plan).moved_to(roots))
                return survey(cache, plan, roots)
    return found


def start_from_nearest(cache: Cache, plan: Plan, roots: Mapping[str, Path], store: Store | None) -> None:
    """Fetch the artifacts of the nearest bake of this model, since most will be needed, and say what differs from it.

    Of another model's, it fetches the modules, which take the longest and seldom depend on the model.
    """
    inputs = request_for(plan).inputs_for_other_jits
    if not (found := nearest_inventory(cache, plan, inputs, store)):
        return
    if found.inputs.get(MODEL, inputs[MODEL]) == inputs[MODEL]:
        log.info("no bake fits. What differs from the nearest: %s", "; ".join(differences(inputs, found)))
    else:
        found = replace(found, jits={jit: own for jit, own in found.jits.items() if jit in _OF_ANY_MODEL})
    if store and found.objects and found.installed == installed() and is_same_build(inputs, found):
        with Writer(cache) as writer:
            sharing.fetch_artifacts(store, writer, found, roots)


def _as_baked_here(inventory: Inventory, plan: Plan) -> Inventory:
    request = request_for(plan)
    key, inputs = request.key_for_other_jits, request.inputs_for_other_jits
    return replace(inventory, key=key, deployment=plan.title, installed=installed(), inputs=inputs)


def settle_in(cache: Cache, plan: Plan, found: Survey) -> Survey:
    """Fix the paths in artifacts that have moved, and record them for this plan. A read-only cache works without."""
    for artifact in (artifact for artifact, health in found.health.items() if health.usable):
        with suppress(OSError):
            placing.mend(artifact)
    placing.make_room(plan.engine, server_variables(plan.inputs.changes))
    inventories = [_as_baked_here(inventory, plan) for inventory in found.inventories]
    for inventory in inventories:
        on_record = all(cache.root.resolve() in users.users_of(root) for root in {a.root for a in found.health})
        if not on_record or inventory not in cache.kept(INVENTORIES, inventory.key):
            with suppress(SetupError), Writer(cache) as writer:
                writer.save(INVENTORIES, inventory)
                found = Survey.of(inventories)  # a prune may have taken some while no inventory of ours listed them
    return found._replace(inventories=inventories)


class Collector:
    """Has a rehearsal build in the caches of its own `home`, and publishes each artifact from there as it is done.

    Those caches start with links to the sound artifacts of the real ones. So nothing is built twice, and nothing is
    sealed that we did not see built.
    """

    def __init__(self, writer: Writer, engine: str, home: Path, roots: Mapping[str, Path], options: Options) -> None:
        from dgprecompile.host.resources import default_jobs, memory_for_jobs
        from dgprecompile.rehearsal.building import BuildTracker, Gate

        self._writer, self._roots = writer, roots
        self._own = roots_for(ENGINES[engine], {"HOME": str(home)})
        self.compiled: set[Artifact] = set()
        self._beside, self._linked = options.beside, 0
        for artifact in (artifact for jit, root in roots.items() for artifact in scan(jit, root)):
            self._link(artifact)
        memory = options.beside.memory if options.beside else memory_for_jobs()
        slots = Slots(str(home / "slots"), options.jobs or default_jobs(), memory)
        seconds = Variables(os.environ).number(_TIMEOUT, 0) if os.environ.get(_TIMEOUT, "").strip() else None
        self.tracker: BuildTracker = BuildTracker(self._own, slots, self._publish, options.progress, seconds)
        if options.beside:
            self.tracker.gate = Gate(make_folder(home / "gate"), options.beside.turns, self._link_the_servers)

    def _link(self, artifact: Artifact) -> None:
        if artifact.jit in self._own and inspect(artifact).usable:
            placing.mirror(artifact.folder, (link := artifact._replace(root=self._own[artifact.jit])).folder)
            placing.mend(link)

    def _link_the_servers(self) -> None:
        """Link what the server has built meanwhile, so that the rehearsal finds it."""
        built = self._beside.built_by_server() if self._beside else []
        for artifact in built[self._linked :]:
            self._link(artifact)
        self._linked = len(built)

    def _publish(self, jit: str, key: str) -> None:
        built, real = Artifact(jit, self._own[jit], key), Artifact(jit, self._roots[jit], key)
        files, present = files_in(jit, built.folder), examine(real)
        is_linked = examine(built).state == present.state == "sound" and files.keys() <= present.sums.keys()
        if not is_linked and self._writer.publish(real, files):
            self.compiled.add(real)
            if self._beside:
                self._beside.on_published(real)

    def save(self, plan: Plan) -> None:
        """Save the inventory of what the rehearsal needed."""
        listings = {
            name: Listing(skipped=None if package_folder(jit.package) else NOT_INSTALLED)
            for name, jit in OTHER_JITS.items()
        }
        for name, outcome in self.tracker.outcomes.items():
            listings[name] = Listing(None, sorted(outcome.keys), outcome.not_covered, outcome.failed, outcome.skipped)
        inventory = Inventory("", plan.engine, "", listings)
        self._writer.save(INVENTORIES, _as_baked_here(inventory, plan).moved_to(self._roots))
