"""Reads users' files within limits. JSON and YAML go to their libraries as bytes, and all other text is UTF-8."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from dgprecompile.core.errors import InputError

MAX_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000

_BLOCK = 1 << 16
_TOML_TEXT = r'''""".*?"""|\'\'\'.*?\'\'\'|"[^"\n]*"|'[^'\n]*'|#[^\n]*'''


@contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    """Turn a failure to open or decode a file into a message. `expected` names what the file should be."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise undecodable(str(path), error) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}. Give the path of {expected}.") from None


def undecodable(origin: str, error: UnicodeDecodeError) -> InputError:
    return InputError(
        f"{origin} is cut off or is in another encoding: it is not valid {error.encoding.upper()} ({error.reason}). "
        "Save it as UTF-8, or get it again."
    )


def too_long(path: Path, expected: str, limit: int) -> InputError:
    return InputError(f"{path} is over the limit of {limit >> 20} MiB; expected {expected}. Check the path.")


def too_large(origin: str) -> InputError:
    return InputError(
        f"{origin} is over the limit of {MAX_VALUES:,} values, {MAX_BYTES >> 20} MiB or {MAX_DEPTH} levels, "
        "with all that it refers to written out. Check that it is the right file, or split it."
    )


def check_start(start: bytes, path: Path, expected: str) -> None:
    """Refuse an empty file or a Git LFS pointer, which is what a failed download leaves."""
    if not start.strip():
        raise InputError(f"{path} is empty; expected {expected}. Download or write it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer; expected {expected}. Run `git lfs pull` in its repository.")


def read_bytes(path: Path, expected: str, *, may_be_empty: bool = False) -> bytes:
    """The whole file. It is read in blocks, since `read(limit)` would ask for that much memory at once."""
    data = io.BytesIO()
    with reading(path, expected), path.open("rb") as stream:
        while block := stream.read(_BLOCK):
            data.write(block)
            if data.tell() > MAX_BYTES:
                raise too_long(path, expected, MAX_BYTES)
    if not may_be_empty:
        check_start(data.getvalue(), path, expected)
    return data.getvalue()


def as_text(stream: io.BufferedReader | io.BytesIO) -> TextIO:
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def check_text(text: str, origin: str) -> str:
    """Refuse text with NUL bytes: UTF-16 with no byte-order mark is valid UTF-8, and would fail obscurely later."""
    if "\0" in text:
        raise InputError(f"{origin} holds NUL bytes, as UTF-16 does; expected UTF-8 text. Save it as UTF-8.")
    return text


def decode(data: bytes, origin: str) -> str:
    try:
        return check_text(as_text(io.BytesIO(data)).read(), origin)
    except UnicodeDecodeError as error:
        raise undecodable(origin, error) from None


def read_text(path: Path, expected: str, *, may_be_empty: bool = False) -> str:
    return decode(read_bytes(path, expected, may_be_empty=may_be_empty), str(path))


def _mark(text: str) -> str:
    return ", where a second byte-order mark is" if text.startswith("\ufeff") else ""


def count_values(data: Any) -> int | None:
    """The number of keys and values, or None if they nest too deeply."""
    level, count = [data], 0
    for _ in range(MAX_DEPTH + 1):
        count += len(level)
        lists = [value for value in level if type(value) is list]
        tables = [value for value in level if type(value) is dict]
        if not lists and not tables:
            return count
        count += sum(map(len, tables))
        level = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, tables))]
    return None


def parse_json(data: str | bytes, origin: str) -> dict[str, Any]:
    too_deep = f"{origin} nests deeper than the limit of {MAX_DEPTH} levels; check that it is the right one."
    try:
        parsed = json.loads(data)
        if not isinstance(parsed, dict):
            raise InputError(f"{origin} holds a JSON {type(parsed).__name__}; expected an object, in braces.")
        if count_values(parsed) is None:
            raise InputError(too_deep)
    except RecursionError:
        raise InputError(too_deep) from None
    except MemoryError:
        raise InputError(f"{origin} holds more values than fit in memory; check that it is the right one.") from None
    except UnicodeDecodeError as error:
        raise undecodable(origin, error) from None
    except ValueError as error:
        problem = f"{error}{_mark(getattr(error, 'doc', ''))}"
        raise InputError(f"{origin} is cut off or is not valid JSON: {problem}. Correct it, or get it again.") from None
    return parsed


def parse_json_or_file(value: str, flag: str) -> dict[str, Any]:
    if os.path.isfile(value):
        return parse_json(read_bytes(Path(value), f"the JSON for {flag}"), value)
    return parse_json(value, f"the value of {flag}")


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    # tomllib is slow, and takes quadratic time and memory over a dotted key, so the text is measured first.
    bare = re.sub(_TOML_TEXT, "", text.replace("\\\\", "").replace('\\"', ""), flags=re.DOTALL)
    if bare.count(",") + 2 * sum(map(bare.count, "=.[")) > MAX_VALUES:
        raise too_large(origin)
    if "." * MAX_DEPTH in re.sub(r"[^.=,\n]+", "", bare):
        raise too_large(origin)
    try:
        parsed = tomllib.loads(text)
    except RecursionError:
        raise too_large(origin) from None
    except ValueError as error:
        raise InputError(f"{origin} is not valid TOML: {error}{_mark(text)}. Correct it there.") from None
    if count_values(parsed) is None:
        raise too_large(origin)
    return parsed


def yaml_documents(data: str | bytes, origin: str, *, typed: bool = True, last_wins: bool = False) -> list[Any]:
    """Parse YAML, with the types that the engines' loader gives. If not `typed`, all but nulls stay as written.

    With `last_wins`, a `<<` also replaces the keys above it, as it does for kubectl.
    """
    from dgprecompile.core import yaml_values

    try:
        return yaml_values.load(data, origin, typed, (MAX_VALUES, MAX_BYTES, MAX_DEPTH), last_wins)
    except OverflowError:
        raise too_large(origin) from None
