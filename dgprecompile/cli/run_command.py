"""run: bake for a server's command, then become that server."""

import logging
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from dgprecompile.cache.store import Cache
from dgprecompile.cli import options, output, plan_text
from dgprecompile.cli.bake_job import BakeJob
from dgprecompile.cli.plan_commands import notes, summary
from dgprecompile.core.errors import DgprecompileError, InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.switches import plugin_is_on
from dgprecompile.engines import choose_engine
from dgprecompile.engines.command import ServerCommand, read_command
from dgprecompile.engines.secrets import hidden_in_errors, hide, hide_in_command
from dgprecompile.engines.shell import ASSIGNMENT, UNKNOWN_VALUE
from dgprecompile.models.families import UnknownArchitectureError
from dgprecompile.pipeline.cautions import unexpanded_tildes
from dgprecompile.pipeline.folders import cache_of_server
from dgprecompile.pipeline.options import store_named
from dgprecompile.pipeline.plugin_setup import jit_variables, left_out, plugin_variables
from dgprecompile.planning.given_variables import for_the_cache, server_variables
from dgprecompile.planning.server import RemoteModelError
from dgprecompile.tracing.recording import prepare

log = logging.getLogger(__name__)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--on-miss", type=click.Choice(["warn", "error"]), help="Log each later compile, or refuse it.")
@click.option("--record", metavar="FILE", help="Note each distinct DeepGEMM call of every rank in this file.")
@click.option("--keep-going", is_flag=True, help="Start the server even if the bake fails.")
@click.option("--dry-run", is_flag=True, help="Show what would be baked and run, and do neither.")
@click.option("--model", metavar="MODEL", help="A config to plan from, in place of the command's model.")
@click.option("--allow-empty", is_flag=True, expose_value=False, help="Always so here; accepted as `bake` does.")
@options.coverage
@options.work
@options.store
@options.cache
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- SERVER COMMAND")
@hidden_in_errors()
def run(command: tuple[str, ...], keep_going: bool, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Bake what a server's command needs, and become the server, with the plugin on and pointed at the cache."""
    from dgprecompile.pipeline.serving import check_cache_path, server_environment

    on_miss, record, cache_dir, engine = (given.pop(name) for name in ("on_miss", "record", "cache_dir", "engine"))
    work, record = options.take_work(given), None if record is None else Path(record)
    store = {name: given.pop(name) for name in ("remote", "remote_read_only")}
    # No shell is there to read a leading NAME=VALUE.
    assignments = list(takewhile(ASSIGNMENT.match, command))
    assigned, words = dict(word.split("=", 1) for word in assignments), command[len(assignments) :]
    program = shutil.which(words[0], path=assigned.get("PATH")) if words else None
    if program is None and not (dry_run and words):
        name = hide_in_command(words or command)[0]
        raise InputError(f"found no program {name!r}; expected the server's command after `--`. Check PATH.")

    report: dict[str, Any] = {"kernels": 0, "compiled": 0, "cached": 0, "seconds": 0.0, "cache_dir": None}
    cache, environment, server = None, dict(os.environ), ServerCommand()
    rehearse = bool(given["from_engine"] or given["all_jits"])
    with _survived(keep_going and not dry_run, report):
        server = _read(command, engine)
        engine = choose_engine(server.engine or engine).name
        # A script's folder may be known only once it runs.
        known = {name: value for name, value in server.variables.items() if not UNKNOWN_VALUE.search(value or "")}
        chosen = cache_of_server(engine, for_the_cache(known), cache_dir)
        check_cache_path(chosen)
        cache, report["cache_dir"] = chosen, chosen.root
        if record is not None and not dry_run:
            prepare(record)
        job = BakeJob(cache.setting, remote=store_named(*store.values()), **work)
        rehearsal = {"cache_dir": cache.setting, "keep": False} if dry_run else job.rehearsal
        # A server's start is never held up by a rehearsal that nobody asked for.
        plans = _plans(command, server, engine, given | {"from_engine": rehearse, "rehearsal": rehearsal})
        _check_own_cache(server, engine, cache, plans)
        if dry_run:
            _show(plans, cache, command, work["memory_budget"], as_json)
            return
        if plans:
            # A bake that nothing but a script's text asks for never stops that script.
            asked = rehearse or any(given[name] for name in ("model", "shapes", "replay"))
            with _survived(server.indirect and not asked, report):
                result = job.finish(plans)
                log.info("%s", summary(result))
                report = {**asdict(result), **notes(plans)}
        else:
            log.info("nothing is baked for this command. Cache: %s", cache.root)

    failed = "error" in report
    # A server that must compile for itself has to be allowed to, in a folder that it can write to.
    if cache is not None and (not failed or _can_write(cache.root)):
        with _survived(keep_going, report):
            environment = server_environment(cache, None, None)
            if failed and record is not None:
                prepare(record)
            if on_miss or record is not None:
                environment = server_environment(cache, "warn" if failed and on_miss else on_miss, record)
    # The plugin's own compiles would be refused, and its own calls would be recorded.
    by_default = on_miss != "error" and record is None
    with _survived(True, report):
        environment |= _plugin_variables(server, by_default, given | work | store)
        if server.engine:
            environment |= jit_variables(server.engine, server_variables(server.variables))
    if as_json:
        output.print_json(report)
    sys.stdout.flush()
    # Python ignores these two, and the server would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(str(program), words, environment | assigned)


@contextmanager
def _survived(keep_going: bool, report: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a fault of our own must not cost the server either
        if not keep_going:
            raise
        reason = hide(str(error) if isinstance(error, DgprecompileError) else f"{type(error).__name__}: {error}")
        log.warning("%s The server is started all the same, and compiles what it lacks.", reason)
        report.setdefault("error", reason)


def _plugin_variables(server: ServerCommand, by_default: bool, given: dict[str, Any]) -> dict[str, str]:
    """What the command itself sets wins over these, so the coverage is passed on even if the plugin seems off."""
    added = plugin_variables(given)
    if given["mode"] == "full" and os.environ.get("DGPRECOMPILE_MODE"):  # the option's default, which yields
        del added["DGPRECOMPILE_MODE"]
    if by_default and not os.environ.get("DGPRECOMPILE"):
        added["DGPRECOMPILE"] = "1"
    theirs = server_variables({**added, **server.variables})
    if server.engine and plugin_is_on(theirs) and (problem := left_out(server.engine, theirs)):
        log.warning("the server will run its own sweep: %s", problem)
    return added


def _can_write(folder: Path) -> bool:
    nearest = next(place for place in (folder / "cache", folder, *folder.parents) if os.path.lexists(place))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _read(command: Sequence[str], engine: str | None) -> ServerCommand:
    try:
        return read_command(command, engine)
    except InputError as error:  # the shell may well understand it
        log.warning("the command's script cannot be read: %s", error)
        return ServerCommand()


def _plans(command: Sequence[str], server: ServerCommand, engine: str, given: dict[str, Any]) -> list[Plan]:
    common = {**given, "engine": engine, "allow_empty": True}
    try:
        if server.flags:
            return options.make_plans((), **common, command=command)
        if given["model"]:
            return options.make_plans((), **common, env=server.variables)
    except UnknownArchitectureError:
        log.warning("the rules do not know this model, so nothing is baked for it; add --from-engine")
    except RemoteModelError as error:
        log.warning("%s Without it, the plugin (DGPRECOMPILE=1) bakes once the engine has the config.", error)
    except DgprecompileError as error:
        # A script or a launcher can change folders, variables and flags in ways that are not seen from here.
        if not server.indirect or given["model"] or given["from_engine"]:
            raise
        log.warning("the server inside this command is not planned: %s", error)
    common |= {"model": None, "from_engine": False, "all_jits": False}
    return options.make_plans((), **common) if given["shapes"] or given["replay"] else []


def _check_own_cache(server: ServerCommand, engine: str, cache: Cache, plans: list[Plan]) -> None:
    """What the command itself sets wins over the environment that it is given."""
    name = choose_engine(engine).cache_variable
    if own := server.variables.get(name):
        tildes = unexpanded_tildes(plans, cache.setting)
        for line in tildes:
            log.warning("%s", line)
        if not tildes and os.path.abspath(own) != cache.setting:
            log.warning("the command sets %s=%s, so the server will not read %s", name, hide(own), cache.setting)


def _show(plans: list[Plan], cache: Cache, command: Sequence[str], budget: int | None, as_json: bool) -> None:
    shown = hide_in_command(command)
    if as_json:
        described = [plan.to_json(budget) for plan in plans]
        output.print_json({"deployments": described, **notes(plans), "cache_dir": cache.root, "command": shown})
        return
    for plan in plans:
        plan_text.show(plan, budget)
    output.say(f"Would bake {output.counted(sum(len(plan.shapes) for plan in plans), 'shape')} into {cache.root}")
    output.say(f"Would run: {shlex.join(shown)}")
