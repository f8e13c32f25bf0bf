"""bake, plan and verify."""

import logging
from dataclasses import asdict
from typing import Any

import click

from dgprecompile.cache.manifests import key_for
from dgprecompile.cli import options, output
from dgprecompile.cli.bake_job import BakeJob
from dgprecompile.cli.jit_text import show_counts, warn_of_gaps
from dgprecompile.cli.plan_text import doubts, joined, show
from dgprecompile.core.errors import BakeError, IncompleteError, SetupError
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.plan import Plan
from dgprecompile.host.processes import shell_safe
from dgprecompile.pipeline import baking, cautions
from dgprecompile.pipeline.options import Options, store_named
from dgprecompile.pipeline.plugin_setup import say_how_to_start
from dgprecompile.pipeline.targets import group

log = logging.getLogger(__name__)

_NOTES = ("not_covered", "ignored_flags", "unchecked", "only_engine")


def notes(plans: list[Plan]) -> dict[str, list[str]]:
    return {name: joined(plans, name) for name in _NOTES}


def summary(result: baking.BakeResult) -> str:
    words = ("repaired", "adopted", "fetched", "reused", "uploaded")
    extras = [f", {getattr(result, word)} {word}" for word in words if getattr(result, word)]
    return (
        f"{output.counted(result.shapes, 'shape')}, {output.counted(result.kernels, 'kernel')}: "
        f"{result.compiled} compiled, {result.cached} cached{''.join(extras)}, "
        f"in {result.seconds:.1f} seconds. Cache: {result.cache_dir}"
    )


@click.command(cls=options.TakesServer)
@options.deployment
@options.shard
@options.store
def bake(cache_dir: str | None, as_json: bool, shard: tuple[int, int], **deployment: Any) -> int:
    """Compile every kernel that the cache lacks, and repair damaged ones."""
    work = options.take_work(deployment)
    skipped: list[str] = []
    remote = store_named(deployment.pop("remote"), deployment.pop("remote_read_only"))
    job, memory_budget = BakeJob(cache_dir, shard=shard, remote=remote, fills_store=True, **work), work["memory_budget"]
    plans = options.make_plans(**deployment, on_skip=skipped.append, rehearsal=job.rehearsal)
    for line in cautions.unexpanded_tildes(plans, cache_dir):
        log.warning("%s", line)
    try:
        result, failure = job.finish(plans), None
    except IncompleteError as error:
        result, failure = error.result, str(error)
    if not shell_safe(result.cache_dir):
        log.warning(
            "hits work in this folder, but on a miss DeepGEMM hands its path to a shell unquoted; prefer a plain one"
        )
    if as_json:
        output.print_json({**asdict(result), **notes(plans), "skipped": skipped, **_failed(failure)})
    else:
        output.say(summary(result))
        show_counts(result.jits)
        if memory_budget is not None:
            output.say(f"{result.loadable} of them can be loaded within {output.size(memory_budget)}.")
    if not failure and shard[1] == 1:
        say_how_to_start(plans, cache_dir, deployment | work)
    return _status(failure)


def _failed(failure: str | None) -> dict[str, Any]:
    """The keys that a result has besides its own, when it is incomplete."""
    return {"error": failure, "exit_status": BakeError.exit_status} if failure else {}


def _status(failure: str | None) -> int:
    if failure:
        output.say(f"dgprecompile: error: {failure}", err=True)
    return BakeError.exit_status if failure else 0


def _cache_key(plans: list[Plan]) -> str | None:
    """None where DeepGEMM or nvcc is missing, since the kernels depend on both."""
    try:
        keys = sorted(key_for(target.stack.fingerprint, target.everything) for target in group(plans))
        keys += sorted(found.others.key for plan in plans for found in plan.rehearsals if found.others)
    except SetupError:
        return None
    return f"dgprecompile-{digest(keys)[:32]}"


@click.command("plan", cls=options.TakesServer)
@options.deployment
@options.shard
@click.option("--kernels", is_flag=True, help="Also count the kernels and those cached, and estimate the bake's time.")
def show_plan(cache_dir: str | None, kernels: bool, as_json: bool, **deployment: Any) -> int:
    """Show the shapes and Ms that the server will call, and a key for CI caches."""
    work, (index, shards) = options.take_work(deployment), deployment.pop("shard")
    skipped: list[str] = []
    plans = options.make_plans(**deployment, on_skip=skipped.append, rehearsal={"cache_dir": cache_dir})
    failure = "; ".join(joined(plans, "failures"))
    key, counts = _cache_key(plans), {}
    if key and shards > 1:
        key += f"-{index}of{shards}"
    if kernels:
        from dgprecompile.pipeline.counting import count_kernels

        cautions.require_kernels(plans)
        with output.progress() as progress:
            settings = Options(work["jobs"], work["batch"], (index, shards), progress)
            counts = count_kernels(plans, cache_dir, settings)._asdict()
    if as_json:
        described = [plan.to_json(work["memory_budget"]) for plan in plans]
        # Several GPUs of one deployment keep the keys that one has.
        report = {} if deployment["deployments"] else described[-1]
        if deployment["deployments"] or len(plans) > 1:
            shapes = [shape for plan in described for shape in plan["shapes"]]
            report = {**report, "shapes": shapes, **notes(plans), "deployments": described, "skipped": skipped}
        output.print_json({**report, "cache_key": key, **counts, **_failed(failure)})
        return _status(failure)
    for plan in plans:
        show(plan, work["memory_budget"])
    if counts:
        output.say(
            f"{output.counted(counts['kernels'], 'kernel')}, {counts['cached']} cached. "
            f"A bake would take about {counts['estimated_seconds']:.0f} seconds here."
        )
    output.say(f"Cache key: {key or 'unknown here, since it depends on DeepGEMM and nvcc'}")
    return _status(failure)


@click.command(cls=options.TakesServer)
@options.deployment
@click.option("--on-gpu", is_flag=True, help="Also run each kernel on the GPU, against a torch reference.")
def verify(cache_dir: str | None, on_gpu: bool, as_json: bool, **deployment: Any) -> int:
    """Make every call with the compiler forbidden, and check each cubin."""
    from dgprecompile.pipeline import verifying

    jobs = options.take_work(deployment)["jobs"]
    skipped: list[str] = []
    plans = options.make_plans(**deployment, on_skip=skipped.append, rehearsal={"cache_dir": cache_dir, "keep": False})
    cautions.require_kernels(plans)
    for line in cautions.other_host(plans):
        log.warning("%s", line)
    with output.progress() as progress:
        result = verifying.verify(plans, cache_dir, jobs=jobs, on_gpu=on_gpu, progress=progress)
    warn_of_gaps(result.jits)
    tildes = cautions.unexpanded_tildes(plans, cache_dir)
    if as_json:
        output.print_json(
            {**asdict(result), "problems": [*tildes, *result.problems], **notes(plans), "skipped": skipped}
        )
        for line in result.differences:
            log.info("%s", line)
    else:
        checked = f", {result.checked_on_gpu} compared on the GPU, {result.wrong} wrong" if on_gpu else ""
        kernels = output.counted(result.kernels, "kernel")
        output.say(f"{kernels}: {result.missing} missing, {result.corrupt} corrupt{checked}. Cache: {result.cache_dir}")
        show_counts(result.jits)
        output.bullets("Kernels", result.problems, most=8)
        output.bullets("What differs from the bake", result.differences)
        output.bullets("Not covered", joined(plans, "not_covered"))
        output.bullets("Unchecked", doubts(plans))
        if not result.ok:
            output.say("Run `dgprecompile bake` with the same options, in the server's environment.")
    for line in tildes:
        log.error("%s", line)
    return 0 if result.ok and not tildes else 1


COMMANDS = (bake, show_plan, verify)
