"""Chooses the command, and turns its outcome into an exit status."""

import gc
import importlib
import sys
import traceback
from collections import UserDict
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from dgprecompile.cli import output, signals
from dgprecompile.core import __version__
from dgprecompile.core.errors import DgprecompileError, InputError, SetupError
from dgprecompile.core.secrets import note_secrets


class _Commands(UserDict[str, Any]):
    """Imports a command only when it is asked for, so that each starts quickly."""

    def __getitem__(self, name: str) -> Any:
        module, function = self.data[name].split(".")
        return getattr(importlib.import_module(f"dgprecompile.cli.{module}"), function)


_COMMANDS = {
    "bake": "plan_commands.bake",
    "plan": "plan_commands.show_plan",
    "verify": "plan_commands.verify",
    "status": "status_command.status",
    "doctor": "cache_commands.doctor",
    "prune": "cache_commands.prune",
    "export": "cache_commands.export",
    "import": "cache_commands.import_archives",
    "run": "run_command.run",
}


@click.group(commands=_Commands(_COMMANDS), context_settings={"max_content_width": 110})
@click.version_option(__version__, prog_name="dgprecompile")
def _cli() -> None:
    """Bake DeepGEMM's kernel cache from a model's config and the server's flags, with no GPU.

    With no command, `bake` is meant:

    \b
        dgprecompile --model deepseek-ai/DeepSeek-V3 --tp 8

    Exit status: 0 done; 1 the work failed or the cache is incomplete; 2 bad input; 3 this machine cannot do it.
    """


def _run_until_stopped(args: list[str]) -> int:
    """Run the command. After SIGINT or SIGTERM the work unwinds, and then the process dies of that signal."""
    try:
        try:
            signals.unwind_first()
            return _run(args)
        finally:
            signals.end_at_once()
    finally:
        # Not `except Stopped`: code that it cuts into can swallow it, or raise another error in its place.
        if signals.received:
            output.say("dgprecompile: stopped; finished kernels are kept", err=True)
            signals.die_of(signals.received[0])


def _run(args: list[str]) -> int:
    try:
        return _cli.main(args, prog_name="dgprecompile", standalone_mode=False) or 0
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they may hold all the memory that there is
        from dgprecompile.host.resources import shortages_explained

        with shortages_explained():
            raise


def main(arguments: Sequence[str] | None) -> NoReturn:
    args = list(sys.argv[1:] if arguments is None else arguments)
    own = args.index("--") if "--" in args else len(args)
    # Not a click option, since click would then find an `h` in a server's flags such as -dph.
    # `run` has it as one, since its options end where the server's command starts.
    if "run" not in args[: 1 + (args[:1] == ["--json"])]:
        args[:own] = ["--help" if argument == "-h" else argument for argument in args[:own]]
    as_json = "--json" in args[:own]
    if args and args[0].startswith("-") and args[0] not in ("--help", "--version"):
        if args[0] == "--json" and len(args) > 1 and args[1] in _cli.commands:
            args[:2] = args[1], "--json"
        else:
            args.insert(0, "bake")
    # What a command's imports make lives until the end, so the garbage collector need never walk it.
    gc.disable()
    _cli.commands.get(args[0] if args else "")
    gc.freeze()
    gc.enable()
    note_secrets(args)
    output.open_closed_streams()
    output.start_logging()
    try:
        sys.exit(_run_until_stopped(args or ["--help"]))
    except click.ClickException as error:
        output.fail(InputError(f"{error.format_message()} See `dgprecompile --help`."), as_json)
    except DgprecompileError as error:
        output.fail(error, as_json)
    except OSError as error:
        output.fail(SetupError(f"{error}. Run `dgprecompile doctor`."), as_json)
