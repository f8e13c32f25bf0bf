"""The options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from dgprecompile.core.errors import InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.sizes import parse_size
from dgprecompile.engines import ENGINES
from dgprecompile.planning.mlists import MODES
from dgprecompile.planning.planner import plan

Command = TypeVar("Command", bound=Callable[..., Any])


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if found is None or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError(f"found {text!r}; expected I/N with I within 1..N, such as 2/4.")
    return int(found[1]), int(found[2])


def combine(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
engine = click.option(
    "--engine", type=click.Choice(list(ENGINES), case_sensitive=False), help="Default: the one installed, else sglang."
)
gpu = click.option(
    "--gpu", metavar="NAME", help="h100, h200, h20, b200, sm90:114, ... Default: the GPU present, else H100/H200."
)
cache_dir = click.option("--cache-dir", metavar="DIR", help="Default: the folder that the engine reads.")
cache = combine(cache_dir, engine, as_json)
shard = click.option(
    "--shard", type=_parse_shard, default="1/1", metavar="I/N", help="Compile only the I-th of N shares of the kernels."
)
work = combine(
    click.option(
        "--jobs", type=click.IntRange(1, 4096), metavar="N", help="Default: all the cores and memory allowed."
    ),
    click.option("--no-batch", is_flag=True, help="Compile each kernel with DeepGEMM's own command."),
    click.option(
        "--memory-budget", type=parse_size, metavar="SIZE", help="Mark what can be loaded in this much GPU memory."
    ),
)
coverage = combine(
    click.option("--shape", "shapes", multiple=True, metavar="KIND:NxK[xGROUPS]", help="Add a shape; repeatable."),
    click.option("--replay", multiple=True, metavar="FILE", help="Add the calls of a recording; repeatable."),
    gpu,
    click.option(
        "--mode", type=click.Choice(MODES), default="full", help="Every M (the default), or a sample above 1024."
    ),
    click.option("--max-m", type=int, metavar="N", help="Replace the top of every M-list."),
    click.option("--num-sms", type=int, multiple=True, metavar="N", help="Also cover this SM count; repeatable."),
)
deployment = combine(
    click.option("--model", metavar="MODEL", help="A folder, a config file or a Hub id."),
    click.option("--revision", metavar="REV", help="The Hub revision."),
    click.option("--deployments", metavar="FILE", help="A TOML file of models, flags and GPUs, in place of --model."),
    coverage,
    click.option("--allow-empty", is_flag=True, help="Accept a model that makes no DeepGEMM calls."),
    work,
    cache,
    click.argument("flags", nargs=-1, type=click.UNPROCESSED, metavar="[SERVER FLAGS]"),
)


def take_work(given: dict[str, Any]) -> dict[str, Any]:
    """Removes the options in `work`, and returns them as `bake` takes them."""
    return {"jobs": given.pop("jobs"), "batch": not given.pop("no_batch"), "memory_budget": given.pop("memory_budget")}


def make_plans(deployments: str | None, **options: Any) -> list[Plan]:
    if deployments is None:
        return [plan(**options)]
    from dgprecompile.planning.fleet import read_fleet

    own = [options.pop(name) for name in ("model", "flags", "shapes", "replay", "revision")]
    if any(own):
        raise InputError("--deployments names its own models, flags and shapes. Move the others into that file.")
    return read_fleet(Path(deployments), options)
