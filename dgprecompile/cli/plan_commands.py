"""The commands `bake`, `plan` and `verify`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import click

from dgprecompile.cli import options, output
from dgprecompile.cli.plan_text import ASSUMED, harmless_flags, joined, show
from dgprecompile.core.errors import BakeError, IncompleteError, InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.secrets import hide
from dgprecompile.pipeline import cautions
from dgprecompile.pipeline.bake import Bake, BakeResult
from dgprecompile.pipeline.options import Options, store_named
from dgprecompile.pipeline.plugin_setup import say_how_to_start

log = logging.getLogger(__name__)

_NOTES = ("not_covered", "ignored_flags", "only_engine")


def notes(plans: list[Plan]) -> dict[str, Any]:
    """The keys that say what a result is for, and what it leaves out."""
    gpus = ", ".join(dict.fromkeys(plan.gpu.name for plan in plans))
    return {
        "gpu": gpus,
        "gpu_assumed": any(p.gpu_assumed for p in plans),
        **{name: joined(plans, name) for name in _NOTES},
        "unchecked": joined(plans, "unchecked") + joined(plans, "unknown"),
    }


def summary(result: BakeResult, plans: Sequence[Plan] = ()) -> str:
    words = ("repaired", "adopted", "fetched", "reused", "uploaded")
    extras = [f", {getattr(result, word)} {word}" for word in words if getattr(result, word)]
    assumed = f"{ASSUMED}. " * any(plan.gpu_assumed for plan in plans)
    return (
        f"{output.counted(result.shapes, 'shape')}, {output.counted(result.kernels, 'kernel')}: "
        f"{result.compiled} compiled, {result.cached} cached{''.join(extras)}, "
        f"in {result.seconds:.1f} seconds. {assumed}Cache: {result.cache_dir}"
    )


def run_bake(job: Bake) -> BakeResult:
    """Run a bake with its progress and its warnings shown."""
    if harmless := harmless_flags(job.plans):
        log.info("ignored, since they change no kernel: %s", " ".join(harmless))
    with output.progress() as progress:
        result = job.run(progress)
    if not any(plan.requests or plan.rehearsals for plan in job.plans):
        log.info("there are no DeepGEMM calls, so there is nothing to bake")
    for gap in result.gaps:
        log.warning("%s", gap)
    return result


@click.command(cls=options.TakesServer)
@options.deployment
@options.shard
@options.store
def bake(cache_dir: str | None, as_json: bool, shard: tuple[int, int], allow_partial: bool, **deployment: Any) -> int:
    """Compile every kernel that the cache lacks, and repair damaged ones."""
    work = options.take_work(deployment)
    remote = store_named(deployment.pop("remote"), deployment.pop("remote_read_only"))
    plans, skipped = options.make_plans(**deployment, allow_partial=allow_partial)
    settings = Options(work["jobs"], work["batch"], shard, store=remote, allow_partial=allow_partial)
    job = Bake(plans, cache_dir, settings, work["memory_budget"])
    try:
        result, failure = run_bake(job), None
    except IncompleteError as error:
        result, failure = error.result, hide(str(error))
    plans = job.plans
    if as_json:
        output.print_json({**asdict(result), **notes(plans), "skipped": skipped, **_failed(failure)})
    else:
        output.say(summary(result, plans))
        output.show_counts(result.jits, result.left_to_server)
        _show_names(result.names)
        if work["memory_budget"] is not None:
            output.say(f"{result.loadable} of them can be loaded within {output.size(work['memory_budget'])}.")
    if not failure and shard[1] == 1:
        say_how_to_start(plans, cache_dir, deployment | work)
    return _status(failure)


def _show_names(names: Sequence[str]) -> None:
    for name in names:
        output.say(f"Deployment: {name}")


def _failed(failure: str | None) -> dict[str, Any]:
    """The keys that a result has besides its own, when it is incomplete."""
    return {"error": failure, "exit_status": BakeError.exit_status} if failure else {}


def _status(failure: str | None) -> int:
    if failure:
        output.say(f"dgprecompile: error: {failure}", err=True)
    return BakeError.exit_status if failure else 0


def _all_of(described: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge the JSON of several plans into the keys of one. Each shape names its own GPU."""
    report: dict[str, Any] = {}
    for key, first in described[0].items():
        values = [plan[key] for plan in described]
        if isinstance(first, list):
            items = [item for value in values for item in value]
            report[key] = items if key == "shapes" else list(dict.fromkeys(items))
        else:
            report[key] = any(values) if isinstance(first, bool) else ", ".join(dict.fromkeys(values))
    return report | {"source": report["source"] if "," not in report["source"] else "rules+engine"}


@click.command("plan", cls=options.TakesServer)
@options.deployment
@options.shard
@click.option("--remote", metavar="URL", help="With --kernels, count what a bake would fetch from this store.")
@click.option("--kernels", is_flag=True, help="Also count the kernels and those cached, and estimate the bake's time.")
def show_plan(cache_dir: str | None, kernels: bool, as_json: bool, **deployment: Any) -> int:
    """Show the shapes and Ms that the server will call, and a key for CI caches."""
    from dgprecompile.pipeline.plan import cache_key, count_kernels, with_required_answers

    work, (index, shards) = options.take_work(deployment), deployment.pop("shard")
    store = store_named(deployment.pop("remote"), read_only=True)
    settings = Options(work["jobs"], work["batch"], (index, shards), store=store)
    plans, skipped = options.make_plans(**deployment)
    plans = with_required_answers(plans, cache_dir, settings)
    failure = None if deployment["allow_partial"] else "; ".join(joined(plans, "failures"))
    key, counts = cache_key(plans), {}
    if key and shards > 1:
        key += f"-{index}of{shards}"
    if kernels:
        cautions.require_kernels(plans)
        with output.progress() as progress:
            counts = count_kernels(plans, cache_dir, replace(settings, progress=progress))
    if as_json:
        described = [plan.to_json(work["memory_budget"]) for plan in plans]
        report = {**_all_of(described), "deployments": described, "skipped": skipped}
        output.print_json({**report, "cache_key": key, **counts, **_failed(failure)})
        return _status(failure)
    for plan in plans:
        show(plan, work["memory_budget"])
    if counts:
        output.say(
            f"{output.counted(counts['kernels'], 'kernel')}, {counts['cached']} cached"
            + f", {counts['in_store']} to fetch" * bool(store)
            + f". A bake would take about {counts['estimated_seconds']:.0f} seconds here."
        )
    output.say(f"Cache key: {key or 'unknown here, since it depends on DeepGEMM and nvcc'}")
    return _status(failure)


@click.command(cls=options.TakesServer)
@options.deployment
@click.option("--on-gpu", is_flag=True, help="Also run each kernel on the GPU, against a torch reference.")
@click.option("--compare-graphs", is_flag=True, help="Also start the server, and compare the graphs that it compiles.")
@options.remote
def verify(
    cache_dir: str | None, on_gpu: bool, compare_graphs: bool, as_json: bool, allow_partial: bool, **deployment: Any
) -> int:
    """Make every call with the compiler forbidden, and check each cubin."""
    from dgprecompile.pipeline.verify import Verification

    jobs, store = options.take_work(deployment)["jobs"], options.typed_store(deployment.pop("remote"))
    if compare_graphs and not deployment["command"]:
        raise InputError("--compare-graphs starts the server; found no command. Give its whole command after --.")
    deployment["all_jits"] |= compare_graphs
    plans, skipped = options.make_plans(**deployment, needs_gpu=True, allow_partial=allow_partial)
    with output.progress() as progress:
        job = Verification(plans, cache_dir, Options(jobs, progress=progress, store=store, allow_partial=allow_partial))
        result = job.run(on_gpu, deployment["command"] if compare_graphs else ())
    if as_json:
        place = {"cache_dir": None, "remote": str(store.remote)} if store else {}
        output.print_json({**asdict(result), **place, **notes(job.plans), "skipped": skipped})
        for line in result.differences:
            log.info("%s", line)
    else:
        checked = f", {result.checked_on_gpu} compared on the GPU, {result.wrong} wrong" if on_gpu else ""
        kernels = output.counted(result.kernels, "kernel")
        where = f"Store: {store.remote}" if store else f"Cache: {result.cache_dir}"
        output.say(f"{kernels}: {result.missing} missing, {result.corrupt} corrupt{checked}. {where}")
        output.show_counts(result.jits, result.left_to_server, folders=not store)
        _show_names(result.names)
        absent = [problem for problem in result.problems if problem not in result.gaps]
        if result.compared_graphs:
            graphs = output.counted(result.compared_graphs, "graph")
            output.say(f"The server compiled {graphs}: {len(absent)} not as in the bake.")
        output.bullets("Graphs" if result.compared_graphs else "Kernels", absent, most=8)
        output.bullets("What differs from the bake", result.differences)
        output.bullets("Why the server may still compile", result.gaps)
        if absent and result.compared_graphs:
            output.say("Unless those are left to the server, do not serve these graphs: delete torch_compile's cache.")
        elif absent and store:
            output.say("Run `dgprecompile bake` with the same options. An empty cache also replaces damaged objects.")
        elif absent:
            output.say("Run `dgprecompile bake` with the same options, in the server's environment.")
        elif not result.ok:
            output.say("--allow-partial accepts that.")
    return 0 if result.ok else 1
