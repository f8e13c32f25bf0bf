"""Encodes and decodes our records: JSON files with a format number and a checksum."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from dgprecompile.core.fingerprint import digest

R = TypeVar("R")


class NewerFormatError(ValueError):
    """A later release wrote the record."""


@dataclass(eq=False, repr=False)
class Kind(Generic[R]):
    """One kind of record."""

    title: str
    folder: str
    format: int
    pattern: str  # of its files' names, without `.json`
    name_of: Callable[[R], str]
    load: Callable[[dict[str, Any]], R]  # of this format or any earlier one
    dump: Callable[[Any], Mapping[str, Any]] = asdict
    # Whether a new record replaces another file that has its `key`, and that may be damaged.
    replaces: Callable[[R, R | Exception], bool] | None = None
    home: Callable[[], Path] | None = None  # its folder, if all of a user's caches share one

    def file_name(self, record: R) -> str:
        return f"{self.name_of(record)}.json"

    def is_file_name(self, name: str) -> bool:
        return re.fullmatch(rf"({self.pattern})\.json", name) is not None

    def encode(self, record: R) -> bytes:
        """A record as JSON with a checksum. It holds no time and no host, so the same bake gives the same bytes."""
        body = {"format": self.format, **self.dump(record)}
        return json.dumps({**body, "sha256": digest(body)}, sort_keys=True, indent=1).encode() + b"\n"

    @lru_cache(16)  # noqa: B019  # a bake reads a file several times, and the kinds last as long as the process
    def decode(self, data: bytes) -> R:
        """Check and parse a record. Raises ValueError, with a phrase that says what is wrong."""
        try:
            body = json.loads(data)
            checksum, version = body.pop("sha256", None), body.pop("format")
            # If the checksum fits one of our formats, then only the number is damaged.
            if version > self.format and all(checksum != digest(body | {"format": n + 1}) for n in range(self.format)):
                raise NewerFormatError(f"has format {version}, and this release reads {self.format}: upgrade")
            is_intact = checksum == digest(body | {"format": version})
            if is_intact and self.is_file_name(self.file_name(record := self.load(body))):
                return record
        except NewerFormatError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise ValueError("is damaged")


def per_deployment(title: str, folder: str, format: int, key_pattern: str, **codec: Any) -> Kind[Any]:
    """A kind that gives each deployment its own file under a key, so that retiring one leaves the others."""
    return Kind[Any](
        title,
        folder,
        format,
        key_pattern + "(-[0-9a-f]{8})?",
        lambda record: f"{record.key}-{digest(record.deployment)[:8]}",
        replaces=lambda new, old: isinstance(old, Exception) or old.deployment == new.deployment,
        **codec,
    )


def require_text(*values: object) -> None:
    """Raise TypeError unless all are strings. A checksum shows that nothing changed, not that the writer made sense."""
    if not all(isinstance(value, str) for value in values):
        raise TypeError
