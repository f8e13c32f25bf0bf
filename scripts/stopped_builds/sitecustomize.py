"""Keeps a rehearsal from starting the builds that `check_models` has stopped before, which no cache remembers."""

import json
import os
from typing import Any

GAPS = json.loads(os.environ.get("CHECK_MODELS_STOPPED") or "[]")


def _leave_out(module: Any) -> None:
    own = module.Forks._job

    def stop() -> None:
        raise module.OutOfTime

    def job(forks: Any, jit: str, name: str, build: Any, *needs: int) -> Any:
        was_stopped = any(gap.startswith(f"{jit} did not build {name}: ") for gap in GAPS)
        return own(forks, jit, name, stop if was_stopped else build, *needs)

    module.Forks._job = job


if GAPS:
    from dgprecompile.core.imports import AfterImport

    AfterImport(["dgprecompile.rehearsal.stage.builds"], _leave_out)
