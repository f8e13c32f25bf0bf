"""An inventory lists the artifacts that one deployment needs from the other JITs, as a manifest does for DeepGEMM."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from dgprecompile.cache.artifacts import INNER_PATH, OURS, Artifact
from dgprecompile.cache.records import Kind, per_deployment, require_text
from dgprecompile.cache.roots import roots_for
from dgprecompile.engines import ENGINES
from dgprecompile.jits import OTHER_JITS

_I = TypeVar("_I", bound="Inventory")


@dataclass(frozen=True)
class Listing:
    """One JIT's part of an inventory."""

    folder: str | None = None  # its cache, in the bake
    keys: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    skipped: str | None = None
    set_by_command: bool = False  # the server's own command chose that folder


@dataclass(frozen=True)
class Inventory:
    key: str
    engine: str
    deployment: str
    jits: dict[str, Listing]
    installed: dict[str, str] = field(default_factory=dict)  # the versions of all that the JITs' keys depend on
    objects: dict[str, Any] = field(default_factory=dict)  # in a store: each artifact's object, and its size
    inputs: dict[str, str] = field(default_factory=dict)  # what the key is a digest of; not known before format 3

    @property
    def roots(self) -> dict[str, Path]:
        """The caches that its server would read, if it were started from here."""
        pinned = {jit: Path(own.folder) for jit, own in self.jits.items() if own.set_by_command and own.folder}
        return roots_for(ENGINES[self.engine], os.environ) | pinned

    def artifacts(self, roots: Mapping[str, Path] | None = None) -> list[Artifact]:
        roots = roots or self.roots
        return [Artifact(jit, roots[jit], key) for jit, listing in self.jits.items() for key in listing.keys]

    def moved_to(self: _I, roots: Mapping[str, Path]) -> _I:
        """A copy that names other caches. Only this user's own variables and commands choose a folder to write to."""
        usual = roots_for(ENGINES[self.engine], os.environ)
        jits = {
            jit: replace(own, folder=str(roots.get(jit, "")) or None, set_by_command=roots.get(jit) != usual.get(jit))
            for jit, own in self.jits.items()
        }
        return replace(self, jits=jits, objects={})


def _load(body: dict[str, Any]) -> Inventory:
    # Format 1 calls the keys `units`.
    jits = {
        jit: Listing(**{"keys" if name == "units" else name: value for name, value in listing.items()})
        for jit, listing in body["jits"].items()
    }
    installed, objects, inputs = ({**body.get(name, {})} for name in ("installed", "objects", "inputs"))
    found = Inventory(body["key"], body["engine"], body["deployment"], jits, installed, objects, inputs)
    require_text(found.deployment, *found.installed.values(), *found.inputs.values())
    for jit, listing in jits.items():
        for name, size in (found.objects[f"{jit}/{key}"] for key in listing.keys if found.objects):
            if not re.fullmatch("artifacts/[0-9a-f]{40}", name) or not 0 <= size < 1 << 31:
                raise ValueError
        require_text(listing.folder or "", listing.skipped or "", *listing.not_covered, *listing.failed)
        inside = all(INNER_PATH.fullmatch(key) and key.split("/")[0] != OURS for key in listing.keys)
        if found.engine not in ENGINES or not inside or (listing.keys and jit not in OTHER_JITS):
            raise ValueError
    return found


INVENTORIES: Kind[Inventory] = per_deployment("inventory", "jits", 3, "[0-9a-f]{32}", load=_load)
