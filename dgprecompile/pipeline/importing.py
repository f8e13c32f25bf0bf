"""Publishes an archive's contents, if they can be hit here."""

import logging
from typing import NamedTuple

from dgprecompile.cache.archive import Contents
from dgprecompile.cache.store import Cache
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import SetupError
from dgprecompile.pipeline.targets import reasons_to_miss

log = logging.getLogger(__name__)


class Imported(NamedTuple):
    kernels: int
    imported: int
    cached: int
    manifests: int


def check_compatible(contents: Contents, name: str) -> None:
    """Any GPU is fine, since one cache serves several. A stage that only unpacks may lack the tools to compare."""
    if not contents.manifests:
        log.warning("%s has no manifest, so nothing says which DeepGEMM and nvcc it is for", name)
        return
    try:
        nearest = min((reasons_to_miss(None, manifest.fingerprint) for manifest in contents.manifests), key=len)
    except SetupError as error:
        cause = str(error).partition(". ")[0]
        log.warning("%s is not checked against DeepGEMM and nvcc (%s); run `verify` where they are", name, cause)
        return
    if nearest:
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
        for rehearsal in (rehearsal for contents in archives for rehearsal in contents.rehearsals):
            writer.keep(rehearsal)
        for manifest in manifests.values():
            writer.save(manifest)
    return Imported(len(kernels), imported, len(kernels) - imported, len(manifests))
