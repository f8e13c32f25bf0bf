"""Reasons why a server will miss a cache, or fail on it, although the plan is whole and all of it is baked."""

import os
import platform
from collections.abc import Iterator, Sequence

from dgprecompile.cache.files import can_write
from dgprecompile.cache.local import Cache
from dgprecompile.cache.placing import misplaced
from dgprecompile.cache.roots import made_at_import, under_one_root
from dgprecompile.core.errors import SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.switches import ROOT_VARIABLE, plugin_is_on, plugin_is_refused
from dgprecompile.core.variables import server_variables
from dgprecompile.engines import choose_engine, find_library
from dgprecompile.host.library import engine_version, package_folder
from dgprecompile.host.processes import shell_safe
from dgprecompile.jits import OTHER_JITS
from dgprecompile.pipeline.folders import variables_of
from dgprecompile.pipeline.plugin_setup import left_out
from dgprecompile.pipeline.server_folders import is_writable
from dgprecompile.pipeline.survey import Survey

_OR_THE_PLUGIN = "or set DGPRECOMPILE=1 here and for the server, whose plugin then mends this"


def require_kernels(plans: Sequence[Plan]) -> None:
    """Refuse a DeepGEMM that has no kernels for a plan's GPU. Discovery would fail too, but blame the dry device."""
    for plan in (plan for plan in plans if plan.shapes and plan.gpu.major > 10):
        library, header = find_library(plan.engine), plan.gpu.architecture.gemm_header
        if not os.path.isfile(f"{library.folder}/include/deep_gemm/impls/{header}.cuh"):
            raise SetupError(
                f"DeepGEMM {library.version} has no kernels for {plan.gpu.name} ({plan.gpu.spec}). "
                "Install the later release that the server uses."
            )


def of_the_machine(plan: Plan, fills_store: bool = False) -> Iterator[str]:
    """How this machine differs from any on which the server can run."""
    engine, here = choose_engine(plan.engine), platform.machine()
    if plan.requests and engine.own_deep_gemm and not package_folder(engine.name):
        yield (
            f"{engine.title} is not installed here, and loads a DeepGEMM of its own, whose kernels and keys differ "
            f"from those of this one ({find_library(engine.name).version}). Bake with the server's own Python."
        )
    elif plan.inputs and plan.inputs.wanted and not package_folder(engine.name):
        yield f"{engine.title} is not installed here, so it cannot be asked. Bake with the server's own Python."
    if not plan.gpu.arm_host or here == "aarch64":
        return
    remedy = f"{plan.gpu.name} has an aarch64 host, and this one is {here}. Bake on an aarch64 machine, with no GPU"
    if plan.all_jits:
        yield f"the other JITs build libraries for this host's CPU. {remedy}."
    elif plan.requests and find_library(plan.engine).jit.whole_version_in_key and not fills_store:
        yield (
            f"DeepGEMM's keys hold all of `nvcc --version`, which differs between CPUs. {remedy}, or bake into a "
            "store (--remote), from which the server reuses the machine code."
        )


def _why_no_entry_point(plan: Plan) -> str | None:
    """Why a plan's server will not call our entry point, or will find it turned off."""
    from importlib.metadata import entry_points

    engine, variables = choose_engine(plan.engine), variables_of(plan)
    if plugin_is_refused(variables):
        return "DGPRECOMPILE is 0. Unset it."
    if package_folder(engine.name) and not entry_points(group=engine.part("plugin").ENTRY_POINTS, name="dgprecompile"):
        return "dgprecompile is on the path, but its entry points are not. Install it with pip."
    return left_out(engine.name, variables)


def is_mended(plan: Plan) -> bool:
    """Whether the plugin is on for a plan's server, and will put its caches in order."""
    return bool(plugin_is_on(variables_of(plan))) and not _why_no_entry_point(plan)


def _of_other_jits(plan: Plan, others: Survey | None) -> Iterator[str]:
    engine, variables = choose_engine(plan.engine), variables_of(plan)
    if variables.get(ROOT_VARIABLE) and (why := _why_no_entry_point(plan)):
        yield f"only the plugin or `run` leads a server to {ROOT_VARIABLE}, and {why}"
    artifacts = [artifact for artifact in others.health if artifact.folder.is_dir()] if others else []
    folder = made_at_import(engine, server_variables(plan.inputs.changes)) if artifacts else None
    if folder and not (folder.is_dir() or can_write(folder)):
        yield (
            f"{engine.title} dies as it makes {folder}, before it loads any plugin. Make that folder, bake under "
            f"{ROOT_VARIABLE}, or start the server under `dgprecompile run`."
        )
    for name, root in dict.fromkeys((artifact.jit, artifact.root) for artifact in artifacts):
        jit, own = OTHER_JITS[name], [artifact for artifact in artifacts if artifact.root == root]
        is_moved = jit.variable in under_one_root(engine, variables)
        if any(jit.needs_plugin(artifact.folder) for artifact in own) and (why := _why_no_entry_point(plan)):
            yield f"only the plugin leads {name} to its baked modules, and {why}"
        if is_writable(root, own) or not (jit.always_writes or any(map(misplaced, own))):
            continue
        trouble = "dies as it writes there" if jit.always_writes else "has it under another path"
        if name in engine.imports_before_plugins(engine_version(engine.name), plan.inputs.flags) and not is_moved:
            yield (
                f"{root} is read-only, and {name} {trouble}, before this {engine.title} loads any plugin. Make it "
                f"writable, bake under {ROOT_VARIABLE}, or start the server under `dgprecompile run`."
            )
        elif not is_mended(plan):
            yield f"{root} is read-only, and {name} {trouble}. Make it writable, {_OR_THE_PLUGIN}."


def of_the_folders(plan: Plan, cache: Cache, others: Survey | None) -> Iterator[str]:
    """What goes wrong for a server that opens these caches without `run`."""
    engine, variables = choose_engine(plan.engine), variables_of(plan)
    yield from _of_other_jits(plan, others)
    if plugin_is_on(variables) and not left_out(plan.engine, variables):
        return
    yield from _unexpanded_tildes(plan, cache.setting)
    if plan.requests and not shell_safe(cache.root):
        yield (
            f"the cache is {str(cache.root)!r}, and DeepGEMM hands its path to a shell unquoted whenever it compiles. "
            f"Choose a path with no spaces, quotes or $, {_OR_THE_PLUGIN}."
        )
    is_a_server = plan.model or package_folder(engine.name)
    switch = plan.requests and is_a_server and engine.sweep_writes(engine_version(engine.name), variables)
    if switch and not can_write(cache.root):
        yield (
            f"{cache.root} is read-only, and {engine.title}'s own sweep dies as it writes lock files there. "
            f"Set {switch}=0, {_OR_THE_PLUGIN}."
        )


def _unexpanded_tildes(plan: Plan, setting: str) -> list[str]:
    """A warning for each `~` in DeepGEMM's cache variable. Engines expand it only in their root folders."""
    return [
        f"{name} is {value!r}, and {engine.title} does not expand `~`, so it will miss this cache. "
        f"Set {name}={setting}, {_OR_THE_PLUGIN}."
        for name, value in variables_of(plan).items()
        # SGLang has two prefixes for one variable.
        if name.partition("_")[2] == (engine := choose_engine(plan.engine)).cache_variable.partition("_")[2]
        if ":~" in f":{value}" and _absolute(value) == setting
    ]


def _absolute(setting: str) -> str:
    return ":".join(os.path.abspath(os.path.expanduser(root)) for root in setting.split(":"))
