"""The record of a tuned collective. symm_guard defines it, and keeps it in a folder of its own."""

from typing import Any

from dgprecompile.cache.records import Kind
from symm_guard import tables
from symm_guard.tables import Table

TABLES = Kind[Table](
    "tuning table",
    "tables",
    tables.FORMAT,
    "[a-z]+-[0-9a-f]{16}",
    lambda table: table.name,
    Table.from_json,
    Table.to_json,
    home=tables.default_folder,
)


def describe(table: Table) -> dict[str, Any]:
    """A table as `status --json` shows it."""
    shown = ("collective", "gpu", "ranks", "nodes", "dtype", "versions")
    return {"name": table.name, **{name: table.key[name] for name in shown}, "shared_gpu": table.shared_gpu}
