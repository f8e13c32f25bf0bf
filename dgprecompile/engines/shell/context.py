"""What a program is started with, and what all the shells of one command share."""

import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.engines.shell import MAX_CHARACTERS, UNKNOWN_VALUE

MAX_STEPS = 1_200_000

# A value that is not known is one of these characters, which no valid text has.
UNKNOWN = re.compile("[\ud800-\udbff]")
_FIRST, _COUNT = 0xD800, 0x400
_WRITTEN = r"\$\{[^{}]*\}|\$\([^()]*\)|" + UNKNOWN_VALUE.pattern


def is_known(text: str) -> bool:
    return text.isascii() or UNKNOWN.search(text) is None


class Reading:
    """Names the values that are not known, and bounds the work."""

    def __init__(self) -> None:
        self._steps = MAX_STEPS
        self.parser_seconds = 3.0
        self._characters: dict[Hashable, str] = {}
        self._written: list[str] = []
        self.assigned: set[str] = set()  # the variables that the text read so far sets, on any branch
        self.changing: set[str] = set()  # those that may stand for another value each time

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise InputError(
                f"following the command takes more than the limit of {MAX_STEPS:,} steps. "
                "Give the server's own command."
            )

    def fits(self, characters: int) -> None:
        if characters > MAX_CHARACTERS:
            raise InputError(f"the command's variables expand past the limit of {MAX_CHARACTERS} characters.")
        self.spend(1 + characters // 32)

    def unknown(self, written: str, source: Hashable = None) -> str:
        """The placeholder character for an unknown variable; or, with a `source`, for what that place gives."""
        key = (written, source)
        if key in self._characters:
            self.changing.update([self._characters[key]] if source is not None else [])
        elif len(self._written) < _COUNT:
            self._characters[key] = chr(_FIRST + len(self._written))
            self._written.append(written if len(self._written) < _COUNT - 1 else "$(...)")
        else:
            self.changing.add(last := chr(_FIRST + _COUNT - 1))
            return last
        return self._characters[key]

    def marked(self, text: str) -> str:
        """Put a placeholder character for each `$NAME` in a value from outside the script."""
        return re.sub(_WRITTEN, lambda found: self.unknown(found[0]), text) if "$" in text else text

    def written(self, text: str) -> str:
        """The reverse of `marked`."""

        def name(found: re.Match[str]) -> str:
            written = self._written[ord(found[0]) - _FIRST]
            runs_on = re.match(r"\w", text[found.end() : found.end() + 1]) and re.fullmatch(r"\$\w+", written)
            return f"${{{written[1:]}}}" if runs_on else written

        return text if text.isascii() else UNKNOWN.sub(name, text)


@dataclass(frozen=True)
class Context:
    variables: Mapping[str, str | None]  # changes to this process's environment
    folders: tuple[str, ...]  # where a relative path is looked for, in order
    moved: bool = False  # by `cd` or a container, so that the server's own paths have to be found here too
    mounts: tuple[tuple[str, str], ...] = ()  # a container's folders, each with the one that it is here
    files: Mapping[str, str] = field(default_factory=dict)  # those that the script has written
    functions: Mapping[str, Any] = field(default_factory=dict)
    stdin: str | None = None
    doubts: tuple[str, ...] = ()
    depends_on: str = ""  # the unknown values that decide whether this path through a script is taken
    depth: int = 0  # the shells around it

    def get(self, name: str) -> str | None:
        return self.variables[name] if name in self.variables else os.environ.get(name)

    def setting(self, variables: Mapping[str, str | None]) -> "Context":
        return replace(self, variables={**self.variables, **variables})

    def doubting(self, doubt: str) -> "Context":
        return replace(self, doubts=(*self.doubts, doubt))

    def full_path(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folders[0], path))

    def find(self, path: str) -> str | None:
        """Where a file or a folder is on this machine."""
        for place in (os.path.normpath(os.path.join(folder, path)) for folder in self.folders if path):
            for inside, outside in sorted(self.mounts, reverse=True):
                if (place + "/").startswith(inside + "/"):
                    place = outside + place[len(inside) :]
                    break
            if is_known(place) and os.path.exists(place):
                return place
        return None

    def read(self, path: str, most: int = MAX_CHARACTERS + 1) -> str | None:
        """The start of a file. A pipe or a device is never opened."""
        if self.full_path(path) in self.files:
            return self.files[self.full_path(path)][:most]
        if (place := self.find(path)) is None or not os.path.isfile(place):
            return None
        try:
            with open(place, encoding="utf-8-sig", errors="surrogateescape") as stream:
                return stream.read(most)
        except OSError:
            return None
