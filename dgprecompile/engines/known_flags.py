"""What is known of the flags that an engine's rules do not read: the flags.txt in its folder."""

from functools import cache
from pathlib import Path
from typing import NamedTuple


class KnownFlags(NamedTuple):
    releases: tuple[str, ...]  # of the engine, that its rules were checked against
    values: dict[str, str]  # each flag's section: "none", "one", "many" or "unknown"
    unchecked: frozenset[str]
    harmless: frozenset[str]  # FLAG=VALUE, where that value of an unchecked flag changes no kernel
    launchers: tuple[str, ...]  # how the flags of other projects' launchers start
    only_with: dict[str, str]  # a flag whose file matters only with another flag
    images: tuple[str, ...]  # how the names start of container images whose entry point is `ENGINE serve`
    same: dict[str, str]  # each further spelling of a flag, with the first
    defaults: dict[str, dict[str, str]]  # of the flags that have one, by release; under "" those that all share


@cache
def read_known_flags(path: Path) -> KnownFlags:
    sections: dict[str, list[str]] = {}
    for line in path.read_text().splitlines():
        if line.startswith("["):
            words = sections.setdefault(line.strip("[]"), [])
        elif line and not line.startswith("#"):
            words += line.split()
    counts = {flag: name.split()[1] for name, flags in sections.items() if name.startswith("values:") for flag in flags}
    return KnownFlags(
        tuple(sections["releases"]),
        counts,
        frozenset(sections["unchecked"]),
        frozenset(sections.get("harmless", ())),
        tuple(sections["launchers"]),
        dict(pair.split("=") for pair in sections.get("only with", ())),
        tuple(sections.get("images", ())),
        dict(pair.split("=") for pair in sections["same"]),
        {
            name.partition(": ")[2]: dict(pair.split("=", 1) for pair in pairs)
            for name, pairs in sections.items()
            if name.startswith("defaults")
        },
    )
