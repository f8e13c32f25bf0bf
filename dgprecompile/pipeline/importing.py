"""Publishes an archive's contents, if they can be hit here."""

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

from dgprecompile.cache.archive import Contents
from dgprecompile.cache.files import explained
from dgprecompile.cache.outcomes import set_by_command
from dgprecompile.cache.store import Cache
from dgprecompile.cache.units import StoredUnit
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import SetupError
from dgprecompile.engines import ENGINES
from dgprecompile.jits import JITS
from dgprecompile.pipeline.folders import folders_of_other_jits
from dgprecompile.pipeline.targets import reasons_to_miss

log = logging.getLogger(__name__)


class Imported(NamedTuple):
    kernels: int
    imported: int
    cached: int
    manifests: int
    other_kernels: int
    other_imported: int


def check_compatible(contents: Contents, name: str) -> None:
    """Any GPU is fine, since one cache serves several. A stage that only unpacks may lack the tools to compare."""
    if not contents.manifests:
        log.warning("%s has no manifest, so nothing says which DeepGEMM and nvcc it is for", name)
        return
    try:
        each = [
            reasons_to_miss(None, m.fingerprint, set_by_command(contents.outcomes, m.deployment))
            for m in contents.manifests
        ]
    except SetupError as error:
        cause = str(error).partition(". ")[0]
        log.warning("%s is not checked against DeepGEMM and nvcc (%s); run `verify` where they are", name, cause)
        return
    if nearest := min(each, key=len):
        raise SetupError(
            f"{name} would not be hit here ({'; '.join(nearest)}). Nothing was imported. "
            "Bake it in the server's own environment, or pass --force if the cache is for another one."
        )


def publish(cache: Cache, archives: list[Contents]) -> Imported:
    """Manifests go last, as in a bake."""
    kernels = {entry: files for contents in archives for entry, files in contents.entries.items()}
    manifests = {manifest.file_name: manifest for contents in archives for manifest in contents.manifests}
    with Writer(cache) as writer:
        imported = sum(writer.publish(entry, files) for entry, files in kernels.items())
        others = {unit: new for contents in archives for unit, new in publish_units(writer, contents).items()}
        for rehearsal in (rehearsal for contents in archives for rehearsal in contents.rehearsals):
            writer.keep(rehearsal)
        for manifest in manifests.values():
            writer.save(manifest)
        for outcome in (outcome for contents in archives for outcome in contents.outcomes):
            writer.record(outcome)
    return Imported(len(kernels), imported, len(kernels) - imported, len(manifests), len(others), sum(others.values()))


def publish_units(
    writer: Writer, contents: Contents, folders: Mapping[str, str] | None = None
) -> dict[StoredUnit, bool]:
    """Into `folders`, or those that a server would read here. Gives whether each was new."""
    published: dict[StoredUnit, bool] = {}
    for baked in contents.inventories:
        here = baked.moved_to(folders or folders_of_other_jits(ENGINES[baked.engine], os.environ))
        for theirs, unit in zip(baked.units, here.units, strict=True):
            if unit not in published:
                with explained(unit.root):
                    published[unit] = unit.publish(contents.units[theirs], theirs.root)
                    if published[unit]:
                        writer.own(unit)
                    elif not unit.examine()[0].usable:  # the server's own
                        unit.seal(())
        writer.list_units(here)
    if missed := [unit for unit in published if JITS[unit.jit].would_rebuild(unit.folder)]:
        log.warning(
            "%s will build %d of these again, since its cache or its package had another path in the bake. "
            "Run `dgprecompile bake --all-jits` here to do that now.",
            *(missed[0].jit, len(missed)),
        )
    return published
