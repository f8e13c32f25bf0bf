"""The discovery process: imports torch once, then forks workers that share out the tasks.

Run by `driver` as `python -m dgprecompile.discovery.child JOB_FILE`. It reports on a pipe, one short
JSON line at a time, so that the workers' lines never mix.
"""

import gc
import json
import os
import sys
import traceback
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NoReturn

from dgprecompile.core.warmup import DeepGemm, Executor, MSet, Shape, Target, import_deep_gemm
from dgprecompile.discovery.bytecode import compiled_ahead
from dgprecompile.discovery.sweeper import DryTracer, FolderTracer, RejectedError, Tracer, sweep

# Any working DeepGEMM takes this call. It tells a rejected shape from a broken installation.
_KNOWN_GOOD = Shape("normal", 128, 128)


def _one_line(error: object) -> str:
    return " ".join(str(error).split())[:500]


class Worker:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.folder = Path(job["folder"])
        self.target = Target(*job["target"])
        self.real_gpu = job["real_gpu"]
        self.reported: set[str] = set()

    def report(self, **event: Any) -> None:
        os.write(self.job["pipe"], json.dumps(event).encode() + b"\n")

    def fail(self, cause: str, error: BaseException | str) -> NoReturn:
        self.report(failed=cause, message=_one_line(error))
        os._exit(1)

    def found(self, folder: str) -> None:
        if folder not in self.reported:
            self.reported.add(folder)
            self.report(entry=folder)

    def load(self) -> DeepGemm:
        import torch

        try:
            device = torch.cuda.get_device_properties(0)
        except Exception as error:
            self.fail("device", error)
        if (device.major, device.multi_processor_count) != self.target:
            self.fail("device", f"torch sees sm{device.major}{device.minor}:{device.multi_processor_count}")
        try:
            return DeepGemm(import_deep_gemm(*self.job["library"]))
        except Exception as error:
            self.fail("import", error)

    def run(self, library: DeepGemm, tasks: Iterator[int]) -> None:
        tracer: Tracer = FolderTracer(Path(os.environ["DG_JIT_CACHE_DIR"], "cache")) if self.real_gpu else DryTracer()
        rejected: set[int] = set()
        for index in tasks:
            shape, ms = self.job["tasks"][index]
            executor, forms = Executor(library, Shape(**self.job["shapes"][shape]), self.target), {}
            try:
                if shape not in rejected:
                    forms = sweep(executor, MSet.parse(ms), tracer, self.found, self.real_gpu)
            except Exception as error:
                self.explain(library, tracer, error, shape)
                rejected.add(shape)
            result = {form: {entry: str(ms) for entry, ms in entries.items()} for form, entries in forms.items()}
            (self.folder / f"task-{index}.json").write_text(json.dumps(result))
            self.report(task=index)

    def explain(self, library: DeepGemm, tracer: Tracer, error: Exception, shape: int) -> None:
        """Report a shape that DeepGEMM rejected. If the fault is not the shape's, end the process."""
        if isinstance(tracer, DryTracer) and (call := tracer.unknown_call()) and call in str(error):
            self.fail("device", f"DeepGEMM called {call}, which the dry device does not have")
        tracer.take()  # what the failed call had launched by then
        try:
            executor = Executor(library, _KNOWN_GOOD, self.target)
            sweep(executor, MSet.of([128]), tracer, lambda folder: None, self.real_gpu)
        except Exception as basic:
            self.fail("call", basic)
        m = error.m if isinstance(error, RejectedError) else None
        lacking = isinstance(error.__cause__ or error, NotImplementedError)
        self.report(rejected=shape, m=m, lacking=lacking, message=_one_line(error))


def _fork(worker: Worker, tasks: Iterator[int]) -> None:
    if os.fork() != 0:
        return
    try:
        worker.run(worker.load(), tasks)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # skips the seconds that torch takes to shut down


def _wait(worker: Worker) -> None:
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status != 0:
        worker.fail("crash", f"signal {-status}" if status < 0 else f"status {status}")


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    worker = Worker(job)
    os.environ.pop("LD_PRELOAD", None)
    gc.disable()  # a fifth of torch's import is collections that free nothing
    try:
        # One core imports, and one parses DeepGEMM's headers.
        with compiled_ahead(worker.folder / "bytecode", job["workers"] - 2):
            import torch  # noqa: F401
    except Exception as error:
        worker.fail("import", error)
    gc.freeze()
    gc.enable()

    total, workers = len(job["tasks"]), min(job["workers"], len(job["tasks"]))
    if job["real_gpu"]:
        # A process and an empty cache for each shape, so that every kernel of it appears.
        for index in range(total):
            if index >= workers:
                _wait(worker)
            os.environ["DG_JIT_CACHE_DIR"] = str(worker.folder / f"jit-{index}")
            _fork(worker, iter([index]))
    else:
        # Forked processes share a file's offset, which makes it an atomic counter.
        counter = os.open(worker.folder / "counter", os.O_CREAT | os.O_RDWR)
        claims = takewhile(lambda index: index < total, (os.lseek(counter, 1, os.SEEK_CUR) - 1 for _ in count()))
        for _ in range(workers):
            _fork(worker, claims)
    for _ in range(workers):
        _wait(worker)
    os._exit(0)


if __name__ == "__main__":
    main()
