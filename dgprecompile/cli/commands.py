"""Chooses the command, and turns its outcome into an exit status."""

import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click

from dgprecompile.cli import cache_commands, output, plan_commands, run_command, signals
from dgprecompile.core import __version__
from dgprecompile.core.errors import DgprecompileError, InputError, SetupError
from dgprecompile.core.secrets import note_secrets


@click.group(
    commands=[*plan_commands.COMMANDS, *cache_commands.COMMANDS, run_command.run],
    context_settings={"max_content_width": 110},
)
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
