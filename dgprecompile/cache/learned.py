"""Lists what a deployment's live servers have compiled or tuned, beyond what its rehearsal showed.

It has the key of the deployment's inventory, and never stands in for that. A record is named for its contents, so
servers that share a cache never write one file.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.records import Kind
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.kernels import ENTRY_NAME


@dataclass(frozen=True)
class Learned(Inventory):
    entries: dict[str, str] = field(default_factory=dict)  # DeepGEMM's, each with the digest of its source

    @property
    def items(self) -> set[tuple[str, str]]:
        """The JIT and the key of each artifact."""
        others = {(jit, key) for jit, listing in self.jits.items() for key in listing.keys}
        return others | {("deep_gemm", entry) for entry in self.entries}


def _load(body: dict[str, Any]) -> Learned:
    entries = {**body["entries"]}
    if not all(ENTRY_NAME.fullmatch(name) and re.fullmatch("[0-9a-f]{64}", sha) for name, sha in entries.items()):
        raise ValueError
    return Learned(**vars(INVENTORIES.load(body)), entries=entries)


LEARNED = Kind[Learned](
    "record of what servers learned",
    "learned",
    1,
    "[0-9a-f]{32}-[0-9a-f]{8}",
    lambda record: f"{record.key}-{digest([record.deployment, sorted(record.items)])[:8]}",
    _load,
)

INVENTORY_KINDS: tuple[Kind[Any], ...] = (INVENTORIES, LEARNED)  # each lists artifacts of the other JITs
