"""Bakes and loads a shape's kernels at its first call, for servers that learn their shapes as they run.

The names are SGLang's, so that this can stand in for its hook.

Ranks get here at different times, and some never, so nothing here waits for another rank: the first to
arrive on a node bakes, under the cache's lock.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import DeepGemm, Shape, import_deep_gemm
from dgprecompile.engines import ENGINES, choose_engine, find_library
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.sglang.flags import SglangFlags
from dgprecompile.engines.sglang.plugin import KIND_OF
from dgprecompile.host.gpu import current_gpu
from dgprecompile.launch import loader
from dgprecompile.launch.hook import warm_up
from dgprecompile.pipeline.folders import CacheDir
from dgprecompile.pipeline.options import store_of_server
from dgprecompile.pipeline.rehearsing import answered_for_server
from dgprecompile.planning.planner import plan


class DeepGemmKernelType(IntEnum):
    GROUPED_GEMM_NT_F8F8BF16_MASKED = auto()
    GROUPED_GEMM_NT_F8F8BF16_CONTIG = auto()
    GROUPED_GEMM_NT_BF16_MASKED = auto()
    GROUPED_GEMM_NT_BF16_CONTIG = auto()
    GEMM_NT_F8F8BF16 = auto()
    GEMM_NT_F8F8BF16_BLOCK32 = auto()
    GEMM_NT_BF16BF16F32 = auto()


@dataclass(frozen=True)
class Settings:
    engine: Engine[Any]  # whose Ms are covered
    flags: Flags
    mode: str = "full"
    max_m: int | None = None
    cache_dir: CacheDir = None
    memory_budget: int | None = None

    def plan_for(self, model: str | None = None, **options: Any) -> Plan:
        """Plan for the current GPU with these settings. `options` are the planner's."""
        flags = replace(self.flags, model=model)
        options |= {"engine": self.engine.name, "mode": self.mode, "max_m": self.max_m}
        made = plan(None, flags, gpu=current_gpu(), allow_empty=True, from_engine=bool(model), **options)
        if not model:
            return made
        cache = loader.point_at(self.cache_dir, self.engine.name)
        return answered_for_server(made, cache, store_of_server(None, False))


def _find_num_sms() -> int:
    """Return DeepGEMM's SM count, and bind `_num_sms` to its getter, so that later calls pay for nothing else."""
    global _num_sms
    current_gpu()  # says so if there is none
    import torch

    if torch.cuda.is_current_stream_capturing():  # the new JIT's first call of any kind would spoil the capture
        return 0
    engine = choose_engine(None).name
    loader.point_at(settings.cache_dir, engine)
    library = find_library(engine)
    _num_sms = DeepGemm(import_deep_gemm(library.module, library.folder)).quick_getter("num_sms")
    return int(_num_sms())


settings = Settings(ENGINES["sglang"], SglangFlags())
_num_sms: Callable[[], int] = _find_num_sms
_done: set[tuple[int, int, int, int, int]] = set()
_lock = threading.Lock()
_NOTHING = nullcontext()


def update_deep_gemm_config(
    gpu_id: int,
    server_args: Any = None,
    *,
    max_m: int | None = None,
    cache_dir: CacheDir = None,
    memory_budget: int | None = None,
) -> None:
    """Set the Ms that later first uses cover, from `server_args.chunked_prefill_size` or `max_m`.

    `gpu_id` is not used: no rank is special, and kernels load on the device that is current at the time.
    """
    global settings
    flags = SglangFlags(chunk=getattr(server_args, "chunked_prefill_size", None))
    mode = ENGINES["sglang"].sweep_mode(Variables(os.environ))
    settings = Settings(ENGINES["sglang"], flags, mode, max_m, cache_dir, memory_budget)
    loader.point_at(cache_dir, choose_engine(None).name)


def is_new(kernel_type: IntEnum, n: int, k: int, groups: int) -> bool:
    """Whether the hook would have anything to do."""
    return (kernel_type, n, k, groups, _num_sms()) not in _done


def deep_gemm_execution_hook(
    m: int, n: int, k: int, num_groups: int, kernel_type: IntEnum
) -> AbstractContextManager[None]:
    """Wrap a DeepGEMM call, so that the first for each shape and SM count bakes and loads all its kernels.

    Under graph capture that is put off to the next eager call. After a failure, which raises, it is tried again.
    """
    if m > 0 and (key := (kernel_type, n, k, num_groups, _num_sms())) not in _done:
        _first_use(key)
    return _NOTHING


def _first_use(key: tuple[IntEnum, int, int, int, int]) -> None:
    import torch

    kernel_type, n, k, groups, num_sms = key
    kind = KIND_OF.get(getattr(kernel_type, "name", ""))
    if kind is None:
        raise InputError(f"found the kernel type {kernel_type!r}; expected a member of DeepGemmKernelType.")
    if torch.cuda.is_current_stream_capturing():
        return
    shape = Shape(kind, n, k, groups, num_sms=0 if num_sms == current_gpu().num_sms else num_sms)
    with _lock:
        if not loader.is_covered(shape):
            made = replace(settings.plan_for(shapes=[shape]), engine=choose_engine(None).name)
            warm_up(made, settings.cache_dir, memory_budget=settings.memory_budget, meet=False)
        _done.add(key)
