"""Loads a bake's kernels into this process, with one launch each."""

import logging
import os
import resource
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from dgprecompile.cache.local import Cache
from dgprecompile.core.warmup import DeepGemm, Executor, Form, MirrorUnavailableError, Shape, import_deep_gemm, zeros
from dgprecompile.jits.protocol import SEAL
from dgprecompile.pipeline.folders import CacheDir, open_cache
from dgprecompile.pipeline.server_folders import nvcc_variables, real_root, with_safe_name
from dgprecompile.pipeline.targets import Inspection
from symm_guard import suspend_pools

log = logging.getLogger(__name__)

# For the allocator's rounding, the kernels' code, and DeepGEMM's own 32 MiB workspace.
HEADROOM = 256 << 20

# Asking nvcc for its version takes milliseconds; compiling, seconds.
COMPILER_CPU_SECONDS = 0.5

# DeepGEMM's settings are the whole process's, so one thread loads at a time.
_loading = threading.Lock()
_loaded: set[str] = set()
_covered: set[tuple[str, int, int, int, int]] = set()


@dataclass(frozen=True)
class LoadResult:
    kernels: int = 0
    loaded: int = 0
    not_loaded: tuple[str, ...] = ()  # in the cache, but left to load at their first use
    compiled: int = 0  # baked by this process
    compiled_while_loading: tuple[str, ...] = ()  # DeepGEMM missed the cache; this should be empty
    seconds: float = 0.0
    cache_dir: Path | None = None


class _Call(NamedTuple):
    executor: Executor
    m: int
    form: Form
    entries: list[str]


def _identity(shape: Shape) -> tuple[str, int, int, int, int]:
    # The engines' hooks know MLA's batched GEMM as a masked one.
    return "masked" if shape.kind == "mla_bmm" else shape.kind, shape.n, shape.k, shape.groups, shape.num_sms


def is_covered(shape: Shape) -> bool:
    """Whether this process has already dealt with the shape."""
    return _identity(shape) in _covered


def covered_weights() -> set[tuple[int, int, int]]:
    """The N, K and groups of the shapes that this process has dealt with."""
    return {identity[1:4] for identity in _covered}


def load(baked: Inspection, cache: Cache, memory_budget: int | None) -> tuple[list[str], list[str]]:
    """Load the baked kernels. Returns the entries left for their first use, and what DeepGEMM compiled meanwhile."""
    import torch

    stack = baked.target.stack
    with _loading, suspend_pools():
        # While a pool is active the allocator cannot fall back on its cache, so only the driver's figure counts.
        free = torch.cuda.mem_get_info()[0] - HEADROOM
        budget = free if memory_budget is None else min(free, memory_budget)
        library = DeepGemm(import_deep_gemm(stack.library.module, stack.library.folder))
        before, cpu_before = set(cache.entry_names()), children_cpu()
        try:
            _launch(_choose(baked, library, budget, mirrored=True), mirrored=True)
        except MirrorUnavailableError as error:
            log.debug("loading with plain buffers: %s", error)
            _launch(_choose(baked, library, budget, mirrored=False), mirrored=False)
        _covered.update(map(_identity, baked.maps))

    compiled = [entry for entry in cache.entry_names() if entry not in before and is_deep_gemms_own(cache, entry)]
    if not compiled and children_cpu() - cpu_before > COMPILER_CPU_SECONDS:
        compiled = [f"kernels outside {cache.root} (set DG_JIT_CACHE_DIR before DeepGEMM's first call)"]
    return [entry for entry in baked.sources if entry not in _loaded], compiled


def is_deep_gemms_own(cache: Cache, entry: str) -> bool:
    """Whether DeepGEMM compiled the entry itself. Those that a bake adds have our checksum."""
    return not (cache.locate(entry).folder / SEAL).exists()


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _can_put_back(library: DeepGemm, settings: Iterable[str]) -> bool:
    """Whether these settings can be restored to the server's values. DeepGEMM can set some that it cannot report."""
    needed = (library.SETTINGS[name] for name in settings)
    return all(library.find(setting.getter) or not library.find(setting.setter) for setting in needed)


def _choose(baked: Inspection, library: DeepGemm, budget: int, mirrored: bool) -> list[_Call]:
    """Pick a call for each kernel: its smallest M, in the first shape that fits the budget. All share one buffer."""
    calls, reached = [], set(_loaded)
    buffer = workspace = 0
    for shape, kernels in baked.maps.items():
        executor = Executor(library, shape, baked.target.stack.gpu.target)
        if shape.template and not _can_put_back(library, executor.kind.settings(shape)):
            continue
        for entry, (m, name) in sorted(kernels.first_calls().items(), key=lambda item: item[1]):
            if entry in reached:
                continue
            form = Form.parse(name)
            own_buffer, own_workspace = executor.needs(m, form, mirrored)
            if max(buffer, own_buffer) + max(workspace, own_workspace) <= budget:
                buffer, workspace = max(buffer, own_buffer), max(workspace, own_workspace)
                calls.append(_Call(executor, m, form, kernels.reached_by(m, name)))
                reached.update(calls[-1].entries)
    return calls


def _launch(calls: Sequence[_Call], mirrored: bool) -> None:
    if not calls:
        return
    with zeros(max(call.executor.span(call.m, call.form) for call in calls), mirrored) as buffer:
        for (executor, alignment), alike in groupby(calls, lambda call: (call.executor, call.form.alignment)):
            launch = executor.launcher(buffer)
            with executor.configured(alignment):
                for call in alike:
                    launch(call.m, call.form)
                    _loaded.update(call.entries)


def point_at(cache_dir: CacheDir, engine: str) -> Cache:
    """Make DeepGEMM read this folder, else the one it was given, else the engine's, and find our nvcc.

    It reads the variable once: the old JIT at its first kernel, the new at its first call of any kind.
    """
    cache = open_cache(cache_dir or os.environ.get("DG_JIT_CACHE_DIR") or None, engine)
    os.environ.update(nvcc_variables(os.environ), DG_JIT_CACHE_DIR=with_safe_name(cache).setting)
    return Cache(real_root(cache), [real_root(other) for other in cache.others])
