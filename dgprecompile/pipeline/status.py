"""`status`: what a cache or a store holds, for which deployments, and what is missing."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dgprecompile.cache.artifacts import Artifact, examine
from dgprecompile.cache.files import size_of
from dgprecompile.cache.holdings import Holdings
from dgprecompile.cache.inventories import Inventory
from dgprecompile.cache.learned import LEARNED, Learned
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS, Manifest, sources_of
from dgprecompile.cache.outcomes import Outcome, set_by_command
from dgprecompile.cache.records import NewerFormatError
from dgprecompile.cache.store import Store, Upload
from dgprecompile.cache.tables import TABLES, describe
from dgprecompile.cache.transports import Stored
from dgprecompile.core.errors import SetupError
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.switches import plugin_is_on
from dgprecompile.core.variables import server_variables
from dgprecompile.pipeline import tables
from dgprecompile.pipeline.folders import caches_elsewhere
from dgprecompile.pipeline.survey import Survey, differences
from dgprecompile.pipeline.targets import reasons_to_miss


class Status:
    """The status of a cache. It changes no file."""

    def __init__(self, cache: Cache, engine: str) -> None:
        self._cache, self._engine, self._held = cache, engine, Holdings(cache)
        self.manifests, self._outcomes = self._held.each(Manifest), self._held.each(Outcome)
        claimed = sources_of(self.manifests)
        claimed |= {entry: sha for found in cache.kept(LEARNED) for entry, sha in found.entries.items()}
        self._unclaimed = [entry for entry in cache.reachable_names() if entry not in claimed]
        self.health = {entry: examine(cache.locate(entry)) for entry in self._unclaimed} | cache.inspect(claimed)
        self._inventories = [(inventory, differences(inventory)) for inventory in self._held.each(Inventory)]
        others = Survey.of(inventory.moved_to(inventory.roots) for inventory, why in self._inventories if not why)
        self.others = others if plugin_is_on(server_variables({})) else others.as_it_lies()

    def report(self) -> tuple[dict[str, Any], bool]:
        """The keys of `status --json`, and whether the cache is whole and can be hit."""
        cache, held, states = self._cache, self._held, [health.state for health in self.health.values()]
        counts = {state: states.count(state) for state in ("missing", "corrupt")}
        counts = {"kernels": len(states) - sum(counts.values()), **counts}
        bakes = list(map(self._describe, self.manifests))
        failed = [f"{found} (recorded in {path})" for path, found in held.records.items() if _has_failed(found)]
        failed += [*self.others.failures, *self.others.problems]
        if not (self.health or bakes or self._inventories):
            failed.append(f"{cache.root} {'holds no kernels' if cache.root.is_dir() else 'does not exist'}")
        elif bakes and all(bake["differences"] for bake in bakes):
            failed.append("nothing in this cache will be hit here")
        elif self._inventories and not self.others.inventories:
            failed.append(f"the other JITs will hit nothing here ({self._inventories[0][1][0]})")
        failed += [
            f"{entry}: {health.reason or 'missing'}" for entry, health in self.health.items() if not health.usable
        ]
        # A later release may share the cache.
        later = [p for p, why in held.unusable.items() if isinstance(why, NewerFormatError) and _lists_entries(p)]
        sizes = {found: size_of(found.folder) for found in held.everything()}
        return {
            "cache_dir": cache.root,
            **counts,
            "unclaimed": len(self._unclaimed),
            "damaged_manifests": sum(map(_lists_entries, held.unusable)) - len(later),
            "bytes": sum(sizes.values()),
            "bakes": bakes,
            "inventories": [
                _sized(found, why, held, sizes) for found, why in self._inventories if type(found) is Inventory
            ],
            "learned": [_sized(found, why, held, sizes) for found, why in self._inventories if type(found) is Learned],
            "tables": list(map(describe, cache.kept(TABLES))),
            # A damaged table does not fail the cache: it costs one tuning.
            "damaged_tables": [
                f"{path} {why}" for path, why in cache.files(TABLES).items() if isinstance(why, Exception)
            ],
            "problems": [*failed, *(f"{path} {problem}" for path, problem in held.unusable.items())],
            "elsewhere": [] if counts["kernels"] else caches_elsewhere(cache),
            "partial": [str(outcome) for outcome in self._outcomes if outcome.state == "partial"],
            "jits": {"deep_gemm": counts, **self.others.counts()},
        }, not failed and len(held.unusable) == len(later)

    def _describe(self, manifest: Manifest) -> dict[str, Any]:
        own = [o.state for o in self._outcomes if (o.manifest, o.deployment) == (manifest.key, manifest.deployment)]
        try:
            theirs = set_by_command(self._outcomes, manifest.deployment)
            reasons, unchecked = reasons_to_miss(self._engine, manifest.fingerprint, theirs), None
        except SetupError as error:
            reasons, unchecked = [], str(error).partition(". ")[0]
        states = [self.health[entry].state for entry in manifest.sources]
        return {
            "deployment": manifest.deployment,
            "engine": manifest.engine,
            "state": "failed" if "failed" in own else next(iter(own), None),
            "environment": asdict(manifest.fingerprint),
            "differences": reasons,
            "unchecked": unchecked,
            "withheld": list(manifest.withheld),
            "kernels": len(states),
            "missing": states.count("missing"),
            "corrupt": states.count("corrupt"),
            "shapes": [each.to_json() for each in manifest.maps],
        }


def _sized(found: Inventory, why: list[str], held: Holdings, sizes: Mapping[Artifact, int]) -> dict[str, Any]:
    counts = {"kernels": len(own := held.needs(found)), "bytes": sum(sizes[artifact] for artifact in own)}
    return {"deployment": found.deployment, "engine": found.engine, "differences": why, **counts}


def _has_failed(record: object) -> bool:
    return isinstance(record, Outcome) and record.state == "failed"


def _lists_entries(path: Path) -> bool:
    return path.parent.name == MANIFESTS.folder


def of_store(store: Store) -> tuple[dict[str, Any], bool]:
    """The keys of `status --remote --json`, and whether the store is whole. It downloads only the records."""
    (uploads, unusable), stored = store.uploads(), store.listing()
    alike: dict[tuple[str, ...], list[Upload]] = {}
    for upload in uploads.values():
        key = (upload.deployment, upload.engine, upload.fingerprint.key, upload.build, digest(upload.packages))
        alike.setdefault(key, []).append(upload)
    deployments = [_describe_uploads(alike[key], stored) for key in sorted(alike)]
    older = sum(found.size for found in store.remote.list("v1").values())
    problems = [f"the record {name} {problem}" for name, problem in unusable.items()]
    problems += [
        f"{each['deployment']} lacks {each['missing']} of its objects" for each in deployments if each["missing"]
    ]
    problems += [] if stored or older else ["it holds nothing"]
    total = {"objects": len(stored), "bytes": sum(found.size for found in stored.values()), "format_1_bytes": older}
    tuned = tables.stored(store, names := tables.names_in(stored))
    held = {"deployments": deployments, "tables": list(map(describe, tuned.values()))}
    damaged = [f"{name} cannot be read" for name in sorted(names - tuned.keys())]
    return {"remote": str(store.remote), **total, **held, "damaged_tables": damaged, "problems": problems}, not problems


def _describe_uploads(uploads: list[Upload], stored: Mapping[str, Stored]) -> dict[str, Any]:
    """Describe one deployment on one stack. It has several records if it was baked for other Ms or flags too."""
    first, needed = uploads[0], {name for upload in uploads for name in upload.objects}
    return {
        "deployment": first.deployment,
        "engine": first.engine,
        "environment": asdict(first.fingerprint),
        "build": first.build,
        "packages": first.packages,
        "kernels": sum(name.startswith("entries/") for name in needed),
        "other_kernels": sum(name.startswith("artifacts/") for name in needed),
        "missing": len(needed - stored.keys()),
        "bytes": sum(stored[name].size for name in needed & stored.keys()),
    }
