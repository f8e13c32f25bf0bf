"""The one place where users' text files are read, however their editor saved them."""

from __future__ import annotations

import codecs
import json
import os
from pathlib import Path
from typing import Any

from dgprecompile.errors import InputError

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
    encoding = json.detect_encoding(data)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data)  # a cut-off character is left out
    except UnicodeDecodeError:
        if encoding != "utf-8" or b"\0" in data:
            raise InputError(f"{path} is not text; expected {expected}, in UTF-8 or UTF-16.") from None
        text = data.decode("latin-1")  # every name that matters is ASCII
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty; expected {expected}. Download or write it again.")
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer; expected {expected}. Run `git lfs pull` in its repository.")
    return text


def parse_json(text: str, origin: str) -> dict[str, Any]:
    too_deep = InputError(
        f"{origin} nests deeper than the limit of {MAX_DEPTH} levels; check that it is the right one."
    )
    try:
        data = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        stopped = error.pos >= len(text.rstrip()) or not text.rstrip().endswith("}")
        if stopped and text.lstrip().startswith("{") and error.msg != "Extra data":
            raise InputError(f"{origin} is cut off: its JSON stops at {where}. Download or write it again.") from None
        raise InputError(f"{origin} is not valid JSON: {error.msg} at {where}. Correct it there.") from None
    except ValueError:
        raise InputError(f"{origin} holds a number with thousands of digits; expected plain sizes.") from None
    if not isinstance(data, dict):
        raise InputError(f"{origin} holds a JSON {type(data).__name__}; expected an object, in braces.")
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        items = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return data


def parse_json_or_file(value: str, flag: str) -> dict[str, Any]:
    if os.path.isfile(value):
        return parse_json(read_text(Path(value), f"the JSON for {flag}"), value)
    return parse_json(value, f"the value of {flag}")
