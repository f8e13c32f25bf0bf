"""Imports our `warmup` package, even where a user's own `warmup.py` comes first on the path."""

import importlib.util
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


def _load() -> ModuleType:
    ours = Path(__file__).resolve().parents[2] / "warmup" / "__init__.py"
    with suppress(ValueError):  # a module of that name that was made by hand
        if (found := importlib.util.find_spec("warmup")) and found.origin and Path(found.origin).resolve() == ours:
            return importlib.import_module("warmup")
    spec = importlib.util.spec_from_file_location("_dgprecompile_warmup", ours)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    # fmt: off
    from warmup import (  # noqa: I001
        KINDS, MAX_M, REVISION, DeepGemm, Dtype, Executor, Form, MirrorUnavailableError, MSet, Operand, Shape, Target,
        import_deep_gemm, load_bytes, memory_bytes, recorded, relative_error, shape_problem, under_its_kind, zeros,
    )
    # fmt: on
else:
    sys.modules[__name__] = _load()
