"""Moves tuning tables between this machine and the store. One from ranks that shared a GPU never leaves."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from dgprecompile.cache.archive import Contents
from dgprecompile.cache.files import write_whole
from dgprecompile.cache.local import Cache
from dgprecompile.cache.store import Store
from dgprecompile.cache.tables import TABLES
from dgprecompile.core.errors import SetupError
from symm_guard.tables import Table, default_folder, load, name_for

log = logging.getLogger(__name__)

_PREFIX = f"{TABLES.folder}/"


def find(key: Mapping[str, Any], store: Store | None) -> Table | None:
    """The table for a key: this machine's, or else the store's, which is then kept here."""
    table = load(default_folder(), key)
    if table is None and store and not key["shared_gpu"] and (table := _fetch(store, name_for(key))):
        _save(table)
    return table


def keep(table: Table, store: Store | None) -> None:
    """Save a table that has just been tuned. It replaces the store's, which may be why it had to be."""
    _save(table)
    if store:
        _upload(store, table)


def exchange(cache: Cache, store: Store) -> None:
    """Upload the tables that the store lacks, and fetch all the others: a bake has no GPUs to tell which it needs."""
    ours = {table.name: table for table in cache.kept(TABLES)}
    for name, table in ours.items():
        if store.remote.may_write and not table.shared_gpu and not _fetch(store, name):
            _upload(store, table)
    if not store.remote.failure:
        for fetched in stored(store, names_in(store.names_in(TABLES.folder)) - ours.keys()).values():
            _save(fetched)


def names_in(objects: Iterable[str]) -> set[str]:
    """The tables in a store's listing."""
    names = (name.removeprefix(_PREFIX) for name in objects if name.startswith(_PREFIX))
    return {name for name in names if TABLES.is_file_name(f"{name}.json")}


def stored(store: Store, names: set[str]) -> dict[str, Table]:
    """Those of these tables that can be read."""
    return {table.name: table for table in store.each(lambda name: _fetch(store, name), sorted(names)) if table}


def _fetch(store: Store, name: str) -> Table | None:
    def take(contents: Contents) -> Table:
        [table] = (found for found in contents.of(TABLES) if found.name == name)
        return table

    return store.fetch(_PREFIX + name, take, older=None)


def _upload(store: Store, table: Table) -> None:
    if store.remote.may_write and not table.shared_gpu:
        store.write(_PREFIX + table.name, lambda: Contents(records=[(TABLES, table)]))


def _save(table: Table) -> None:
    try:
        write_whole(default_folder() / TABLES.file_name(table), TABLES.encode(table))
    except SetupError as error:
        log.warning("the tuning table %s is not kept on this machine: %s", table.name, error)
