"""The one place where users' text files are read, however their editor saved them."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError

MAX_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_YAML_VALUES = 1_000_000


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


def yaml_documents(text: str, origin: str) -> list[Any]:
    """Messages give the place of a mistake and not its text, which may be a key."""
    import yaml

    try:
        _check_size(yaml.parse(text, yaml.SafeLoader), origin)
        documents = list(yaml.safe_load_all(text))
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r""" (['"])(?!<).{3,}\1""", "", str(error.problem))
        raise InputError(f"{origin}{where}: not valid YAML ({problem}). Correct it there.") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError):
        raise InputError(f"{origin} holds a character or a value that YAML does not allow. Correct it.") from None
    return [document for document in documents if document is not None]


def _check_size(events: Iterable[Any], origin: str) -> None:
    """Measures YAML as it would be with every alias written out, before any is."""
    import yaml

    values = characters = deepest = 0
    opened: list[tuple[str | None, int, int, int]] = []
    anchors: dict[str | None, tuple[int, int, int]] = {}
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (0, 0, MAX_DEPTH + 1)  # an alias to it from within has no end
            opened.append((event.anchor, values, characters, deepest))
            values, deepest = values + 1, len(opened)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before, deepest_before = opened.pop()
            anchors[anchor] = (values - values_before, characters - characters_before, deepest - len(opened))
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (1, len(event.value), 0)
            size = anchors.get(event.anchor, (0, 0, 0))
            values, characters, deepest = values + size[0], characters + size[1], max(deepest, len(opened) + size[2])
        if values > MAX_YAML_VALUES or characters > MAX_BYTES or deepest > MAX_DEPTH:
            raise InputError(
                f"{origin}, line {event.start_mark.line + 1}: with its aliases written out, it is over the limit of "
                f"{MAX_YAML_VALUES:,} values, {MAX_BYTES >> 20} MiB or {MAX_DEPTH} levels. Use fewer aliases."
            )


def parse_json_or_file(value: str, flag: str) -> dict[str, Any]:
    if os.path.isfile(value):
        return parse_json(read_text(Path(value), f"the JSON for {flag}"), value)
    return parse_json(value, f"the value of {flag}")
