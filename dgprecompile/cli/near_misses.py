"""Refuses a misspelt option of our own, which would otherwise pass for a flag of the server's."""

import difflib
from collections.abc import Sequence

import click

from dgprecompile.core.errors import InputError
from dgprecompile.engines import ENGINES
from dgprecompile.engines.flag_words import is_flag
from dgprecompile.engines.flags import Flags

_CLOSE = 0.8
_MOST_FLAGS = 1000  # more than both engines have


def _options(command: click.Command) -> list[str]:
    names = (name for param in command.params for name in (*param.opts, *param.secondary_opts))
    return ["--help", *(name for name in names if name.startswith("--"))]


def _has(flags: type[Flags], spelling: str) -> bool:
    """Whether the engine has this flag, or exactly one that starts with it."""
    known, positive = flags.known(), spelling.replace("--no-", "--", 1)
    if positive in ("--tp", "--dp", "--pp") or {spelling, positive} & known.values.keys():
        return True
    return spelling.startswith(known.launchers) or sum(flag.startswith(positive) for flag in known.values) == 1


def refuse_near_misses(words: Sequence[str], context: click.Context) -> None:
    """Refuse a word that looks like one of our options misspelt. `words` are click's leftovers from before `--`."""
    own = _options(context.command)
    commands = getattr(context.find_root().command, "commands", {})
    for typed in list(dict.fromkeys(word.partition("=")[0][:100] for word in words if is_flag(word)))[:_MOST_FLAGS]:
        spelling = typed.partition(".")[0].replace("_", "-")
        flags = [engine.flags for engine in ENGINES.values()]
        if any(_has(each, spelling) for each in flags):
            continue
        if spelling not in own and any(spelling in _options(command) for command in commands.values()):
            raise InputError(f"{typed} is an option of another command, not of `{context.info_name}`. Drop it.")
        name = "--" + spelling.lstrip("-").lower()
        close = [option for option in own if len(name) > 4 and option.startswith(name)]
        close += [option for option in own if sorted(option) == sorted(name)]
        close = close or difflib.get_close_matches(name, own, 1, _CLOSE)
        # The flag reader has the word on one that is nearer to a flag of an engine's.
        rivals = [*close, *(flag for each in flags for flag in each.real())] if close else []
        if close and difflib.get_close_matches(name, rivals, 1, 0)[0] in close:
            raise InputError(
                f"{typed} is not an option of dgprecompile, nor a flag of an engine. Did you mean {close[0]}? "
                "If it is a flag of the server's, put it after `--`."
            )
