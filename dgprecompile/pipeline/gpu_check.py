"""`verify --on-gpu`: runs each kernel against its reference, in a child process that cannot compile."""

import json
import sys
from pathlib import Path

from dgprecompile.cache.local import Cache
from dgprecompile.core.errors import BakeError
from dgprecompile.core.warmup import DeepGemm, Executor, Form, Shape, import_deep_gemm, relative_error, zeros
from dgprecompile.host import stand_ins
from dgprecompile.host.gpu import current_gpu
from dgprecompile.host.processes import ChildProcesses, python_path
from dgprecompile.pipeline.targets import Inspection


def errors_on_gpu(children: ChildProcesses, cache: Cache, baked: Inspection) -> dict[str, float]:
    """The largest error of each kernel that has a reference."""
    calls = {
        (shape, m, form): kernels.reached_by(m, form)
        for shape, kernels in baked.maps.items()
        for m, form in kernels.first_calls().values()
    }
    links = children.folder / "jit" / "cache"
    links.mkdir(parents=True)
    for entry in baked.sources:
        (links / entry).symlink_to(cache.locate(entry).folder)
    stack, job, answers = baked.target.stack, children.folder / "check.json", children.folder / "errors.json"
    listed = [(shape.to_json(), m, form) for shape, m, form in calls]
    job.write_text(json.dumps({"library": [stack.library.module, stack.library.folder], "calls": listed}))
    monitor = stand_ins.forbidding(children.folder, stack.toolchain.nvcc)
    environment = {
        "CUDA_HOME": stack.toolchain.home,
        "DG_JIT_CACHE_DIR": str(links.parent),
        "DG_JIT_NVCC_COMPILER": str(monitor),
        "PYTHONPATH": python_path(),
    }
    status, said = children.run(
        [sys.executable, "-m", "dgprecompile.pipeline.gpu_check", job, answers], env=environment
    )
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
    target = current_gpu().target
    library = DeepGemm(import_deep_gemm(*job["library"]))
    errors = [_check(Executor(library, Shape(**shape), target), m, Form.parse(form)) for shape, m, form in job["calls"]]
    Path(sys.argv[2]).write_text(json.dumps(errors))


if __name__ == "__main__":
    main()
