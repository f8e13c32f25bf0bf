"""bake, plan and verify."""

import logging
from dataclasses import asdict
from typing import Any

import click

from dgprecompile.cache.manifests import key_for
from dgprecompile.cli import options, output
from dgprecompile.core.errors import SetupError
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.plan import Plan
from dgprecompile.host.processes import shell_safe
from dgprecompile.pipeline import baking
from dgprecompile.pipeline.targets import group

log = logging.getLogger(__name__)

_SERVER_FLAGS = {"ignore_unknown_options": True}


def _joined(plans: list[Plan], field: str) -> list[str]:
    return list(dict.fromkeys(line for plan in plans for line in getattr(plan, field)))


def run_bake(plans: list[Plan], cache_dir: str | None, **settings: Any) -> baking.BakeResult:
    if ignored := _joined(plans, "ignored_flags"):
        log.info("ignored, since they change no kernel: %s", " ".join(ignored))
    for line in _joined(plans, "not_covered"):
        log.warning("not covered: %s", line)
    if not any(plan.shapes for plan in plans):
        log.info("there are no DeepGEMM calls, so there is nothing to bake")
    with output.progress() as progress:
        return baking.bake(plans, cache_dir, progress=progress, **settings)


def summary(result: baking.BakeResult) -> str:
    extras = [
        f", {count} {word}" for count, word in ((result.repaired, "repaired"), (result.adopted, "adopted")) if count
    ]
    return (
        f"{output.counted(result.shapes, 'shape')}, {output.counted(result.kernels, 'kernel')}: "
        f"{result.compiled} compiled, {result.cached} cached{''.join(extras)}, "
        f"in {result.seconds:.1f} seconds. Cache: {result.cache_dir}"
    )


@click.command(context_settings=_SERVER_FLAGS)
@options.deployment
@options.shard
def bake(cache_dir: str | None, as_json: bool, shard: tuple[int, int], **deployment: Any) -> None:
    """Compile every kernel that the cache lacks, and repair damaged ones."""
    work = options.take_work(deployment)
    plans, memory_budget = options.make_plans(**deployment), work["memory_budget"]
    result = run_bake(plans, cache_dir, shard=shard, **work)
    if not shell_safe(result.cache_dir):
        log.warning(
            "hits work in this folder, but on a miss DeepGEMM hands its path to a shell unquoted; prefer a plain one"
        )
    if as_json:
        output.print_json(
            {**asdict(result), **{name: _joined(plans, name) for name in ("not_covered", "ignored_flags")}}
        )
        return
    output.say(summary(result))
    if memory_budget is not None:
        output.say(f"{result.loadable} of them can be loaded within {output.size(memory_budget)}.")


def _cache_key(plans: list[Plan]) -> str | None:
    """None where DeepGEMM or nvcc is missing, since the kernels depend on both."""
    try:
        keys = sorted(key_for(target.stack.fingerprint, target.requests) for target in group(plans))
    except SetupError:
        return None
    return f"dgprecompile-{digest(keys)[:32]}"


def _show(described: dict[str, Any], plan: Plan, budget: int | None) -> None:
    spec = "" if plan.gpu.name == plan.gpu.spec else f" ({plan.gpu.spec})"
    output.say(f"{plan.deployment}, on {plan.gpu.name}{spec}\n")
    rows = [["layer", "kind", "N", "K", "groups", "M range", "warmup memory", "at launch", ""]]
    for planned, shape in zip(plan.shapes, described["shapes"], strict=True):
        notes = [planned.shape.options]
        if shape["m_count"] != shape["max_m"]:
            notes.append(f"{shape['m_count']} Ms")
        if budget is not None and shape["loadable_max_m"] < shape["max_m"]:
            notes.append(f"over budget from M = {shape['loadable_max_m'] + 1}")
        weightless = shape["kind"] == "recorded" and shape["k"] == 1
        rows.append(
            [
                ", ".join(layer.removeprefix("self_attn.") for layer in planned.layers),
                shape["kind"],
                *("" if weightless else str(shape[key]) for key in ("n", "k", "groups")),
                "as seen" if weightless and shape["max_m"] == 1 else f"{shape['min_m']}..{shape['max_m']}",
                *(output.size(shape[key]) for key in ("memory_bytes", "load_bytes")),
                ", ".join(note for note in notes if note),
            ]
        )
    if plan.shapes:
        output.table(rows, right=range(2, 8))
    else:
        output.say("No DeepGEMM calls.")
    output.say()
    if not plan.not_covered:
        output.say("Not covered: nothing.")
    output.bullets("Not covered", plan.not_covered)
    output.bullets("Not run by DeepGEMM", plan.not_deep_gemm)
    if plan.ignored_flags:
        output.say(f"Ignored flags: {' '.join(plan.ignored_flags)}")


@click.command("plan", context_settings=_SERVER_FLAGS)
@options.deployment
@options.shard
def show_plan(cache_dir: str | None, as_json: bool, **deployment: Any) -> None:
    """Show the shapes and Ms that the server will call, and a key for CI caches."""
    memory_budget = options.take_work(deployment)["memory_budget"]
    index, shards = deployment.pop("shard")
    plans = options.make_plans(**deployment)
    described, key = [plan.to_json(memory_budget) for plan in plans], _cache_key(plans)
    if key and shards > 1:
        key += f"-{index}of{shards}"
    if as_json and deployment["deployments"] is None:
        output.print_json({**described[0], "cache_key": key})
    elif as_json:
        shapes = [shape for plan in described for shape in plan["shapes"]]
        output.print_json(
            {"shapes": shapes, "not_covered": _joined(plans, "not_covered"), "deployments": described, "cache_key": key}
        )
    else:
        for plan, description in zip(plans, described, strict=True):
            _show(description, plan, memory_budget)
            output.say()
        output.say(f"Cache key: {key or 'unknown here, since it depends on DeepGEMM and nvcc'}")


@click.command(context_settings=_SERVER_FLAGS)
@options.deployment
@click.option("--on-gpu", is_flag=True, help="Also run each kernel on the GPU, against a torch reference.")
def verify(cache_dir: str | None, on_gpu: bool, as_json: bool, **deployment: Any) -> int:
    """Make every call with the compiler forbidden, and check each cubin."""
    from dgprecompile.pipeline import verifying

    jobs = options.take_work(deployment)["jobs"]
    plans = options.make_plans(**deployment)
    with output.progress() as progress:
        result = verifying.verify(plans, cache_dir, jobs=jobs, on_gpu=on_gpu, progress=progress)
    if as_json:
        output.print_json({**asdict(result), "not_covered": _joined(plans, "not_covered")})
        for line in result.differences:
            log.info("%s", line)
    else:
        checked = f", {result.checked_on_gpu} compared on the GPU, {result.wrong} wrong" if on_gpu else ""
        kernels = output.counted(result.kernels, "kernel")
        output.say(f"{kernels}: {result.missing} missing, {result.corrupt} corrupt{checked}. Cache: {result.cache_dir}")
        output.bullets("Kernels", result.problems, most=8)
        output.bullets("What differs from the bake", result.differences)
        output.bullets("Not covered", _joined(plans, "not_covered"))
        if result.missing or result.corrupt:
            output.say("Run `dgprecompile bake` with the same options, in the server's environment.")
    return 0 if result.ok else 1


COMMANDS = (bake, show_plan, verify)
