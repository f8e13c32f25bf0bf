"""Checks, one by one, everything that a bake needs."""

import os
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Literal, NamedTuple

import psutil

from dgprecompile.cache.files import can_write
from dgprecompile.cache.local import Cache
from dgprecompile.compiler.builder import Builder
from dgprecompile.core.deep_gemm_layouts import OLD_JIT
from dgprecompile.core.errors import DgprecompileError, SetupError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.switches import plugin_is_on
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.discovery.driver import discover
from dgprecompile.engines import ENGINES, find_library, find_stack
from dgprecompile.engines.tested import is_newer, newest_tested
from dgprecompile.host.bytecode import compileall_command
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.library import engine_version, package_folder, torch_version
from dgprecompile.host.processes import ChildProcesses, shell_safe
from dgprecompile.host.resources import shortages_explained
from dgprecompile.host.toolchain import find_toolchain, host_compiler
from dgprecompile.jits.cuda_libraries import build_variables
from dgprecompile.pipeline.folders import caches_elsewhere
from dgprecompile.pipeline.plugin_setup import left_out


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str  # of a failure, with its remedy


def _attempt(name: str, check: Callable[[], str]) -> Check:
    try:
        with shortages_explained():
            return Check(name, "ok", check())
    except DgprecompileError as error:
        return Check(name, "failed", str(error))


def diagnose(engine: str, gpu: Gpu, cache: Cache) -> Iterator[Check]:
    def torch() -> str:
        version = torch_version()
        if version is None:
            raise SetupError("torch is not installed. Use the server's own Python, or pip install '.[default]'.")
        return version

    def deep_gemm() -> str:
        library = find_library(engine)
        if problem := library.torch_problem():
            raise SetupError(problem)
        return f"{library.version}, {library.jit.name} JIT, in {library.folder}"

    def nvcc() -> str:
        toolchain = find_toolchain()
        toolchain.require(gpu, OLD_JIT)
        return "release {}.{}, at {}".format(*toolchain.release, toolchain.nvcc)

    def test_compile() -> str:
        stack = find_stack(engine, gpu)
        with (
            ChildProcesses() as children,
            Builder(children, stack.toolchain.nvcc, lambda kernel, cubin: None, jobs=2) as builder,
        ):
            discover(children, stack, {Shape("normal", 128, 512): MSet.of([16])}, 1, builder.add)
        manner = "batched" if builder.batched else "singly: this nvcc cannot be batched, so bakes are slower"
        return f"{len(builder.compiled)} kernels for {gpu.spec}, found on the dry device and compiled {manner}"

    tools = {
        "torch": torch,
        "DeepGEMM": deep_gemm,
        "nvcc": nvcc,
        "headers": lambda: str(find_toolchain().headers()),
        "host compiler": host_compiler,
    }
    if not gpu.runs_deep_gemm:
        del tools["DeepGEMM"]
    failed: set[str] = set()
    for name, tool in tools.items():
        check = Check(name, "skipped", "needs nvcc") if name == "headers" and "nvcc" in failed else _attempt(name, tool)
        failed.update([name] if check.status != "ok" else [])
        yield check
    yield _gpu(gpu)
    if failed or not gpu.runs_deep_gemm:
        yield Check("test compile", "skipped", "needs the above" if failed else f"DeepGEMM does not run on {gpu.name}")
    else:
        yield _attempt("test compile", test_compile)
    if package_folder("flashinfer") and not failed & {"nvcc", "headers", "host compiler"}:
        yield _libraries()
    yield from _cache(engine, cache)
    if version := engine_version(engine):
        yield _release(engine, version)
    yield _plugin(engine)
    if "torch" not in failed:
        yield _bytecode(engine)


def _libraries() -> Check:
    """Check for the CUDA libraries. Only --all-jits needs them, so their lack is a warning."""

    def find() -> str:
        with ChildProcesses() as children:
            build_variables(children, find_toolchain(), os.environ)
        return "--all-jits has what FlashInfer needs of cuBLAS, cuRAND and NVRTC"

    check = _attempt("libraries", find)
    return check._replace(status="warning") if check.status == "failed" else check


def _release(engine: str, version: str) -> Check:
    title, newest = ENGINES[engine].title, newest_tested(engine)
    if newest and is_newer(version, newest):
        return Check(
            "engine",
            "warning",
            f"{title} {version} is newer than {newest}, the newest that this dgprecompile was tested with. "
            "If a bake or the plugin fails, upgrade dgprecompile.",
        )
    return Check("engine", "ok", f"{title} {version}; the newest tested is {newest}")


def _plugin(engine: str) -> Check:
    """Check that the engine will load the plugin. A bake needs none, so a problem is only a warning."""
    title, variables = ENGINES[engine].title, Variables(os.environ)
    if not package_folder(engine):
        return Check(
            "plugin", "ok", f"{title} is not installed here; its plugin needs dgprecompile installed beside it"
        )
    problem = left_out(engine, variables)
    if not (problem or entry_points(group=ENGINES[engine].part("plugin").ENTRY_POINTS, name="dgprecompile")):
        problem = "dgprecompile is on the path, but its entry points are not. Install it with pip."
    if problem:
        return Check("plugin", "warning", f"{title} will not load it, and will run its own sweep: {problem}")
    when = "" if plugin_is_on(variables) else "; it is on under `dgprecompile run`, or with DGPRECOMPILE=1"
    return Check("plugin", "ok", f"{title} {engine_version(engine) or '(version unknown)'} will load it{when}")


def _bytecode(engine: str) -> Check:
    if command := compileall_command(["torch", engine], since=psutil.Process().create_time()):
        return Check(
            "bytecode", "warning", f"there is none, so a new container's imports take twice as long: {command}"
        )
    return Check("bytecode", "ok", "Python does not have to compile torch or the engine as it imports them")


def _gpu(wanted: Gpu) -> Check:
    if (found := present_gpu()) is None:
        return Check("GPU", "ok", f"none, and baking needs none; working for {wanted.name} ({wanted.spec})")
    if found.spec != wanted.spec:
        return Check("GPU", "warning", f"{found.name} ({found.spec}) cannot use a cache for {wanted.spec}; check --gpu")
    return Check("GPU", "ok", f"{found.name} ({found.spec})")


def _cache(engine: str, cache: Cache) -> Iterator[Check]:
    try:
        count = len(cache.entry_names())
    except SetupError as error:
        yield Check("cache folder", "failed", str(error))
        return
    holds = f"{cache.root} holds {count} kernels"
    if not can_write(cache.entries_folder):
        remedy = f"{holds}, and cannot be written to. A complete cache can still be read; to bake, use --cache-dir."
        yield Check("cache folder", "warning" if count else "failed", remedy)
    elif not shell_safe(cache.root):
        remedy = "On a miss DeepGEMM hands this path to a shell unquoted: choose one with no spaces, quotes or $."
        yield Check("cache folder", "warning", f"{holds}. {remedy}")
    else:
        yield Check("cache folder", "ok", holds)
    variable = ENGINES[engine].cache_variable
    for other in caches_elsewhere(cache):
        detail = f"{other}. If it was meant for {engine}, set {variable} to it."
        yield Check("other cache", "ok" if count else "warning", detail)
