"""`verify --on-gpu`: runs each kernel against its reference, in a child process that cannot compile."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from dgprecompile import gpus, stand_ins
from dgprecompile._warmup import DeepGemm, Executor, Form, Shape, import_deep_gemm, relative_error, zeros
from dgprecompile.cache.store import Cache
from dgprecompile.errors import BakeError
from dgprecompile.processes import Crew, python_path
from dgprecompile.workload import Workload


def errors_on_gpu(crew: Crew, cache: Cache, workload: Workload) -> dict[str, float]:
    """The largest error of each kernel that has a reference."""
    calls = {
        (shape, m, form): sweep.reached_by(m, form)
        for shape, sweep in workload.sweeps.items()
        for m, form in sweep.first_calls().values()
    }
    links = crew.folder / "jit" / "cache"
    links.mkdir(parents=True)
    for entry in workload.sources:
        (links / entry).symlink_to(cache.locate(entry))
    setup, job, answers = workload.setup, crew.folder / "check.json", crew.folder / "errors.json"
    listed = [(shape.to_json(), m, form) for shape, m, form in calls]
    job.write_text(json.dumps({"library": [setup.library.module, setup.library.folder], "calls": listed}))
    monitor = stand_ins.monitor(crew.folder, setup.toolchain.nvcc, crew.folder / "refused", refuse=True)
    environment = {
        "CUDA_HOME": setup.toolchain.home,
        "DG_JIT_CACHE_DIR": str(links.parent),
        "DG_JIT_NVCC_COMPILER": str(monitor),
        "PYTHONPATH": python_path(),
    }
    status, said = crew.run([sys.executable, "-m", "dgprecompile.gpu_check", job, answers], env=environment)
    if status != 0:
        last = "\n".join(line[:300] for line in said.strip().splitlines()[-3:])
        raise BakeError(f"the kernels did not run on the GPU. Check that it is free, and bake again. It said:\n{last}")
    errors: dict[str, float] = {}
    for reached, error in zip(calls.values(), json.loads(answers.read_text()), strict=True):
        for entry in reached if error is not None else ():
            errors[entry] = max(errors.get(entry, 0.0), error)
    return errors


def _check(executor: Executor, m: int, form: Form) -> float | None:
    error = relative_error(executor, m, form, seed=m)
    if error is None:  # it has no reference, but must at least load and run
        with executor.configured(form.alignment), zeros(executor.span(m, form), mirrored=False) as buffer:
            executor.launcher(buffer)(m, form)
    return error


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    target = gpus.current().target
    library = DeepGemm(import_deep_gemm(*job["library"]))
    errors = [_check(Executor(library, Shape(**shape), target), m, Form.parse(form)) for shape, m, form in job["calls"]]
    Path(sys.argv[2]).write_text(json.dumps(errors))


if __name__ == "__main__":
    main()
