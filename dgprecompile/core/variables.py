"""Environment variables, checked as they are read."""

import os
from collections.abc import Iterable, Mapping

from dgprecompile.core.errors import InputError
from dgprecompile.core.switches import parse_switch

# What a server's command does to the environment. None removes a variable.
Changes = tuple[tuple[str, str | None], ...]


class Variables(dict[str, str]):
    def switch(self, name: str, default: bool) -> bool:
        if (on := parse_switch(value := self.get(name, ""))) is None:
            raise InputError(f"{name} is {value!r}; expected 1 or 0.")
        return on if value.strip() else default

    def number(self, name: str, default: int) -> int:
        value = self.get(name, "").strip() or str(default)
        if not (value.isascii() and value.isdigit() and len(value) < 10):
            raise InputError(f"{name} is {value!r}; expected a whole number.")
        return int(value)

    def choice(self, name: str, default: str, *others: str) -> str:
        if (value := self.get(name, "").lower() or default) not in (default, *others):
            raise InputError(f"{name} is {value!r}; expected {default}, {' or '.join(others)}.")
        return value


def changed(
    variables: Mapping[str, str], changes: Mapping[str, str | None] | Iterable[tuple[str, str | None]]
) -> Variables:
    return Variables({name: value for name, value in {**variables, **dict(changes)}.items() if value is not None})


def server_variables(changes: Mapping[str, str | None] | Changes) -> Variables:
    """The environment of a server that is started from here. This process's own is never changed."""
    return changed(os.environ, changes)
