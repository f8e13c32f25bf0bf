"""`export` and `import`: move a cache's artifacts and records through an archive."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from dgprecompile.cache.archive import Contents, may_be_packed, roots_in
from dgprecompile.cache.artifacts import Artifact, examine
from dgprecompile.cache.holdings import Holdings
from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.learned import INVENTORY_KINDS
from dgprecompile.cache.local import RECORDS, Cache
from dgprecompile.cache.manifests import MANIFESTS, sources_of
from dgprecompile.cache.outcomes import OUTCOMES, set_by_command
from dgprecompile.cache.placing import make_room
from dgprecompile.cache.roots import roots_for
from dgprecompile.cache.tables import TABLES
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import BakeError, SetupError
from dgprecompile.engines import ENGINES
from dgprecompile.jits import JITS
from dgprecompile.pipeline.folders import caches_elsewhere
from dgprecompile.pipeline.survey import Survey, differences
from dgprecompile.pipeline.targets import reasons_to_miss

log = logging.getLogger(__name__)


def collect(cache: Cache, named: bool = True) -> Contents:
    """Every artifact and record, with the entries that DeepGEMM wrote itself. A damaged cache is refused."""
    held, contents = Holdings(cache), Contents()
    for path, problem in held.unusable.items():
        raise BakeError(f"{path} {problem}. Bake its deployment again, or run `dgprecompile prune`.")
    # An inventory of other packages is for folders that this machine does not know.
    stale = [found for found in held.each(Inventory) if differences(found) and not _is_whole(found)]
    contents.records = [(kind, record) for kind in RECORDS for record in cache.kept(kind) if record not in stale]
    contents.records = [(kind, found) for kind, found in contents.records if not (kind is TABLES and found.shared_gpu)]
    shipped = (found for kind in INVENTORY_KINDS for found in contents.of(kind))
    optional = held.needs(*stale).keys() - held.needs(*shipped).keys()
    for artifact, expected in held.everything().items():
        health = examine(artifact, expected)
        if artifact in optional or (health.state == "missing" and artifact.jit == "deep_gemm"):
            continue  # a shard rightly lacks the others' entries
        if not may_be_packed(artifact, health):
            state = f"is damaged: {health.reason}" if health.reason else "is missing"
            raise BakeError(f"{artifact.folder} {state}. Bake again to repair it.")
        contents.artifacts[artifact] = health
    # Tables alone will do, unless the kernels may have been looked for in the wrong place.
    if not (contents.artifacts or contents.of(MANIFESTS)) and (
        named or not contents.of(TABLES) or caches_elsewhere(cache)
    ):
        raise BakeError(f"{cache.root} holds no kernels. Bake first, or name the cache with --cache-dir.")
    return contents


def _is_whole(inventory: Inventory) -> bool:
    return all(examine(artifact).state == "sound" for artifact in inventory.artifacts())


def lacking(contents: Contents) -> int:
    """How many of the manifests' kernels are not there."""
    return len(sources_of(contents.of(MANIFESTS)).keys() - contents.entries)


def faults(contents: Contents) -> list[str]:
    """Why the contents are not what their bakes were asked for: one has failed, or a whole one has lost kernels."""
    outcomes, entries = contents.of(OUTCOMES), contents.entries
    found = [str(outcome).rstrip(".") for outcome in outcomes if outcome.state == "failed"]
    whole = {outcome.manifest for outcome in outcomes if outcome.shard[1] == 1 and outcome.state != "failed"}
    for manifest in contents.of(MANIFESTS):
        if manifest.key in whole and (lost := len(manifest.sources.keys() - entries)):
            found.append(f"the bake of {manifest.deployment} has lost {lost} of its kernels")
    return found


def check_compatible(contents: Contents, name: str, unpacked: Path) -> None:
    """Refuse an archive that would not be hit here.

    Any GPU is fine, since one cache serves several. A stage that only unpacks may lack the tools to compare.
    """
    manifests, inventories = contents.of(MANIFESTS), contents.of(INVENTORIES)
    if contents.artifacts and not manifests and not inventories:
        log.warning("%s has no manifest, so nothing says which DeepGEMM and nvcc it is for", name)
    try:
        outcomes = contents.of(OUTCOMES)
        each = [reasons_to_miss(None, m.fingerprint, set_by_command(outcomes, m.deployment)) for m in manifests]
    except SetupError as error:
        cause = str(error).partition(". ")[0]
        log.warning("%s is not checked against DeepGEMM and nvcc (%s); run `verify` where they are", name, cause)
        return
    others = [differences(found) or _missed(found, unpacked) for found in inventories]
    if nearest := min(each, key=len, default=[]) or min(others, key=len, default=[]):
        raise SetupError(
            f"{name} would not be hit here ({'; '.join(nearest[:5])}). Nothing was imported. "
            "Bake it in the server's own environment, or pass --force if the cache is for another one."
        )


def _missed(inventory: Inventory, unpacked: Path) -> list[str]:
    """Why an inventory of format 1 would be missed here. It does not name its packages, so its artifacts must tell."""
    artifacts = [] if inventory.installed else inventory.artifacts(roots_in(unpacked))
    return [f"{a.name}: {why}" for a in artifacts if (why := JITS[a.jit].why_missed(a.folder))][:1]


def publish(cache: Cache, archives: Sequence[tuple[Contents, Path]]) -> dict[str, int]:
    """Add archives, each with its unpacked folder, to the caches that a server would read here. Returns the counts."""
    new: dict[Artifact, bool] = {}
    records, inventories = [], []
    with Writer(cache) as writer:
        for contents, unpacked in archives:
            pairs = [(found, cache.own(found.name)) for found in contents.artifacts if found.jit == "deep_gemm"]
            for kind, record in contents.records:
                if isinstance(record, Inventory) and record.objects:  # from a store, which keeps its artifacts apart
                    continue
                if isinstance(record, Inventory):
                    inventories.append(record := record.moved_to(roots_for(ENGINES[record.engine], os.environ)))
                    pairs += zip(record.artifacts(roots_in(unpacked)), record.artifacts(), strict=True)
                records.append((kind, record))
            for source, target in pairs:
                new[target] = new.get(target) or writer.copy(source, contents.artifacts[source], target)
        for kind, record in sorted(records, key=lambda pair: RECORDS.index(pair[0])):  # last, as in a bake
            writer.save(kind, record)
    for engine in {found.engine for found in inventories}:
        make_room(engine, os.environ)
    for problem in Survey.of(found for found in inventories if not differences(found)).problems[:1]:
        log.warning("%s. Run `dgprecompile bake --all-jits` here.", problem)
    entries = [is_new for found, is_new in new.items() if found.jit == "deep_gemm"]
    others = [is_new for found, is_new in new.items() if found.jit != "deep_gemm"]
    manifests = {MANIFESTS.name_of(record) for kind, record in records if kind is MANIFESTS}
    counts = {"kernels": len(entries), "imported": sum(entries), "cached": entries.count(False)}
    counts["tables"] = len({record.name for kind, record in records if kind is TABLES})
    return counts | {"manifests": len(manifests), "other_kernels": len(others), "other_imported": sum(others)}
