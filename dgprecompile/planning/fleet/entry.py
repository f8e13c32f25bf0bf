"""One deployment as a file gives it, and checked access to the values of such a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.text_files import MAX_BYTES, MAX_VALUES, too_large
from dgprecompile.engines.shell import UNKNOWN_VALUE

Table = dict[Any, Any]


class Placement(NamedTuple):
    """The GPUs that a pod may be scheduled on."""

    gpus: tuple[Gpu, ...] = ()
    others: bool = True  # it may also get one that is not listed, which --gpu then names
    unknown: str = ""  # what the pod says of those others, if it chooses them in a way that is not known here


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str  # its place in the file, for messages
    name: str = ""
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # keywords of `plan_each`
    engine: str | None = None  # if the entry itself says which
    unknown: tuple[str, ...] = ()
    placement: Placement = Placement()
    lacks_image: bool = False  # as a container in a patch may
    skipped: str = ""  # why it is no server
    unreadable: str = ""  # why there can be no plan, though it may be a server


class Budget:
    """Bounds what references expand to, since a small file may use one large object many times."""

    def __init__(self) -> None:
        self.values = self.characters = 0

    def spend(self, values: int, characters: int = 0) -> None:
        self.values, self.characters = self.values + values, self.characters + characters
        if self.values > MAX_VALUES or self.characters > 2 * MAX_BYTES:
            raise too_large("the input")


@contextmanager
def located(path: Path, label: str) -> Iterator[None]:
    """Put the file and the entry's label in front of any error's message."""
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{path}, {label}: {error}") from None


def raise_if_past_limit(error: InputError) -> None:
    """Raise the error again if it is about a size limit: reaching one takes seconds, so the first ends the reading."""
    if "the limit of" in str(error):
        raise error


def is_elsewhere(model: str) -> bool:
    """Whether only the server can read this model: it is a path on its own disk, a URL or an unknown value."""
    is_place = model.startswith(("/", ".", "~")) or "://" in model or UNKNOWN_VALUE.search(model)
    return bool(is_place) and not os.path.exists(os.path.expanduser(model))


def table_at(node: Any, *keys: str) -> Table:
    """The mapping under these keys, which is empty if one of them is absent."""
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
        if not isinstance(node, dict | None):
            raise InputError(f"`{key}` is not a mapping; expected keys with their values. Check its indentation.")
    return node if isinstance(node, dict) else {}


def list_at(node: Table, key: str) -> list[Any]:
    value = node.get(key)
    if not isinstance(value, list | None):
        raise InputError(f"`{key}` is not a list; expected one. Start each item with a hyphen.")
    return value or []


def tables_at(node: Table, key: str) -> list[Table]:
    items = [item for item in list_at(node, key) if item is not None]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"an item of `{key}` is not a mapping; expected keys with their values.")
    return items


def text_of(value: Any, key: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise InputError(f"`{key}` holds a {type(value).__name__}; expected text. Put it in quotes.")
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def text_at(node: Table, key: str) -> str:
    return text_of(node.get(key), key)


def is_on(node: Table, key: str) -> bool:
    return text_at(node, key).lower() in ("true", "yes", "on", "y")


def merged(base: Any, own: Any) -> Any:
    """`own` over `base`, as a strategic merge patch: lists of named items merge by name, and other lists replace."""
    if isinstance(base, dict) and isinstance(own, dict):
        return base | {key: merged(base.get(key), value) for key, value in own.items()}
    both = [*base, *own] if isinstance(base, list) and isinstance(own, list) else []
    if both and all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in both):
        return list(merged(*({item["name"]: item for item in items} for items in (base, own))).values())
    return base if own is None else own
