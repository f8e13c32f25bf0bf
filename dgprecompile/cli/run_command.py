"""run: bake for a server's command, then become that server."""

import logging
import os
import shutil
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dgprecompile.cli import options, output
from dgprecompile.cli.plan_commands import run_bake, summary
from dgprecompile.core.errors import InputError
from dgprecompile.engines import choose_engine
from dgprecompile.models.families import UnknownArchitectureError
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.planning.planner import plan
from dgprecompile.tracing.recording import prepare

log = logging.getLogger(__name__)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--on-miss", type=click.Choice(["warn", "error"]), help="Log each later compile, or refuse it.")
@click.option("--record", metavar="FILE", help="Note each distinct DeepGEMM call of every rank in this file.")
@click.option("--model", metavar="MODEL", help="A config to plan from, in place of the command's model.")
@options.coverage
@options.work
@options.cache
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- SERVER COMMAND")
def run(command: tuple[str, ...], model: str | None, engine: str | None, as_json: bool, **coverage: Any) -> None:
    """Bake what a server's command needs, point the engine at the cache, and become the server."""
    from dgprecompile.engines.command import read_command
    from dgprecompile.pipeline.serving import check_cache_path, server_environment

    on_miss, record, cache_dir = (coverage.pop(name) for name in ("on_miss", "record", "cache_dir"))
    work = options.take_work(coverage)
    program = shutil.which(command[0])
    if program is None:
        raise InputError(f"found no program {command[0]!r}; expected the server's command after `--`. Check PATH.")
    server = read_command(command, engine)
    engine = choose_engine(engine or server.engine).name
    cache = open_cache(cache_dir, engine)
    check_cache_path(cache)
    if record is not None:
        prepare(Path(record))

    def make_plans(with_model: bool) -> list[Any]:
        if with_model and (model or server.flags):
            flags = server.without_model() if model else server.flags
            return [plan(model, flags, engine=engine, allow_empty=True, **coverage)]
        given = coverage["shapes"] or coverage["replay"]
        return [plan(engine=engine, allow_empty=True, **coverage)] if given else []

    try:
        plans = make_plans(with_model=True)
    except UnknownArchitectureError:
        log.warning("the planner does not know this model; record its calls with --record, and pass them to --replay")
        plans = make_plans(with_model=False)
    report: dict[str, Any] = {"kernels": 0, "compiled": 0, "cached": 0, "seconds": 0.0, "cache_dir": cache.root}
    if plans:
        result = run_bake(plans, cache.setting, **work)
        log.info("%s", summary(result))
        report = asdict(result)
    else:
        log.info("nothing is baked for this command. Cache: %s", cache.root)
    environment = server_environment(cache, on_miss, None if record is None else Path(record))
    if as_json:
        output.print_json(report)
    sys.stdout.flush()
    # Python ignores these two, and the server would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, command, environment)
