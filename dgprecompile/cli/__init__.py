"""The command line. Only this package prints and exits."""

from collections.abc import Sequence
from typing import NoReturn

from dgprecompile.cli import signals


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    signals.end_at_once()  # before the imports, which take a tenth of a second
    from dgprecompile.cli import commands

    commands.main(arguments)
