"""The process behind `verify --on-gpu`: `python -m dgprecompile.gpu_check JOB_FILE ANSWER_FILE`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from dgprecompile import gpus
from dgprecompile._warmup import DeepGemm, Executor, Form, Shape, import_deep_gemm, relative_error, zeros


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
