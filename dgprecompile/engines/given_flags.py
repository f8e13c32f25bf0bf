"""Gives each of a server's flags one spelling, and each value one form, without asking the engine."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.fingerprint import digest
from dgprecompile.engines.flag_reader import UNITS, merge
from dgprecompile.engines.flag_words import is_flag
from dgprecompile.engines.flags import Flags


class GivenFlag(NamedTuple):
    name: str  # its first spelling. Of a pair of switches, the one that turns the thing on
    words: list[str]  # the flag as the engine takes it, and its values, with files by their whole paths
    negated: bool

    @property
    def value(self) -> Any:
        """The value as JSON data. A dotted key gives a mapping, and a file the digest of its bytes."""
        values = list(map(plain, self.words[1:]))
        value = True if not values else values[0] if len(values) == 1 else values
        for key in reversed(self.words[0].replace("-", "_").split(".")[1:]):
            value = {key: value}
        return not value if self.negated else value


def given_flags(flags: Flags, folder: Path | None) -> list[GivenFlag]:
    groups: list[list[str]] = []
    for word in flags.words:
        if level := re.fullmatch(r"-O=?([0-9])", word):
            groups.append(["--optimization-level", level[1]])
        elif is_flag(word):
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
    return [_given(flags, typed, [_located(value, folder) for value in values]) for typed, *values in groups]


def _given(flags: Flags, typed: str, values: list[str]) -> GivenFlag:
    known, (head, dot, key) = flags.known(), typed.partition(".")
    name = "--optimization-level" if head == "-O" else head.replace("_", "-")
    if name not in known.values:
        # Both engines take any prefix that only one flag has. The rules also take `--tp` and `-tp` for either.
        meant = {known.same.get(other, other) for other in known.values if other.startswith(name)}
        ruled = (flag.spellings for flag in flags.table().values() if name in flag.spellings)
        if real := next((other for spellings in ruled for other in spellings if other in known.values), None):
            name, typed = real, real + dot + key
        elif len(meant) == 1:
            name = meant.pop()
    negated = name.startswith("--no-") and name.replace("--no-", "--", 1) in known.values
    name = name.replace("--no-", "--", 1) if negated else name
    if name in known.values and (opposite := name.replace("--disable-", "--enable-", 1)) != name:
        name, negated = (opposite, not negated) if opposite in known.values else (name, negated)
    return GivenFlag(known.same.get(name, name), [typed, *values], negated)


def _located(value: str, folder: Path | None) -> str:
    places = (os.path.join(place, value) for place in (folder, os.getcwd()) if place and re.search(r"[./]", value))
    return next((os.path.abspath(place) for place in places if os.path.isfile(place)), value)


def plain(text: str) -> Any:
    """One form for the ways of writing a value: 0.90 and .9, 8k and 8000, or JSON with its keys in any order."""
    if os.path.isabs(text) and os.path.isfile(text):
        return f"a file with the digest {digest(Path(text).read_bytes().hex())[:16]}"
    if number := re.fullmatch(r"([-+]?(?:[0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+))([kKmM]?)", text.strip()):
        value = float(number[1]) * UNITS[number[2]]
        return int(value) if value.is_integer() else value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def defaults_of(flags: Flags, version: str | None) -> dict[str, Any]:
    """The defaults of the engine's parser. None are known for a release outside the range that was compared."""
    listed = flags.known().defaults
    releases = sorted(tuple(map(int, name.split("."))) for name in listed if name)
    own = re.match(r"(\d+)\.(\d+)\.(\d+)", version or "")
    if version and not (own and releases[0] <= tuple(map(int, own.groups())) <= releases[-1]):
        return {}
    return {name: plain(text) for name, text in (listed[""] | listed.get(own[0] if own else "", {})).items()}


def values_of(given: Iterable[GivenFlag]) -> dict[str, Any]:
    """The value that each flag ends up with. The last counts, and dotted keys replace a whole JSON value."""
    whole, dotted = dict[str, Any](), dict[str, Any]()
    for flag in given:
        if "." in flag.words[0]:
            merge(dotted, {flag.name: flag.value})
        else:
            whole[flag.name] = flag.value
    return whole | dotted
