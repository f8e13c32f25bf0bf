"""Lets Inductor compile on the dry device, and keeps nothing that came of a timing. It runs in a build's own process.

- Every candidate of a Triton kernel is compiled, and none is chosen. The server times them. Coordinate descent goes on
  from the winner, so the server compiles the candidates that it adds.
- Inductor adds candidates by their registers and spills, so those are read from each cubin.
- Whether to merge kernels is fixed in the generated code. Inductor always merges those that do not spill and that take
  under 0.3 ms together, so a merge is in doubt unless an estimate that errs on the slow side is under that.
- Any other graph that needs a timing is not stored.
"""

import errno
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock

from dgprecompile.core.stubs import Nothing, replace, returning
from dgprecompile.jits import triton
from dgprecompile.jits.inductor import entries
from dgprecompile.jits.protocol import TORCH_COMPILE, Builds

# A kernel is taken to need this long, and to move its bytes at this share of the peak. See docs/torch-compile.md.
_LEAST_MS, _SHARE_OF_BANDWIDTH = 0.03, 0.5
_ALWAYS_MERGED_MS = 0.3
_WITHOUT_TIMED_MERGES = (
    """Give the server and the bake -cc '{"inductor_compile_config":{"combo_kernels":true,"""
    """"benchmark_combo_kernel":false}}'"""
)
_RUNTIME = "torch._inductor.runtime"
_TIMERS = (
    f"{_RUNTIME}.benchmarking:Benchmarker.benchmark",
    f"{_RUNTIME}.benchmarking:TritonBenchmarker.benchmark_gpu",
    f"{_RUNTIME}.benchmarking:InductorBenchmarker.benchmark_gpu",
    "torch.cuda:Event.elapsed_time",
)


class NotStored(BaseException):
    """Says why a graph is left to the server. Inductor would take an Exception for a slow candidate, and go on."""


def build(builds: Builds, name: str, work: Callable[[], Iterable[Path]]) -> list[str | Path]:
    """Run `work`, which compiles and gives its artifacts, and add those of Triton. A refusal is left to the server."""
    try:
        kernels = triton.note_folders()
        (inductor := _Inductor(builds, kernels)).patch()
        folders = list(work())
        if inductor.doubt:  # the server compiles the graph, and will most likely find each of its kernels
            builds.leave(TORCH_COMPILE, f"{name}, since {inductor.doubt}. {_WITHOUT_TIMED_MERGES}")
            return [*filter(triton.is_built, kernels + inductor.trials)]
        _require_no_path_of_ours(folders)
        return [*folders, *filter(triton.is_built, kernels)]
    except NotStored as why:
        builds.leave(TORCH_COMPILE, f"{name}, since {why}")
    except Exception as error:
        if isinstance(error, MemoryError) or os.strerror(errno.ENOSPC) in str(error):  # the next bake may have room
            raise
        traceback.print_exc()
        builds.leave(TORCH_COMPILE, f"{name}, since it does not compile on the dry device ({first_line(error)})")
    return []


def first_line(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)  # Dynamo's wrapper says only which backend raised
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _require_no_path_of_ours(folders: Iterable[Path]) -> None:
    for file in (file for folder in folders for file in folder.iterdir()):
        if os.fsencode(os.environ["TMPDIR"]) in file.read_bytes():
            raise NotStored(f"its {file.name} holds a path of the rehearsal's")


class _Inductor:
    def __init__(self, builds: Builds, kernels: list[str]) -> None:
        self._builds, self._kernels, self._merging = builds, kernels, False
        self.trials: list[str] = []  # the kernels that Inductor compiles only to time a merge
        self.doubt = ""

    def patch(self) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
        os.environ["TRITON_CACHE_DIR"] = str(self._builds.root("triton"))
        entries.settle_tritons_key()
        replace("torch._inductor.config:compile_threads", lambda _: 1)  # it is in no key
        replace(f"{_RUNTIME}.triton_heuristics:CachingAutotuner.run", lambda _: lambda own, *_, **__: self._launch(own))
        replace(f"{_RUNTIME}.static_triton_launcher:StaticallyLaunchedTritonKernel.load_kernel", lambda _: _load_static)
        replace("triton.compiler.compiler:CompiledKernel._init_handles", lambda _: _load)
        replace("triton:compile", _one_rank_at_a_time)
        for timer in _TIMERS:
            replace(timer, lambda _: self._timing)
        # This would compile every candidate of a matrix product, only for them to be timed.
        replace("torch._inductor.select_algorithm:AlgorithmSelectorCache.make_precompile_fn", lambda _: self._refuse)
        replace("torch._inductor.scheduler:Scheduler.speedup_by_combo_kernel", self._untimed)
        # A bundle would repeat Triton's artifacts, with their paths here, and hold only the winners.
        replace("torch._inductor.triton_bundler:TritonBundler.is_enabled", returning(False))
        # These only help to debug, and hold paths.
        replace("torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_kernel", _without_comment)
        replace("triton.compiler.code_generator:CodeGenerator.__init__", _without_folder)
        replace("torch._dynamo.repro.after_aot:generate_env_vars_string", returning(""))

    def _launch(self, tuner: Any) -> None:
        if not tuner.launchers:
            tuner.precompile()
        if self._merging:  # any candidate could win, so the one that spills most decides
            tuner.launchers = [max(tuner.launchers, key=lambda launcher: launcher.n_spills)]
        elif tuner.inductor_meta.get("coordinate_descent_tuning"):
            self._builds.leave(TORCH_COMPILE, "timing the candidates of its kernels, and compiling those that it adds")
        elif len(tuner.launchers) > 1:
            self._builds.leave(TORCH_COMPILE, "timing the candidates of its kernels")

    def _timing(self, *args: Any, **kwargs: Any) -> float:
        return 1e-3 if self._merging else self._refuse()  # so only a spill can stop a merge

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        # Inductor also times whether to pad a matrix product, in every mode.
        settings = f"{self._builds.graphs.without_timings} and TORCHINDUCTOR_SHAPE_PADDING=0"
        raise NotStored(f"Inductor chooses some of its code by timing it. Set {settings} for the server and the bake.")

    def _untimed(self, is_worth_merging: Any) -> Any:
        def decide(scheduler: Any, nodes: list[Any]) -> bool:
            if not sys.modules["torch._inductor.config"].benchmark_combo_kernel:
                return bool(is_worth_merging(scheduler, nodes))
            bytes_a_ms = self._builds.graphs.bandwidth * _SHARE_OF_BANDWIDTH / 1e3
            slowest = sum(_LEAST_MS + _bytes_moved(node) / bytes_a_ms for node in nodes)
            print(f"dgprecompile: {len(nodes)} kernels to merge are taken to need {slowest:.3f} ms")
            self._merging, needed = True, len(self._kernels)
            if not is_worth_merging(scheduler, nodes) or slowest >= _ALWAYS_MERGED_MS:
                self.doubt = f"only a timing can tell whether to merge {len(nodes)} of its kernels"
            self._merging = False
            self.trials += self._kernels[needed:]
            del self._kernels[needed:]
            return True

        return decide


def _bytes_moved(node: Any) -> int:
    """What a kernel reads and writes. Its accesses to one buffer count at most twice, since more hit the L2 cache.

    Inductor's own counts will not do: one takes a whole buffer for a slice, and the other misses what was written
    in place.
    """
    whole, accesses = sys.modules["torch._inductor.dependencies"].StarDep, defaultdict(list)
    for access in node.read_writes.reads_and_writes():
        # What an operator has written in place goes by another name, which has no size.
        name = node.scheduler.mutation_real_name.get(access.name, access.name)
        accesses[name].append(access.rename({access.name: name}).numbytes_hint())
    return int(sum(min(sum(own), 2 * max(own), whole(name).numbytes_hint()) for name, own in accesses.items()))


def _one_rank_at_a_time(compile_kernel: Any) -> Any:
    """The ranks' builds reach each kernel together. One compiles it, and the rest then find it."""

    def compiled(source: Any, *args: Any, **kwargs: Any) -> Any:
        with FileLock(Path(os.environ["TMPDIR"], f"{source.hash()}.lock")):
            return compile_kernel(source, *args, **kwargs)

    return compiled


def _without_comment(define_kernel: Any) -> Any:
    def define(wrapper: Any, name: str, body: str, metadata: str | None = None, *args: Any, **kwargs: Any) -> Any:
        metadata = metadata and re.sub("# kernel path: .*\n?", "", metadata)
        return define_kernel(wrapper, name, body, metadata, *args, **kwargs)

    return define


def _without_folder(set_up: Any) -> Any:
    def generator(*args: Any, file_name: str, **kwargs: Any) -> None:
        set_up(*args, file_name=os.path.basename(file_name), **kwargs)

    return generator


def _resources(cubin: str) -> tuple[int, int]:
    """A kernel's registers and spilled words, as the driver would report them."""
    command = [sys.modules["triton"].knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(number) for name, number in re.findall(r"\b([A-Z]+):(\d+)", said)}
    return usage["REG"], (usage["STACK"] + usage["LOCAL"]) // 4


def _load_static(kernel: Any, device: int) -> None:
    if kernel.function is None:
        kernel.function, (kernel.n_regs, kernel.n_spills) = Nothing(), _resources(kernel.cubin_path)


def _load(kernel: Any) -> None:
    if kernel.module is None:
        triton.build_launcher(kernel)
        kernel.module = kernel.function = kernel._run = Nothing()
        kernel.n_regs, kernel.n_spills = _resources(kernel.metadata_group[f"{kernel.name}.cubin"])
