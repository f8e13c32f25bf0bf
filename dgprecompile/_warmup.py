"""Our `warmup` package, even where a user's own `warmup.py` comes first on the path."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


def _load() -> ModuleType:
    ours = Path(__file__).resolve().parent.parent / "warmup" / "__init__.py"
    try:
        found = importlib.util.find_spec("warmup")
    except ValueError:  # a module of that name that was made by hand
        found = None
    if found is not None and found.origin is not None and Path(found.origin).resolve() == ours:
        return importlib.import_module("warmup")
    spec = importlib.util.spec_from_file_location("_dgprecompile_warmup", ours)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from warmup import KINDS as KINDS
    from warmup import MAX_M as MAX_M
    from warmup import REVISION as REVISION
    from warmup import DeepGemm as DeepGemm
    from warmup import Dtype as Dtype
    from warmup import Executor as Executor
    from warmup import Form as Form
    from warmup import MirrorUnavailableError as MirrorUnavailableError
    from warmup import MSet as MSet
    from warmup import Operand as Operand
    from warmup import Shape as Shape
    from warmup import Target as Target
    from warmup import import_deep_gemm as import_deep_gemm
    from warmup import load_bytes as load_bytes
    from warmup import memory_bytes as memory_bytes
    from warmup import recorded as recorded
    from warmup import relative_error as relative_error
    from warmup import shape_problem as shape_problem
    from warmup import zeros as zeros
else:
    sys.modules[__name__] = _load()
