"""Applies an engine's table to one server: what its rehearsal is given, and what the server compiles for the rest."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dgprecompile.core.secrets import is_secret
from dgprecompile.core.switches import parse_switch
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.given_flags import GivenFlag, defaults_of, given_flags
from dgprecompile.engines.settings import Row, Table
from dgprecompile.engines.shell import UNKNOWN_VALUE
from dgprecompile.host.library import engine_version
from dgprecompile.models.config import Config

# An unknown flag with such a word may have the engine open a port, write a file or import code.
_REACHES_OUT = re.compile(
    r"-(host|ports?|addr|address|endpoints?|urls?|uds|dir|folder|ssl|log|logging|metrics|traces?|dump|plugin)(-|$)"
)
# The engines read tuned configs from these folders, and the configs choose Triton's kernels.
TUNED_CONFIGS = re.compile(r"\w+_CONFIG_(DIR|FOLDER)")


@dataclass
class Selection:
    passed: list[GivenFlag] = field(default_factory=list)
    unknown: list[GivenFlag] = field(default_factory=list)  # not passed on, and not known to be harmless either
    withheld: list[str] = field(default_factory=list)  # left out, and not settled for DeepGEMM by the rules
    not_covered: list[str] = field(default_factory=list)
    left_to_server: list[str] = field(default_factory=list)

    def note(self, row: Row, name: str = "") -> None:
        if row.effect == "left_to_server":
            self.left_to_server.append(row.text)
        elif row.effect == "not_covered":
            cause = f"since a rehearsal has to leave out {name}" if name else "which a rehearsal does not reach"
            self.not_covered.append(f"{row.text}, {cause}")


def select(engine: Engine[Any], flags: Flags, folder: Path | None) -> Selection:
    """Sort a server's flags by the engine's table. Files are looked for in `folder` first."""
    table: Table = engine.part("settings").TABLE
    known, found, defaults = flags.known(), Selection(), defaults_of(flags, engine_version(engine.name))
    for flag in given_flags(flags, folder):
        name, (typed, *values) = flag.name, flag.words
        row = table.row_of(name, flag.value) if name in known.values else None
        if row is None and (name.startswith(known.launchers) or (is_secret(name) and "-per-" not in name)):
            continue
        if row and (row.effect == "harmless" or flag.value in (False, defaults.get(name, False))):
            continue
        if row:
            found.note(row, name)
        elif any(UNKNOWN_VALUE.search(value) and not value.startswith("{") for value in values):
            found.not_covered.append(f"the kernels that {name} chooses, since its value is not known. Write it in.")
        elif any(re.fullmatch(r"[^{]*\.(json|ya?ml)", value) and not os.path.isfile(value) for value in values):
            if name not in known.only_with:  # the flag reader has refused that file, if it matters
                found.not_covered.append(f"the kernels that {name} chooses, since its file is not here. Copy it here.")
        elif name not in known.values and _REACHES_OUT.search(name):
            found.unknown.append(flag)
            found.not_covered.append(f"any kernels of {name}, which is unknown, and may name an address or a file")
            continue
        else:
            found.passed.append(flag)
            continue
        found.withheld += [own for own in flags.unchecked if own in (name, typed.replace("_", "-").partition(".")[0])]
    return found


def for_other_jits(
    engine: Engine[Any], flags: Flags, config: Config, variables: Mapping[str, str], folder: Path | None
) -> Selection:
    """The same, with all else that a bake of the other JITs leaves out for this model and these variables."""
    table: Table = engine.part("settings").TABLE
    found = select(engine, flags, folder)
    for row in table.applying(flags, config):
        found.note(row)
    for name, value in variables.items():
        if not table.is_own(name) or parse_switch(value) is False:
            continue
        if own := table.row_of(name):
            found.note(own, name)
        elif TUNED_CONFIGS.fullmatch(name) and not os.path.isdir(value):
            found.not_covered.append(f"the kernels that {name} chooses, since its folder is not here. Copy it here.")
    return found
