"""The one place where users' text files are read, however their editor saved them."""

import json
import os
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError

MAX_BYTES = 16 << 20
MAX_DEPTH = 64


def read_text(path: Path, expected: str, limit: int = MAX_BYTES) -> str:
    """`expected` names what the file should be, for messages."""
    try:
        with path.open("rb") as stream:
            data = stream.read(limit + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}. Give the path of {expected}.") from None
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {limit >> 20} MiB; expected {expected}. Check the path.")
    text = data.decode(json.detect_encoding(data), "replace")
    text = text.lstrip("\ufeff").rstrip("\ufffd").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty; expected {expected}. Download or write it again.")
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer; expected {expected}. Run `git lfs pull` in its repository.")
    return text


def parse_json(text: str, origin: str) -> dict[str, Any]:
    too_deep = f"{origin} nests deeper than the limit of {MAX_DEPTH} levels; check that it is the right one."
    try:
        data = json.loads(text)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{origin} is cut off or is not valid JSON: {error}. Correct it, or get it again.") from None
    if not isinstance(data, dict):
        raise InputError(f"{origin} holds a JSON {type(data).__name__}; expected an object, in braces.")
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        items = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise InputError(too_deep)
    return data


def parse_json_or_file(value: str, flag: str) -> dict[str, Any]:
    if os.path.isfile(value):
        return parse_json(read_text(Path(value), f"the JSON for {flag}"), value)
    return parse_json(value, f"the value of {flag}")
