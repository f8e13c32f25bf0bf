"""Says what differs between a rehearsal that is not kept and the nearest one that is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from dgprecompile.cache.inventories import INVENTORIES, Inventory
from dgprecompile.cache.local import Cache
from dgprecompile.core.errors import SetupError
from dgprecompile.core.fingerprint import NVCC_FLAGS
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.pipeline.sharing import stored_inventory
from dgprecompile.rehearsal.request import COMPILER, MODEL, NVCC

if TYPE_CHECKING:
    from dgprecompile.cache.store import Store

_R = TypeVar("_R", Rehearsal, Inventory)

_MOST_FETCHED = 16
_EARLIER = "an earlier dgprecompile made it, with less traffic. The next bake rehearses again, and reuses its kernels."


def nearest(inputs: Mapping[str, str], records: Iterable[_R]) -> _R | None:
    """One for the same model goes first, and then one whose inputs are not known."""

    def distance(record: _R) -> tuple[int, int]:
        rank = 1 if not record.inputs else 0 if record.inputs.get(MODEL) == inputs[MODEL] else 2
        return rank, len(differences(inputs, record))

    return min(records, key=distance, default=None)


def differences(inputs: Mapping[str, str], record: Rehearsal | Inventory) -> list[str]:
    if not (baked := record.inputs):
        return [_EARLIER]
    return [
        f"{name}: {inputs.get(name, 'none')} here, {baked.get(name, 'none')} in the bake"
        for name in {**inputs, **baked}
        if inputs.get(name) != baked.get(name)
    ]


def is_same_build(inputs: Mapping[str, str], record: Inventory) -> bool:
    """Whether a bake was for the same GPU and compilers. The JITs' own keys do not hold all of those."""
    return all(inputs.get(name) == record.inputs.get(name) for name in ("GPU", NVCC, COMPILER, *NVCC_FLAGS))


def nearest_inventory(cache: Cache, plan: Plan, inputs: Mapping[str, str], store: Store | None) -> Inventory | None:
    kept = [found for found in cache.kept(INVENTORIES) if found.engine == plan.engine]
    return nearest(inputs, [*kept, *_stored_inventories(store, plan)])


def _stored_inventories(store: Store | None, plan: Plan) -> list[Inventory]:
    """Some of a store's inventories for the plan's engine, those of its own name and GPU first."""
    with suppress(SetupError):  # whoever needs the store has said so
        # A store that is new, or that this user cannot list, is no failure.
        if store and store.remote.readable and store.names_in("deployments"):
            uploads = [upload for upload in store.uploads()[0].values() if upload.engine == plan.engine]
            uploads.sort(key=lambda upload: (upload.deployment != plan.title, upload.fingerprint.gpu != plan.gpu.spec))
            names = dict.fromkeys(name for upload in uploads for name in upload.objects if name.startswith("jits/"))
            return list(filter(None, store.each(lambda name: stored_inventory(store, name), [*names][:_MOST_FETCHED])))
    return []
