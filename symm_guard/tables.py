"""Tuning tables, and their files. It needs no torch."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def default_folder() -> Path:
    root = os.environ.get("DGPRECOMPILE_CACHE_ROOT") or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(root)), "symm_guard")


def name_for(key: Mapping[str, Any]) -> str:
    return f"{key['collective']}-{_digest([FORMAT, key])[:16]}"


class Row(NamedTuple):
    """The winner for messages of up to `size` bytes. An engine's own tuner does not time plain NCCL."""

    size: int
    winner: str
    time_us: float
    plain_us: float | None = None

    @property
    def gain(self) -> float | None:
        """Plain NCCL's time over the winner's."""
        return self.plain_us and self.plain_us / self.time_us


@dataclass(frozen=True)
class Table:
    key: dict[str, Any]  # all that decides the winners
    rows: tuple[Row, ...]

    @property
    def name(self) -> str:
        return name_for(self.key)

    @property
    def checksum(self) -> str:
        return _digest({"format": FORMAT, **self.to_json()})

    @property
    def shared_gpu(self) -> bool:
        """Whether the ranks shared a GPU. The times are then that GPU's time slices, and say nothing elsewhere."""
        return bool(self.key["shared_gpu"])

    def to_json(self) -> dict[str, Any]:
        return {"key": self.key, "table": [row._asdict() for row in self.rows]}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Table:
        """Raises ValueError, LookupError or TypeError unless it has a table's shape."""
        table = cls(body["key"], tuple(Row(**row) for row in body["table"]))
        key = table.key
        if not (
            all(type(row.size) is int and row.winner in key["candidates"] and row.time_us > 0 for row in table.rows)
            and {"collective", "gpu", "ranks", "nodes", "dtype", "shared_gpu"} <= key.keys()
            and isinstance(key["versions"], dict)
        ):
            raise ValueError
        return table


def load(folder: Path, key: Mapping[str, Any]) -> Table | None:
    """The table for this key. None if it is absent or damaged."""
    try:
        body = json.loads((folder / f"{name_for(key)}.json").read_bytes())
        table = Table.from_json(body)
        return table if (body["format"], body["sha256"], table.key) == (FORMAT, table.checksum, key) else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def save(folder: Path, table: Table) -> None:
    """Write a table in one rename, so that ranks may share a folder. Raises OSError."""
    body = {"format": FORMAT, **table.to_json(), "sha256": table.checksum}
    folder.mkdir(parents=True, exist_ok=True)
    staged = folder / f".{uuid.uuid4().hex}"
    try:
        staged.write_text(json.dumps(body, sort_keys=True, indent=1) + "\n")
        staged.replace(folder / f"{table.name}.json")
    finally:
        staged.unlink(missing_ok=True)
