"""Chooses the deployments that `prune` retires, by the same rules in a cache and in a store."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.fingerprint import Fingerprint
from dgprecompile.core.gpus import KNOWN
from dgprecompile.core.plan import Plan
from dgprecompile.core.warmup import MSet
from dgprecompile.engines import find_library, find_stack
from dgprecompile.host.build import Build
from dgprecompile.host.library import engine_version, package_folder
from dgprecompile.host.stack import NO_DEEP_GEMM, fingerprint_of
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.pipeline.rehearsing import request_for
from dgprecompile.pipeline.sharing import shape_name
from dgprecompile.rehearsal.request import installed
from symm_guard.tables import Table

log = logging.getLogger(__name__)

_K = TypeVar("_K")
NOT_IN_THE_FILE = "is not among the deployments"


class Deployed(NamedTuple):
    """A deployment as a manifest or a store has it on record. A manifest does not know the last four."""

    name: str
    engine: str
    fingerprint: Fingerprint
    shapes: Mapping[str, MSet]
    rehearsed: bool  # it may have shapes that the rules do not give
    build: str = ""
    packages: Mapping[str, str] = {}
    inventories: Collection[str] = ()
    learned_for: str = ""  # the key of an inventory, if this is only what its servers have learned


class Wanted(NamedTuple):
    """A deployment of the file, as it would be baked here."""

    names: Collection[str]
    engine: str
    fingerprint: Fingerprint
    build: str
    shapes: Mapping[str, MSet]
    inventories: Collection[str]  # the keys that its inventory may have


@dataclass(frozen=True)
class Retirement:
    """What the user has asked to go. `engine` is the one whose stack is installed."""

    engine: str
    stale: bool = False
    names: Collection[str] = ()
    plans: Sequence[Plan] = ()  # all that they do not need goes
    spares_other_gpus: bool = False

    def __bool__(self) -> bool:
        return bool(self.stale or self.names or self.plans)

    @cached_property
    def wanted(self) -> list[Wanted]:
        """The file's deployments, less all of an engine that has a plan which cannot be made here.

        Raises SetupError if that leaves none.
        """
        found, failures = [], dict[str, SetupError]()
        for plan in self.plans:
            try:
                found.append(_wanted(plan))
            except SetupError as error:
                failures[plan.engine] = error
        found = [each for each in found if each.engine not in failures]
        for engine, failure in failures.items():
            if not found:
                raise failure
            log.warning("all that was baked for %s stays: %s", engine, failure)
        return found

    @property
    def engines(self) -> set[str]:
        """The engines for which the file lists every deployment."""
        return {each.engine for each in self.wanted}

    def require_names(self, known: Collection[str]) -> None:
        for name in sorted(set(self.names) - set(known)):
            listed = ", ".join(map(repr, sorted(set(known))[:30])) or "none"
            raise InputError(f"--retire is {name!r}; expected a name that `status` prints: {listed}.")

    def why_table_goes(self, name: str, table: Table | Exception | None) -> str:
        """Why a tuning table is retired, if it is. The stale ones are those of another release of the engine."""
        if name in self.names:
            return f"{name} is retired"
        theirs = table.key["versions"].get(self.engine) if self.stale and isinstance(table, Table) else None
        if theirs and (ours := engine_version(self.engine)) and ours != theirs:
            return f"{name} cannot be hit ({self.engine}: {ours} here, {theirs} in the table)"
        return ""

    def needed(self, deployed: Mapping[_K, Deployed]) -> set[_K]:
        baked = {key: found for key, found in deployed.items() if not found.learned_for}
        inventories = {key for wanted in self.wanted for key in wanted.inventories}
        learned = {key for key, found in deployed.items() if found.learned_for in inventories}
        return learned | {key for wanted in self.wanted for key in _needed_by(wanted, baked)}

    def choose(self, deployed: Mapping[_K, Deployed]) -> dict[_K, str]:
        """The deployments to retire, each with the reason."""
        needed, retired = self.needed(deployed), {}
        for key, found in deployed.items():
            if found.name in self.names:
                retired[key] = f"{found.name} is retired"
            elif key in needed:
                continue
            elif self.stale and found.engine == self.engine and (why := _why_stale(found)):
                retired[key] = f"{found.name} cannot be hit ({why})"
            elif self._could_be_planned(found):
                is_listed = any(found.name in each.names for each in self.wanted)
                retired[key] = f"{found.name} {'has changed since' if is_listed else NOT_IN_THE_FILE}"
        return retired

    def _could_be_planned(self, found: Deployed) -> bool:
        """Whether a deployment is of a stack that the file was planned on. Another image may have a file of its own."""
        made = found.fingerprint
        return (not found.packages or found.packages == installed()) and any(
            found.engine == each.engine
            and found.build in ("", each.build)
            and not replace(each.fingerprint, variables=made.variables).differences(made, gpu=False)
            and (made.gpu == each.fingerprint.gpu or not self.spares_other_gpus)
            for each in self.wanted
        )


def _wanted(plan: Plan) -> Wanted:
    stack, keys = find_stack(plan.engine, plan.gpu, plan.stack_variables), []
    if plan.inputs and package_folder(plan.engine):
        with suppress(InputError):  # then no rehearsal has run either
            keys = [request_for(plan).key_for_other_jits]
    elif plan.inputs and plan.inputs.required:
        raise SetupError(f"{plan.title} is planned by {plan.engine}, which is not installed. Use the server's Python.")
    shapes = {shape_name(shape): ms for shape, ms in plan.requests.items()}
    return Wanted((plan.title, plan.deployment), plan.engine, stack.fingerprint, Build(stack).digest, shapes, keys)


def _why_stale(found: Deployed) -> str:
    """Why this stack cannot hit a deployment, with any GPU and variables. Raises SetupError if none is installed."""
    library = NO_DEEP_GEMM if found.fingerprint.deep_gemm == NO_DEEP_GEMM.version else find_library(found.engine)
    here = fingerprint_of(library, find_toolchain(), KNOWN["h200"])
    reasons = replace(here, variables=found.fingerprint.variables).differences(found.fingerprint, gpu=False)
    if found.packages and package_folder(found.engine) and found.packages != installed():
        reasons.append("it was rehearsed with other packages")
    return "".join(reasons[:1])


def _needed_by(wanted: Wanted, deployed: Mapping[_K, Deployed]) -> list[_K]:
    """The records under a deployment's name that cover it. If there are none, all that may share a kernel with it."""
    alike = {
        key: found
        for key, found in deployed.items()
        if replace(found.fingerprint, revision=wanted.fingerprint.revision) == wanted.fingerprint
        and found.build in ("", wanted.build)
    }
    named = [key for key in alike if alike[key].name in wanted.names]
    covering = [
        key for key in named if not any(ms - alike[key].shapes.get(s, MSet()) for s, ms in wanted.shapes.items())
    ]
    with_jits = [key for key in alike if set(alike[key].inventories) & set(wanted.inventories)]
    if whole := [key for key in covering if key in with_jits]:
        return whole
    if exact := [key for key in covering if alike[key].shapes == wanted.shapes]:
        covering = [key for key in covering if key in exact or alike[key].rehearsed]
    sharing = [key for key in alike if key in named or alike[key].shapes.keys() & wanted.shapes.keys()]
    return (covering or sharing) + with_jits
