"""`prune --remote`: deletes the records of retired deployments, and then the objects that no other record lists."""

import time
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from dgprecompile.cache.index import Pointer
from dgprecompile.cache.prune import Leftover
from dgprecompile.cache.records import NewerFormatError
from dgprecompile.cache.store import PRUNE_SECONDS, Store, Upload
from dgprecompile.core.errors import BakeError, InputError
from dgprecompile.core.warmup import MSet
from dgprecompile.pipeline.retirement import Deployed, Retirement
from dgprecompile.pipeline.sharing import stored_inventory


def prune_store(store: Store, retirement: Retirement, hours: float, dry_run: bool) -> tuple[list[Leftover], int]:
    """Prune a store. Returns what was removed, or would be, and how many objects stay only because they are recent."""
    if dry_run:
        return _spare(store, retirement, hours)
    store.listing("pruning")  # a mistyped folder is not made
    if not store.remote.may_write:
        raise InputError(f"DGPRECOMPILE_REMOTE_READ_ONLY is set, so {store.remote} is not pruned. Unset it.")
    with store.pruning() as delete:
        spare, recent = _spare(store, retirement, hours)
        names = [str(leftover.path) for leftover in spare]
        for records in (True, False):  # first, so that none is left that promises what has gone
            store.each(delete, [name for name in names if name.startswith("deployments/") == records])
    return spare, recent


def _spare(store: Store, retirement: Retirement, hours: float) -> tuple[list[Leftover], int]:
    # In this order: whoever wrote an object that we see had written its record before.
    stored, (uploads, unusable) = store.listing(), store.uploads()
    retired = _retired(retirement, uploads, unusable)
    ages = {name: time.time() - found.time for name, found in stored.items()}
    # A mark, or a file on its way into a folder, is in use however young the user lets things go.
    in_use = {name for name in stored if name.startswith("pruning/") or "/." in name}
    in_use = {name for name in in_use if ages[name] < PRUNE_SECONDS}
    recent = {name for name in (*stored, *uploads) if ages.get(name, 0) < hours * 3600 or name not in stored}
    recent |= _needed(store, {name: uploads[name] for name in retired.keys() & uploads.keys() & recent})
    needed = _needed(store, {name: upload for name, upload in uploads.items() if name not in retired})
    unneeded = {name for name in stored.keys() - needed - in_use if not name.startswith("index/")}
    spare = {name: retired.get(name, "no deployment needs it") for name in unneeded - recent}
    if spare:
        pointers = [name for name in stored.keys() - recent - in_use if name.startswith("index/")]
        dangling = store.each(partial(_dangles, store, stored.keys() - spare.keys()), pointers)
        spare |= {name: "its entry has gone" for name, gone in zip(pointers, dangling, strict=True) if gone}
    if store.remote.failure:  # what could not be read may have listed any of them
        raise store.remote.error()
    leftovers = [Leftover(Path(name), why, stored[name].size) for name, why in sorted(spare.items())]
    return leftovers, len(unneeded & recent)


def _retired(
    retirement: Retirement, uploads: Mapping[str, Upload], unusable: Mapping[str, ValueError]
) -> dict[str, str]:
    retirement.require_names([*(upload.deployment for upload in uploads.values()), *unusable])
    for name, problem in unusable.items():
        if name not in retirement.names:
            remedy = f" Bake its deployment again, or give --retire {name} if its kernels may go."
            remedy *= not isinstance(problem, NewerFormatError)
            raise BakeError(f"cannot tell which kernels are needed: the record {name} {problem}.{remedy}")
    chosen = retirement.choose({name: _deployed(upload) for name, upload in uploads.items()})
    return chosen | dict.fromkeys(unusable, "a record that cannot be read is retired")


def _deployed(upload: Upload) -> Deployed:
    return Deployed(
        upload.deployment,
        upload.engine,
        upload.fingerprint,
        {shape: MSet.parse(ms) for shape, ms in upload.shapes.items()},
        bool(upload.packages),
        upload.build,
        upload.packages,
        [name.removeprefix("jits/") for name in upload.objects if name.startswith("jits/")],
    )


def _needed(store: Store, uploads: Mapping[str, Upload]) -> set[str]:
    """The records and their objects. Another bake may since have replaced an inventory by one of its own artifacts."""
    names = {name for record, upload in uploads.items() for name in (record, *upload.objects)}
    inventories = store.each(partial(stored_inventory, store), [name for name in names if name.startswith("jits/")])
    return names | {name for found in inventories if found for name, _ in found.objects.values()}


def _dangles(store: Store, left: Collection[str], name: str) -> bool:
    found = store.read(name, lambda file: Pointer.from_bytes(name.partition("/")[2], file.read_bytes()), older=None)
    return found is None or f"entries/{found.entry}.{found.build}" not in left
