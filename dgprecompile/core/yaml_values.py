"""Builds values from the events of PyYAML's C parser.

PyYAML's own builder keeps a node for each value, expands merges before they can be measured, and refuses two things
that YAML and kubectl allow: an anchor's name that is used again, and a bare `=`.
"""

import re
from typing import Any, NamedTuple

import yaml

from dgprecompile.core.errors import InputError

_STANDARD = "tag:yaml.org,2002:"
_NULLS = ("", "~", "null", "Null", "NULL")
_LONGEST_NUMBER = 1000  # converting a longer one takes quadratic time
_MERGE = object()


class Tagged(NamedTuple):
    """A value with a tag of the file's own, such as Compose's `!override`."""

    tag: str
    value: Any


def load(data: str | bytes, origin: str, typed: bool, limit: tuple[int, int, int], last_wins: bool) -> list[Any]:
    """Parse YAML documents.

    Raises OverflowError past the `limit` on values, characters and depth. Messages quote no text, which may be a key.
    """
    try:
        return _documents(getattr(yaml, "CSafeLoader", yaml.SafeLoader)(data), typed, limit, last_wins)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # newer releases of libyaml look ahead, and stop first
            raise OverflowError from None
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r""" (['"])(?!<).{3,}\1""", "", str(error.problem))
        problem += ", such as a tab or a backtick" * ("start any token" in problem)
        raise InputError(f"{origin}{where}: not valid YAML ({problem}). Correct it there.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"{origin} is cut off or is in another encoding ({error.reason}); expected UTF-8, or UTF-16 with a "
            "byte-order mark. Save it as UTF-8, or get it again."
        ) from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError):
        raise InputError(f"{origin} holds a character or a value that YAML does not allow. Correct it.") from None


def _documents(loader: Any, typed: bool, limit: tuple[int, int, int], last_wins: bool) -> list[Any]:
    """Build the documents, measuring the file as if every alias were written out, though none is."""
    items: list[Any] = []
    opened: list[tuple[Any, list[Any], int, int, int]] = []
    anchors: dict[str, tuple[Any, int, int, int]] = {}
    values = characters = deepest = 0
    max_values, max_characters, max_depth = limit
    for event in iter(loader.get_event, None):
        kind = type(event)
        if kind is yaml.ScalarEvent:
            merges = event.value == "<<" and event.implicit[0] and _awaits_key(opened, items)
            items.append(_MERGE if merges else _scalar(loader, event, typed))
            values, characters = values + 1, characters + len(event.value)
            if event.anchor:
                anchors[event.anchor] = (items[-1], 1, len(event.value), 0)
        elif kind is yaml.SequenceStartEvent or kind is yaml.MappingStartEvent:
            if event.anchor:
                anchors[event.anchor] = (event, 0, 0, max_depth + 1)  # an alias to it from within has no end
            opened.append((event, items, values, characters, deepest))
            items, values, deepest = [], values + 1, len(opened)
        elif kind is yaml.SequenceEndEvent or kind is yaml.MappingEndEvent:
            start, outer, values_before, characters_before, deepest_before = opened.pop()
            value = items if kind is yaml.SequenceEndEvent else _mapping(items, start, last_wins)
            outer.append(_tagged(value, start, typed) if start.tag else value)
            if start.anchor and anchors[start.anchor][0] is start:
                size = (values - values_before, characters - characters_before, deepest - len(opened))
                anchors[start.anchor] = (outer[-1], *size)
            items, deepest = outer, max(deepest, deepest_before)
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise _mistake("an alias has no anchor", event)
            value, more, longer, deeper = anchors[event.anchor]
            items.append(value)
            values, characters, deepest = values + more, characters + longer, max(deepest, len(opened) + deeper)
        if values > max_values or characters > max_characters or deepest > max_depth:
            raise OverflowError
    return [document for document in items if document is not None]


def _awaits_key(opened: list[Any], items: list[Any]) -> bool:
    return bool(opened) and type(opened[-1][0]) is yaml.MappingStartEvent and len(items) % 2 == 0


def _mistake(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _tagged(value: Any, event: Any, typed: bool) -> Any:
    if event.tag in ("!", f"{_STANDARD}map", f"{_STANDARD}seq"):
        return value
    if typed:
        raise _mistake("a tag is unknown", event)
    return Tagged(event.tag, value)


def _scalar(loader: Any, event: Any, typed: bool) -> Any:
    text, tag, plain = event.value, event.tag, event.implicit[0]
    if tag and not tag.startswith(_STANDARD):
        return _tagged(text, event, typed)
    if plain and text in _NULLS:
        return None
    if (not tag and not (typed and plain and text not in ("=", "<<"))) or len(text) > _LONGEST_NUMBER:
        return text
    tag = tag or loader.resolve(yaml.ScalarNode, text, event.implicit)
    return loader.yaml_constructors[tag](loader, yaml.ScalarNode(tag, text))


def _mapping(items: list[Any], start: Any, last_wins: bool) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    own: dict[Any, Any] = {}
    try:
        for at in range(0, len(items), 2):
            key, value = items[at : at + 2]
            if key is not _MERGE:
                own[key] = value
                continue
            for other in reversed(value) if isinstance(value, list) else [value]:
                (own if last_wins else merged).update({**other})
    except TypeError:
        raise _mistake("a key is not text, or a merge is not of mappings", start) from None
    return merged | own if merged else own
