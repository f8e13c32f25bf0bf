"""Encodes and decodes our records: JSON files with a format number and a checksum."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
    dump: Callable[[R], Mapping[str, Any]]
    load: Callable[[dict[str, Any]], R]  # of this format or any earlier one
    # The record replaces some of those whose names start with the same key, or that are damaged.
    replaces: Callable[[R, R | Exception], bool] = lambda new, old: False
    key_of: Callable[[R], str] | None = None

    def file_name(self, record: R) -> str:
        return f"{self.name_of(record)}.json"

    def is_file_name(self, name: str) -> bool:
        return re.fullmatch(rf"({self.pattern})\.json", name) is not None

    def encode(self, record: R) -> bytes:
        """A record as JSON with a checksum. It holds no time and no host, so the same bake gives the same bytes."""
        body = {"format": self.format, **self.dump(record)}
        return json.dumps({**body, "sha256": digest(body)}, sort_keys=True, indent=1).encode() + b"\n"

    def decode(self, data: bytes) -> R:
        """Check and parse a record. Raises ValueError, with a phrase that says what is wrong."""
        try:
            body = json.loads(data)
            checksum, version = body.pop("sha256", None), body["format"]
            # If the checksum fits one of our formats, then only the number is damaged.
            if version > self.format and all(checksum != digest(body | {"format": n + 1}) for n in range(self.format)):
                raise NewerFormatError(f"has format {version}, and this release reads {self.format}: upgrade")
            if checksum == digest(body) and self.is_file_name(self.file_name(record := self.load(body))):
                return record
        except NewerFormatError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise ValueError("is damaged")


def require_text(*values: object) -> None:
    """Raise TypeError unless all are strings. A checksum shows that nothing changed, not that the writer made sense."""
    if not all(isinstance(value, str) for value in values):
        raise TypeError
