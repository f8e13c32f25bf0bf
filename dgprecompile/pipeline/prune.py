"""`prune`: chooses the deployments that are retired from a cache or a store."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from dgprecompile.cache.artifacts import Artifact
from dgprecompile.cache.holdings import Holdings
from dgprecompile.cache.index import Pointer
from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cache.outcomes import Outcome
from dgprecompile.cache.prune import Leftover, Pruner
from dgprecompile.cache.roots import roots_for
from dgprecompile.core.errors import InputError
from dgprecompile.core.fingerprint import Fingerprint
from dgprecompile.core.gpus import KNOWN
from dgprecompile.core.plan import Plan
from dgprecompile.core.warmup import MSet
from dgprecompile.engines import ENGINES, find_library, find_stack
from dgprecompile.host.library import package_folder
from dgprecompile.host.stack import fingerprint_of
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.pipeline.rehearsing import request_for
from dgprecompile.pipeline.sharing import shape_name
from dgprecompile.pipeline.survey import differences

if TYPE_CHECKING:
    from dgprecompile.cache.store import Store

_K = TypeVar("_K")
_NOT_IN_THE_FILE = "is not among the deployments"


class _Deployed(NamedTuple):
    """What a manifest and a store's record both say."""

    name: str
    engine: str
    fingerprint: Fingerprint
    shapes: Mapping[str, MSet]


@dataclass
class Retirement:
    """`engine` is the one whose stack is installed. With `plans`, all that they do not need goes."""

    engine: str
    stale: bool = False
    max_size: int | None = None
    names: Collection[str] = ()
    plans: Sequence[Plan] | None = None
    excess: int = field(default=0, init=False)  # the bytes by which the cache is still too large

    def __bool__(self) -> bool:
        return bool(self.stale or self.names) or self.max_size is not None or self.plans is not None

    def choose(self, deployed: Mapping[_K, _Deployed]) -> dict[_K, str]:
        """Those that go, each with the reason."""
        needed = {key for plan in self.plans or () for key in _needed_by(plan, deployed)}
        planned, retired = {plan.engine for plan in self.plans or ()}, {}
        for key, found in deployed.items():
            if found.name in self.names:
                retired[key] = f"{found.name} is retired"
            elif self.stale and found.engine == self.engine and (why := _why_stale(found)):
                retired[key] = f"{found.name} cannot be hit ({why})"
            elif found.engine in planned and key not in needed and not _why_stale(found):
                retired[key] = f"{found.name} {_NOT_IN_THE_FILE}"
        return retired

    def require_names(self, known: Collection[str]) -> None:
        for name in set(self.names) - set(known):
            listed = ", ".join(map(repr, sorted(set(known))[:30])) or "none"
            raise InputError(f"--retire is {name!r}; expected a name that `status` prints: {listed}.")

    def __call__(self, held: Holdings, sizes: Mapping[Artifact, int]) -> dict[Path, str]:
        """The records that go from a cache."""
        self.require_names([record.deployment for record in held.records.values()])
        manifests = {path: found for path, found in held.records.items() if isinstance(found, Manifest)}
        retired = self.choose({path: _from_manifest(found) for path, found in manifests.items()})
        retired |= self._other_records(held, retired)
        if self.max_size is not None:
            retired |= self._least_recent(held, retired, sizes, self.max_size)
        return retired

    def _other_records(self, held: Holdings, retired: Mapping[Path, str]) -> dict[Path, str]:
        """The inventories and outcomes that go with those manifests, or for reasons of their own."""
        gone = {held.records[path].deployment: why for path, why in retired.items()}
        left = [found for path, found in held.records.items() if isinstance(found, Manifest) and path not in retired]
        names = {*(found.deployment for found in left), *(n for p in self.plans or () for n in (p.title, p.deployment))}
        planned, more = {plan.engine for plan in self.plans or ()}, {}
        needed = {key for plan in self.plans or () for key in _keys_for_other_jits(plan)}
        needed -= {found.key for found in held.each(Inventory) if found.deployment in names}
        for path, found in held.records.items():
            name, why = found.deployment, isinstance(found, Inventory) and differences(found)
            if isinstance(found, Manifest) or (isinstance(found, Inventory) and found.key in needed):
                continue
            if name in self.names:
                more[path] = f"{name} is retired"
            elif why:
                more |= {path: f"{name} cannot be hit ({why[0]})"} if self.stale and found.engine == self.engine else {}
            elif name not in names and (name in gone or (found.engine in planned and _can_judge(found))):
                more[path] = gone.get(name, f"{name} {_NOT_IN_THE_FILE}")
            elif isinstance(found, Outcome) and _describes(found, [held.records[path] for path in retired], left):
                more[path] = gone[name]
        return more

    def _least_recent(
        self, held: Holdings, retired: Mapping[Path, str], sizes: Mapping[Artifact, int], most: int
    ) -> dict[Path, str]:
        """A deployment's records go together, by the time of the latest of them."""
        own = {p: found for p, found in held.records.items() if p not in retired and p.is_relative_to(held.cache.root)}
        times = {found.deployment: path.stat().st_mtime_ns for path, found in sorted(own.items(), key=_time)}
        listed, more = held.needs(*held.records.values()), dict[Path, str]()
        for name in [*sorted(times, key=lambda name: (times[name], name)), None]:
            needed = held.needs(*(found for p, found in held.records.items() if p not in retired and p not in more))
            self.excess = max(0, sum(size for a, size in sizes.items() if a in needed or a not in listed) - most)
            if name is None or not self.excess:
                break
            more |= {path: f"{name} is the least recently baked" for path in own if own[path].deployment == name}
        return more


def _time(item: tuple[Path, object]) -> int:
    return item[0].stat().st_mtime_ns


def _can_judge(record: Inventory | Outcome) -> bool:
    return isinstance(record, Outcome) or bool(package_folder(record.engine))


def _describes(outcome: Outcome, gone: Sequence[object], left: Sequence[Manifest]) -> bool:
    """Whether an outcome is that of a manifest that goes, though its name stays for another GPU or stack."""
    own = (outcome.manifest, outcome.deployment)
    keys = ([(m.key, m.deployment) for m in manifests if isinstance(m, Manifest)] for manifests in (gone, left))
    return own in next(keys) and own not in next(keys)


def _from_manifest(manifest: Manifest) -> _Deployed:
    shapes = {shape_name(each.shape): each.ms for each in manifest.maps}
    return _Deployed(manifest.deployment, manifest.engine, manifest.fingerprint, shapes)


def _why_stale(found: _Deployed) -> str:
    """Any GPU and any variables can still be given to this stack. Raises SetupError if there is none."""
    here = fingerprint_of(find_library(found.engine), find_toolchain(), KNOWN["h200"])
    return "".join(replace(here, variables=found.fingerprint.variables).differences(found.fingerprint, gpu=False)[:1])


def _needed_by(plan: Plan, deployed: Mapping[_K, _Deployed]) -> list[_K]:
    """The records under a plan's name that cover it. If there are none, all that may share a kernel with it."""
    here = find_stack(plan.engine, plan.gpu, plan.stack_variables).fingerprint
    shapes = {shape_name(shape): ms for shape, ms in plan.requests.items()}
    alike = {k: found for k, found in deployed.items() if replace(found.fingerprint, revision=here.revision) == here}
    named = [key for key, found in alike.items() if found.name in (plan.title, plan.deployment)]
    covering = [
        key for key in named if not any(ms - alike[key].shapes.get(shape, MSet()) for shape, ms in shapes.items())
    ]
    return covering or [key for key, found in alike.items() if key in named or found.shapes.keys() & shapes.keys()]


def _keys_for_other_jits(plan: Plan) -> list[str]:
    with suppress(InputError):  # then no rehearsal has run either
        return request_for(plan).keys_for_other_jits if plan.question and package_folder(plan.engine) else []
    return []


def prune_cache(cache: Cache, retirement: Retirement, unused: bool, dry_run: bool) -> list[Leftover]:
    """Returns what was removed, or would be."""
    engine = retirement.engine
    roots = [roots_for(ENGINES[engine], os.environ), *(found.roots for found in cache.kept(INVENTORIES))]
    # An inventory of format 1 left no note in the folders that it lists.
    usual = [open_cache(None, engine).root]
    pruner = Pruner(cache, {place for each in roots for place in each.items()}, usual)
    return pruner.prune(unused, dry_run, retirement or None)


def prune_store(store: Store, retirement: Retirement, hours: float, dry_run: bool) -> tuple[list[Leftover], int]:
    """Returns what was removed, or would be, and how many objects stay only because they are recent."""
    if dry_run:
        return _spare_in(store, retirement, hours)
    store.listing("pruning")  # a mistyped folder is not made
    with store.pruning() as delete:
        spare, recent = _spare_in(store, retirement, hours)
        names = [str(leftover.path) for leftover in spare]
        for records in (True, False):  # first, so that none is left that promises what has gone
            store.each(delete, [name for name in names if name.startswith("deployments/") == records])
    return spare, recent


def _spare_in(store: Store, retirement: Retirement, hours: float) -> tuple[list[Leftover], int]:
    from dgprecompile.compiler.identity import build_of

    stored, uploads = store.listing(), store.uploads()
    retirement.require_names([upload.deployment for upload in uploads.values()])
    retired = retirement.choose(
        {
            name: _Deployed(u.deployment, u.engine, u.fingerprint, {s: MSet.parse(ms) for s, ms in u.shapes.items()})
            for name, u in uploads.items()
        }
    )
    plans = retirement.plans or ()
    builds = {build_of(find_stack(plan.engine, plan.gpu, plan.stack_variables)) for plan in plans}
    wanted = {f"jits/{key}" for plan in plans for key in _keys_for_other_jits(plan)}
    wanted -= {each for name, upload in uploads.items() if name not in retired for each in upload.objects}
    for name, upload in uploads.items():
        if retired.get(name, "").endswith(_NOT_IN_THE_FILE) and (
            upload.build not in builds or wanted & {*upload.objects}
        ):
            del retired[name]
    recent = {name for name, found in stored.items() if time.time() - found.time < hours * 3600}
    needed, soon_needed = (
        {each for name, upload in uploads.items() if name not in gone for each in (name, *upload.objects)}
        for gone in (retired.keys(), retired.keys() - recent)
    )
    spared = recent | soon_needed
    unneeded = [name for name in stored if name not in needed and not name.startswith(("index/", "pruning/"))]
    spare = {name: retired.get(name, "no deployment needs it") for name in unneeded if name not in spared}
    waiting, left = len(unneeded) - len(spare), stored.keys() - spare.keys()

    def dangles(name: str) -> bool:
        found = store.read(name, lambda file: Pointer.from_bytes(name.partition("/")[2], file.read_bytes()), older=None)
        return found is not None and f"entries/{found.entry}.{found.build}" not in left

    pointers = [name for name in stored if name.startswith("index/") and name not in recent and spare]
    spare |= {
        name: "its entry has gone" for name, gone in zip(pointers, store.each(dangles, pointers), strict=True) if gone
    }
    return [Leftover(Path(name), why, stored[name].size) for name, why in sorted(spare.items())], waiting
