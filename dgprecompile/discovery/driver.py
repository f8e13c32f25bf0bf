"""Runs the discovery process, and turns its reports into kernels and their Ms."""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dgprecompile.core.deep_gemm_layouts import layout_of
from dgprecompile.core.errors import DgprecompileError, InputError, SetupError
from dgprecompile.core.fingerprint import HARMLESS_VARIABLE
from dgprecompile.core.kernels import Kernel, KernelMap
from dgprecompile.core.progress import Progress
from dgprecompile.core.warmup import KINDS, MSet, Shape
from dgprecompile.dry_device.library import NO_DISK_TIMEOUT, dry_environment
from dgprecompile.dry_device.recorded_entry import read_kernel
from dgprecompile.host import stand_ins
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.processes import ChildProcesses, python_path, shell_safe
from dgprecompile.host.stack import Stack

log = logging.getLogger(__name__)

_MS_PER_TASK = 2048
_WORKERS_ON_A_GPU = 4


class DryDeviceError(SetupError):
    """This torch or DeepGEMM does not run on the dry device."""


def _raise(shape: Shape, reason: str) -> None:
    raise InputError(reason)


def discover(
    children: ChildProcesses,
    stack: Stack,
    requests: Mapping[Shape, MSet],
    jobs: int,
    on_kernel: Callable[[Kernel], None] = lambda kernel: None,
    progress: Progress | None = None,
    present: Mapping[str, Path] | None = None,
    on_rejected: Callable[[Shape, str], None] = _raise,
) -> dict[Shape, KernelMap]:
    """Call every M of every shape. `on_kernel` hears of each kernel while the search goes on.

    DeepGEMM finds the entries in `present` in its cache; `on_kernel` hears only of the others. A shape that
    DeepGEMM cannot run goes to `on_rejected` with the reason, and is left out of the result.
    """
    if not requests:
        return {}
    if problem := stack.library.torch_problem():
        raise SetupError(problem)
    if stack.library.jit.path_in_key and not shell_safe(stack.library.folder):
        raise SetupError(
            f"DeepGEMM is installed in {stack.library.folder}, and hands that path to a shell unquoted. "
            "Install it in a folder with no spaces, quotes or $ in its path."
        )
    try:
        run = _Run(children, stack, requests, on_kernel, present or {}, real_gpu=False)
        return run.finish(jobs, progress, on_rejected)
    except DryDeviceError as error:
        gpu = present_gpu()
        if gpu is None or gpu.spec != stack.gpu.spec:
            raise SetupError(f"{error} Bake on a machine with the GPU ({stack.gpu.spec}) instead.") from None
        log.warning("%s Discovering on the real %s instead, which is slower.", error, gpu.name)
    run = _Run(children, stack, requests, on_kernel, {}, real_gpu=True)
    return run.finish(min(jobs, _WORKERS_ON_A_GPU), progress, on_rejected)


def _tasks(requests: Mapping[Shape, MSet]) -> list[tuple[int, MSet]]:
    """Split the work into tasks: a sparse pass that finds nearly every kernel early, then every other M."""
    scouts, rest = [], []
    for index, (shape, ms) in enumerate(requests.items()):
        if KINDS[shape.kind].aligned(shape):  # few of these Ms are called at all
            scouts.append((index, ms))
            continue
        sparse = ms & (MSet.span(16, 64, 16) | MSet.span(64, ms.last, 64))
        scouts.append((index, sparse))
        for start in range(1, ms.last + 1, _MS_PER_TASK):
            rest.append((index, ms & MSet.span(start, min(ms.last, start + _MS_PER_TASK - 1)) - sparse))
    return [(index, ms) for index, ms in scouts + rest if ms]


def _untouchable(entry: Path, target: Path) -> Path:
    """A folder with links to an entry's files. DeepGEMM sets the time of a marker at each hit, so those are its own."""
    target.mkdir(parents=True)
    for name in os.listdir(entry) if entry.is_dir() else ():  # it may have been pruned meanwhile
        if name in layout_of(entry.name).markers:
            (target / name).touch()
        else:
            (target / name).symlink_to(entry / name)
    return target


class _Run:
    """One discovery process. Its cache is private, since a placeholder cubin must never reach a real one."""

    def __init__(
        self,
        children: ChildProcesses,
        stack: Stack,
        requests: Mapping[Shape, MSet],
        on_kernel: Callable[[Kernel], None],
        present: Mapping[str, Path],
        real_gpu: bool,
    ) -> None:
        self.children, self.stack, self.on_kernel, self.real_gpu = children, stack, on_kernel, real_gpu
        self.folder = Path(tempfile.mkdtemp(prefix="discovery-", dir=children.folder))
        self.shapes = list(requests)
        self.tasks = list(enumerate(requests.values())) if real_gpu else _tasks(requests)
        self.maps = {shape: KernelMap(shape, exact=not real_gpu) for shape in requests}
        self.sources: dict[str, str] = {}
        self.present = present
        entries = self.folder / "jit" / "cache"
        entries.mkdir(parents=True)
        for entry, path in present.items():
            (entries / entry).symlink_to(_untouchable(path, self.folder / "present" / entry))
        placeholder = self._empty_kernel() if real_gpu else None
        self.recorder = stand_ins.recorder(self.folder, stack.toolchain.nvcc, placeholder)

    def _empty_kernel(self) -> Path:
        """Compile a kernel that does nothing, as the placeholder cubin for a real GPU, which launches it."""
        (self.folder / "empty.cu").write_text("__global__ void empty() {}\n")
        architecture = f"-arch=sm_{self.stack.gpu.major}{self.stack.gpu.minor}"
        status, said = self.children.run(
            [self.stack.toolchain.nvcc, "-cubin", architecture, "empty.cu"], cwd=self.folder
        )
        if status != 0:
            raise SetupError(f"nvcc cannot compile an empty kernel; run `dgprecompile doctor`. It said:\n{said}")
        return self.folder / "empty.cubin"

    def _environment(self) -> dict[str, str]:
        try:
            device = {} if self.real_gpu else dry_environment(self.children, self.stack)
        except SetupError as error:
            if present_gpu() is None:
                raise
            raise DryDeviceError(f"The dry device could not be built: {error}") from None
        return {
            **{name: "0" for name in self.children.environment if HARMLESS_VARIABLE.fullmatch(name)},
            **device,
            **NO_DISK_TIMEOUT,
            "CUDA_HOME": self.stack.toolchain.home,
            "DG_JIT_CACHE_DIR": str(self.folder / "jit"),
            "DG_JIT_NVCC_COMPILER": str(self.recorder),
            "DGPRECOMPILE_RECORD": "",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": python_path(),
        }

    def finish(
        self, jobs: int, progress: Progress | None, on_rejected: Callable[[Shape, str], None]
    ) -> dict[Shape, KernelMap]:
        done, total = 0, sum(len(ms) for _, ms in self.tasks)
        if progress:  # torch's import comes first, and takes seconds
            progress("discover", done, total)
        environment = self._environment()
        reading, writing = os.pipe()
        job = {
            "folder": str(self.folder),
            "library": [self.stack.library.module, self.stack.library.folder],
            "target": self.stack.gpu.target,
            "real_gpu": self.real_gpu,
            "workers": jobs,
            "pipe": writing,
            "shapes": [shape.to_json() for shape in self.shapes],
            "tasks": [(index, str(ms)) for index, ms in self.tasks],
        }
        rejected: set[Shape] = set()
        with open(reading, "rb") as events, (self.folder / "log").open("wb") as output:
            try:
                (self.folder / "job.json").write_text(json.dumps(job))
                command = [sys.executable, "-m", "dgprecompile.discovery.child", str(self.folder / "job.json")]
                child = self.children.start(command, environment, stdout=output, stderr=output, pass_fds=[writing])
            finally:
                os.close(writing)
            for event in map(json.loads, events):
                if "failed" in event:
                    raise self._error(event)
                if "rejected" in event:
                    if (shape := self.shapes[event["rejected"]]) not in rejected:
                        rejected.add(shape)
                        on_rejected(shape, self._reason(shape, event))
                elif "entry" in event:
                    self._found(Path(event["entry"]))
                else:
                    done += self._merge(event["task"])
                    if progress:
                        progress("discover", done, total)
        status = child.wait()
        if status != 0 or done != total:
            raise self._error({"failed": "crash", "message": f"status {status}"})
        unseen = sorted(set(os.listdir(self.folder / "jit" / "cache")) - {*self.sources, *self.present})
        if unseen and not rejected:
            raise self._error({"failed": "device", "message": f"it made {unseen[0]}, and no launch of that was seen"})
        return {shape: found for shape, found in self.maps.items() if shape not in rejected}

    def _found(self, folder: Path) -> None:
        if folder.name not in self.sources:
            kernel = read_kernel(folder, str(self.recorder), self.stack.toolchain.nvcc)
            self.sources[kernel.entry] = kernel.source_digest
            if not folder.is_symlink():
                self.on_kernel(kernel)

    def _merge(self, task: int) -> int:
        index, ms = self.tasks[task]
        part = KernelMap(self.shapes[index], ms)
        for form, entries in json.loads((self.folder / f"task-{task}.json").read_text()).items():
            part.forms[form] = {entry: MSet.parse(served) for entry, served in entries.items()}
            part.sources.update((entry, self.sources[entry]) for entry in entries)
        self.maps[part.shape] |= part
        return len(ms)

    def _reason(self, shape: Shape, event: dict[str, Any]) -> str:
        library = f"DeepGEMM {self.stack.library.version}"
        if event["lacking"]:
            return f"{library} cannot run {shape}: {event['message']}. Install the DeepGEMM that goes with the engine."
        advice = (
            "Record it again with this DeepGEMM, or delete its lines"
            if shape.template
            else "Check the shape, and that this DeepGEMM has that kind of kernel for that GPU"
        )
        where = f" at M = {event['m']}" if event["m"] else ""
        return f"{library} rejects {shape}{where} on {self.stack.gpu.name}. {advice}. It said: {event['message']}"

    def _error(self, event: dict[str, Any]) -> DgprecompileError:
        library, message = f"DeepGEMM {self.stack.library.version}", event["message"]
        if event["failed"] == "import":
            return SetupError(
                f"torch or {library} cannot be imported: {message}. Each DeepGEMM wheel works with one torch "
                "only; install the pair that the server uses."
            )
        if event["failed"] == "crash" and message in ("signal 9", "status -9"):
            return SetupError(
                "the search for kernels was killed, as the system does when memory runs out. It needs about 1 GiB: "
                "lower --jobs, or raise the container's limit. Finished kernels are kept."
            )
        if event["failed"] == "crash":
            last = (self.folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
            message = ": ".join([f"the process ended with {message}", *last])
        if self.real_gpu:
            return SetupError(f"{library} does not run on this GPU: {message}. Run `dgprecompile doctor`.")
        return DryDeviceError(f"{library} does not run with this torch on the dry device ({message}).")
