"""The options that several commands share."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from dgprecompile.cache.local import Cache
from dgprecompile.cli.near_misses import refuse_near_misses
from dgprecompile.core.errors import InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.sizes import parse_size
from dgprecompile.engines import ENGINES, installed_engines, only_engine
from dgprecompile.engines.command import is_command, read_command
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.pipeline.options import store_named
from dgprecompile.planning.mlists import MODES
from dgprecompile.planning.planner import plan_each

if TYPE_CHECKING:
    from dgprecompile.cache.store import Store

Command = TypeVar("Command", bound=Callable[..., Any])


class TakesServer(click.Command):
    """Takes a server's flags among its own options, or the server's whole command."""

    ignore_unknown_options = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = args.index("--") if "--" in args else len(args)
        command = args[own + 1 :] if is_command(args[own + 1 :]) else None
        args_before = set(args[:own])
        rest = super().parse_args(ctx, args[:own] if command else args)
        refuse_near_misses([word for word in ctx.params.get("flags") or () if word in args_before], ctx)
        if not command and is_command(flags := ctx.params.get("flags") or ()) and read_command(flags).engine:
            command, ctx.params["flags"] = list(flags), ()
        ctx.params["command"] = command
        return rest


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
gpus = click.option(
    "--gpu",
    multiple=True,
    metavar="NAME",
    help="h100, h200, b200, gb300, sm90:114, ...; repeatable. Default: the GPU present, else H100/H200.",
)
cache_dir = click.option("--cache-dir", metavar="DIR", help="Default: the folder that the engine reads.")
cache = combine(cache_dir, engine, as_json)
allow_partial = click.option(
    "--allow-partial", is_flag=True, help="Accept a cache that may leave the server something to compile."
)
shard = click.option(
    "--shard", type=_parse_shard, default="1/1", metavar="I/N", help="Compile only the I-th of N parts of the kernels."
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
remote = click.option("--remote", metavar="URL", help="Do this for a store, in place of the cache.")
store = combine(
    click.option("--remote", metavar="URL", help="Share kernels through this folder, s3://, gs:// or https:// store."),
    click.option("--remote-read-only", is_flag=True, help="Fetch from the store, and upload nothing."),
)
coverage = combine(
    click.option(
        "--from-engine/--no-from-engine",
        default=None,
        help="Also ask the installed engine, by running it with no GPU. Default: where the rules leave gaps.",
    ),
    click.option("--all-jits", is_flag=True, help="Also cover Triton, FlashInfer and others. Implies --from-engine."),
    click.option("--multi-gpu-graphs", is_flag=True, help="Store torch.compile's graphs for several GPUs too."),
    click.option("--shape", "shapes", multiple=True, metavar="KIND:NxK[xGROUPS]", help="Add a shape; repeatable."),
    click.option("--replay", multiple=True, metavar="FILE", help="Add the calls of a recording; repeatable."),
    gpus,
    click.option(
        "--mode", type=click.Choice(MODES), default="full", help="Every M (the default), or a sample above 1024."
    ),
    click.option("--max-m", type=int, metavar="N", help="Replace the top of every M-list."),
    click.option("--num-sms", type=int, multiple=True, metavar="N", help="Also cover this SM count; repeatable."),
)
deployment = combine(
    click.option("--model", metavar="MODEL", help="A folder, a config file or a Hub id."),
    click.option("--revision", metavar="REV", help="The Hub revision."),
    click.option(
        "--deployments",
        multiple=True,
        metavar="FILE",
        help="TOML, Kubernetes or Compose YAML, or a script, in place of --model; repeatable.",
    ),
    click.option("--only", multiple=True, metavar="NAME", help="Take only this one of the deployments; repeatable."),
    coverage,
    click.option("--allow-empty", is_flag=True, help="Accept a model that makes no DeepGEMM calls."),
    allow_partial,
    work,
    cache,
    click.argument("flags", nargs=-1, type=click.UNPROCESSED, metavar="[SERVER FLAGS | -- COMMAND]"),
)


def named_cache(cache_dir: str | None, engine: str | None) -> Cache:
    """The cache in `cache_dir`, which needs no engine, or else the engine's."""
    return open_cache(cache_dir, engine or (only_engine().name if cache_dir is None and installed_engines() else None))


def typed_store(url: str | None, read_only: bool = True) -> "Store | None":
    """The store that `--remote` names, never the variable's, for a command that works on it in place of the cache."""
    if url is not None and not url.strip():
        raise InputError("--remote is empty; expected a store. Leave it out to work on the cache.")
    return store_named(url or "", read_only)


def take_work(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the options in `work`, and return them as `bake` takes them."""
    return {"jobs": given.pop("jobs"), "batch": not given.pop("no_batch"), "memory_budget": given.pop("memory_budget")}


def make_plans(deployments: Sequence[str], only: Sequence[str] = (), **options: Any) -> tuple[list[Plan], list[str]]:
    """Plan by the rules from the command line's options. Also returns why any deployment was skipped."""
    if (options.get("all_jits") or options.get("multi_gpu_graphs")) and options.get("from_engine") is False:
        raise InputError("--all-jits has to run the engine, which --no-from-engine forbids. Give one of them.")
    if not deployments:
        if only:
            raise InputError("--only chooses among the deployments of a file; found none. Give --deployments too.")
        return plan_each(**options), []
    from dgprecompile.planning.fleet import read_fleets

    own = [options.pop(name, None) for name in ("flags", "command", "shapes", "replay", "revision")]
    if any(own):
        raise InputError("--deployments names its own models, flags and shapes. Move the others into that file.")
    return read_fleets(deployments, options, only)
