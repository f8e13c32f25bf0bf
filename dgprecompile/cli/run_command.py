"""run: bake for a server's command, then become that server."""

import errno
import logging
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import click

from dgprecompile.cache.local import Cache
from dgprecompile.cli import options, output, plan_text, signals
from dgprecompile.cli.plan_commands import notes, run_bake, summary
from dgprecompile.core.errors import DgprecompileError, InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.secrets import hide
from dgprecompile.core.switches import MEND_VARIABLE, STARTED_VARIABLE, plugin_is_on, store_is_read_only
from dgprecompile.core.variables import server_variables
from dgprecompile.engines import choose_engine, installed_engines
from dgprecompile.engines.command import ServerCommand, read_command
from dgprecompile.engines.entry_points import LLM_CLASS
from dgprecompile.engines.secrets import hide_in_command
from dgprecompile.engines.shell import ASSIGNMENT, UNKNOWN_VALUE
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.models.families import UnknownArchitectureError
from dgprecompile.monitor import starting
from dgprecompile.pipeline import run as serving
from dgprecompile.pipeline.bake import Bake, BakeResult
from dgprecompile.pipeline.options import Options, store_named
from dgprecompile.pipeline.plugin_setup import left_out, plugin_variables
from dgprecompile.pipeline.refusals import refused_jits
from dgprecompile.pipeline.rehearsing import answered, looked_up
from dgprecompile.pipeline.server_folders import nvcc_variables, place_other_jits, with_safe_name, writable
from dgprecompile.planning.server import RemoteModelError, read_servers
from dgprecompile.tracing.device import dry_variables
from dgprecompile.tracing.recording import prepare

log = logging.getLogger(__name__)

_RUN_THE_ENGINE = ("from_engine", "all_jits", "multi_gpu_graphs")

_NO_FLAGS = (
    "what this program gives its engine is not known, so the model is planned for TP 1 and other defaults. "
    "Give the real ones, as in --flags='--tp 8'."
)


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("--on-miss", type=click.Choice(["warn", "error"]), help="Log each later compile, or refuse it.")
@click.option("--record", metavar="FILE", help="Note each distinct DeepGEMM call of every rank in this file.")
@click.option(
    "--keep-going/--no-keep-going",
    default=None,
    help="Start the server even if the bake fails. Default: yes, unless --on-miss is error.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be baked and run, and do neither.")
@click.option("--model", metavar="MODEL", help="A config to plan from, in place of the command's model.")
@click.option("--flags", metavar="FLAGS", help="With --model: what a Python program gives its engine, as server flags.")
@click.option("--allow-empty", is_flag=True, expose_value=False, help="Always so here; accepted as `bake` does.")
@options.coverage
@options.allow_partial
@options.work
@options.store
@options.cache
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- SERVER COMMAND")
def run(command: Sequence[str], keep_going: bool | None, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Bake what a server's command needs, and become the server, with the plugin on and pointed at the cache."""
    on_miss, record, cache_dir, engine = (given.pop(name) for name in ("on_miss", "record", "cache_dir", "engine"))
    work, store = options.take_work(given), {name: given.pop(name) for name in ("remote", "remote_read_only")}
    allow_partial, program = given.pop("allow_partial"), _program(command, must_exist=not dry_run)
    flags, store["remote_read_only"] = given.pop("flags"), store["remote_read_only"] or store_is_read_only()
    going = not dry_run and (on_miss != "error" if keep_going is None else keep_going)

    report = {**asdict(BakeResult()), "cache_dir": None, "skipped": [], **notes([])}  # every documented key
    added: dict[str, str] = {}
    if record is not None and not dry_run:
        with _survived(going, report, "nothing is recorded"):
            prepare(Path(record))
            added |= serving.recording_variables(Path(record))
    recording = bool(added)

    caches, server, plans, baked, whole = None, ServerCommand(), list[Plan](), False, False
    with _survived(going, report):
        server = _read(command, engine)
        if recording and not server.engine:
            added |= dry_variables(given["gpu"], engine, server_variables(server.variables))
        if not (server.engine or engine or installed_engines() or "DG_JIT_CACHE_DIR" in server.variables):
            cache_dir = cache_dir or os.environ.get("DG_JIT_CACHE_DIR") or None
        engine = choose_engine(server.engine or engine).name
        # A bake that nothing but a script's text asks for never stops that script.
        asked = any(given[name] for name in ("model", "shapes", "replay", *_RUN_THE_ENGINE))
        with _survived(server.indirect and not asked and not dry_run, report):
            caches = serving.choose_caches(command, server, engine, cache_dir)
            report["cache_dir"] = caches.first.root
            allow_partial |= on_miss != "error" or bool(keep_going)
            remote = None if dry_run else store_named(store["remote"], store["remote_read_only"], for_server=True)
            settings = Options(work["jobs"], work["batch"], store=remote, allow_partial=allow_partial, for_server=True)
            look_up = partial(looked_up, cache_dir=caches.first.setting, store=remote, only_if_told=allow_partial)
            plans, planned = _plans(command, server, engine, flags, given, look_up)
            if dry_run:
                plans = [
                    answered(p, caches.first.setting, keep=False) if p.inputs and p.inputs.from_engine else p
                    for p in plans
                ]
                _show(plans, caches.first, command, work["memory_budget"], as_json)
                return
            if plans:
                report |= _bake(plans, caches, going, settings, work["memory_budget"])
            else:
                log.info("nothing is baked for this command. Cache: %s", caches.first.root)
            baked, whole = True, planned and bool(plans) and not report["gaps"]

    if caches is not None:
        setting = _usable(caches.first, report)
        command, added = serving.with_cache(command, server, setting), added | caches.variables(setting)
    known = {name: value for name, value in server.variables.items() if not UNKNOWN_VALUE.search(value or "")}
    # A server that may have to compile for itself has to be allowed to.
    refuse = on_miss == "error" and (whole if keep_going else baked)
    if on_miss == "error" and not refuse:
        log.warning("--on-miss error acts as warn, since the cache is not known to be whole")
    if on_miss:
        with _survived(going, report, "its compiles are not monitored"):
            refused = refused_jits((plan, caches.of(plan)) for plan in plans if caches) if refuse else []
            added |= starting.start(find_toolchain(server_variables(known)), names_all=True, refused=refused)
            added |= serving.site_variables()
            monitor = {name: value for name, value in added.items() if name == "DG_JIT_NVCC_COMPILER"}
            command = serving.with_values(command, server, monitor)
            theirs = read_command(command, server.engine, monitor).variables if server.variables else monitor
            if not monitor.items() <= theirs.items():
                log.warning("the command overrules %s, so its compiles are not monitored", *monitor)
    with _survived(True, report):
        added |= nvcc_variables(server_variables(known))
        # The plugin's own compiles would be refused, and its own calls would be recorded.
        added |= _plugin_variables(server, not (refuse or recording), given | work | store)
        if caches is not None:  # a script that starts the engine itself imports FlashInfer before any plugin
            placed, baked_others = place_other_jits(engine, server_variables(known))
            placed |= {MEND_VARIABLE: "1"} if baked_others else {}
            command, added = serving.with_values(command, server, placed), placed | added
    if as_json:
        with _survived(going, report, "this result is lost"):
            output.print_json(report)
    _become(program, command, added | {STARTED_VARIABLE: f"{os.getpid()} {time.time()}"})


def _bake(
    plans: list[Plan], caches: serving.ServerCaches, going: bool, settings: Options, budget: int | None
) -> dict[str, Any]:
    """Bake each plan into its server's folder. Returns the report's keys, with the counts of all the folders."""
    results, baked = [], []
    for cache in dict.fromkeys(map(caches.of, plans)):
        own = [plan for plan in plans if caches.of(plan) is cache]
        results.append(run_bake(job := Bake(own, (writable(cache) if going else cache).setting, settings, budget)))
        log.info("%s", summary(results[-1], job.plans))
        baked += job.plans
    counts = {name: sum(getattr(result, name) for result in results) for name in ("kernels", "compiled", "cached")}
    gaps = [gap for result in results for gap in result.gaps]
    return {**asdict(results[0]), **counts, **notes(baked), "gaps": gaps, "cache_dir": caches.first.root}


def _split(command: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Split a command into its leading NAME=VALUE words, which no shell is there to read, and the rest."""
    assignments = list(takewhile(ASSIGNMENT.match, command))
    return dict(word.split("=", 1) for word in assignments), list(command[len(assignments) :])


def _program(command: Sequence[str], must_exist: bool) -> str:
    assigned, words = _split(command)
    program = shutil.which(words[0], path=assigned.get("PATH")) if words else None
    if program is None and (must_exist or not words):
        name = hide_in_command(words or command)[0]
        raise InputError(f"found no program {name!r}; expected the server's command after `--`. Check PATH.")
    return program or words[0]


def _become(program: str, command: Sequence[str], added: dict[str, str]) -> NoReturn:
    assigned, words = _split(command)
    environment = {name: value for name, value in os.environ.items() if name} | added | assigned
    with suppress(OSError):
        sys.stdout.flush()
    signals.before_exec()
    try:
        try:
            os.execve(program, words, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # A script with no #! line, which a shell would run itself.
        os.execve("/bin/sh", ["sh", "--", program, *words[1:]], environment)
    except OSError as error:
        raise InputError(
            f"cannot start {program}: {error.strerror}. Check it, and the program on its #! line."
        ) from None


@contextmanager
def _survived(keep_going: bool, report: dict[str, Any], cost: str = "compiles what it lacks") -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # a fault of our own must not cost the server either
        if not keep_going:
            raise
        reason = hide(str(error) if isinstance(error, DgprecompileError) else f"{type(error).__name__}: {error}")
        log.warning("%s The server is started all the same, and %s.", reason, cost)
        report.setdefault("error", reason)


def _usable(cache: Cache, report: dict[str, Any]) -> str:
    with _survived(True, report, "is given the cache as it is"):
        if (own := writable(cache)) is not cache:
            log.info("%s is read-only, so the server reads it through %s, and compiles into that", cache.root, own.root)
        cache = with_safe_name(own)
    return cache.setting


def _plugin_variables(server: ServerCommand, by_default: bool, given: dict[str, Any]) -> dict[str, str]:
    """The variables that turn the plugin on and tell it what to cover.

    What the command itself sets wins over these, so the coverage is passed on even if the plugin seems off.
    """
    added = plugin_variables(given)
    if given["mode"] == "full" and os.environ.get("DGPRECOMPILE_MODE"):  # the option's default, which yields
        del added["DGPRECOMPILE_MODE"]
    if by_default and not os.environ.get("DGPRECOMPILE"):
        added["DGPRECOMPILE"] = "1"
    theirs = server_variables({**added, **server.variables})
    if server.engine and plugin_is_on(theirs) and (problem := left_out(server.engine, theirs)):
        log.warning("the server will run its own sweep: %s", problem)
    return added


def _read(command: Sequence[str], engine: str | None) -> ServerCommand:
    try:
        return read_command(command, engine)
    except InputError as error:  # the shell may well understand it
        log.warning("the command's script cannot be read: %s", error)
        return ServerCommand()


def _plans(
    command: Sequence[str],
    server: ServerCommand,
    engine: str,
    flags: str | None,
    given: dict[str, Any],
    look_up: Callable[[Plan], Plan],
) -> tuple[list[Plan], bool]:
    """The plans for a command, and whether they leave out no model that was named."""

    def planned(**own: Any) -> list[Plan]:
        plans, _ = options.make_plans((), **given | own, engine=engine, allow_empty=True, allow_partial=True)
        return list(map(look_up, plans))

    try:
        if server.flags:
            servers = read_servers(given["model"], flags or (), command, engine, None, None)
            if not (guessed := [line for each in servers if each.flags.assumed for line in each.flags.unknown]):
                return planned(command=command, flags=flags or ()), True
            log.warning("nothing is baked for the model, since %s", guessed[0])
        elif given["model"] or flags:
            if flags is None:
                log.warning(_NO_FLAGS)
            return planned(env=server.variables, flags=flags or (), entry_point=LLM_CLASS), flags is not None
    except UnknownArchitectureError:
        log.warning("the rules do not know this model, so nothing is baked for it; add --from-engine")
    except RemoteModelError as error:
        log.warning("%s Without it, the plugin (DGPRECOMPILE=1) bakes once the engine has the config.", error)
    except DgprecompileError as error:
        # A script or a launcher can change folders, variables and flags in ways that are not seen from here.
        if not server.indirect or given["model"] or given["from_engine"]:
            raise
        log.warning("the server inside this command is not planned: %s", error)
    by_rules = dict.fromkeys(_RUN_THE_ENGINE, False)
    plans = planned(model=None, **by_rules) if given["shapes"] or given["replay"] else []
    return plans, not (server.flags or given["model"])


def _show(plans: list[Plan], cache: Cache, command: Sequence[str], budget: int | None, as_json: bool) -> None:
    shown = hide_in_command(command, [plan.model for plan in plans])
    if as_json:
        described = [plan.to_json(budget) for plan in plans]
        output.print_json({"deployments": described, **notes(plans), "cache_dir": cache.root, "command": shown})
        return
    for plan in plans:
        plan_text.show(plan, budget)
    output.say(f"Would bake {output.counted(sum(len(plan.shapes) for plan in plans), 'shape')} into {cache.root}")
    output.say(f"Would run: {shlex.join(shown)}")
