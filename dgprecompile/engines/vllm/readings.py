"""What Dynamo read of a model and of its modules' globals as it traced. vLLM drops the guards that would check that.

A bake has only a config, so it may not build the very model that a server does from the checkpoint. A baked graph is
loaded only where each of these values is the same.
"""

import importlib
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

_ABSENT = "absent"
_IMPORT = "__import_"


class _Globals(dict[str, Any]):
    """A function's globals, with the names under which Dynamo adds other modules to them."""

    def __missing__(self, name: str) -> Any:
        return importlib.import_module(name.removeprefix(_IMPORT).replace("_dot_", "."))


def _outline(value: Any) -> str:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {tuple(value.shape)} with strides {value.stride()} on {value.device}"
    if isinstance(value, bool | int | float | str | Enum | torch.dtype | torch.device | None) and not callable(value):
        return repr(value)
    named = value if isinstance(getattr(value, "__qualname__", None), str) else type(value)
    return f"{named.__module__}.{named.__qualname__}" + (f" of {len(value)}" if isinstance(value, list | tuple) else "")


def read(model: Any, expressions: Iterable[str]) -> dict[str, str]:
    """Evaluate guards' expressions, and outline each value."""
    helpers = sys.modules["torch._dynamo.guards"]._get_closure_vars()
    scope, found = {**helpers, "L": {"self": model}, "G": _Globals(model.forward.__globals__)}, {}
    for expression in expressions:
        try:
            found[expression] = _outline(eval(expression, scope))
        except Exception:
            found[expression] = _ABSENT
    return found


def of_guards(model: Any, guards: Iterable[Any]) -> dict[str, str]:
    """The readings behind Dynamo's guards. Those of code are left out, since its files are compared."""

    def is_data(guard: Any) -> bool:
        is_code = isinstance(guard.value, ModuleType) or (guard.is_global and callable(guard.value))
        return guard.has_value and not is_code and not isinstance(guard.value, dict)

    names = (guard.orig_guard.name for guard in guards if is_data(guard))
    plain = sorted({name for name in names if name.startswith(("L['self']", "G[")) and ".__" not in name})
    return {name: value for name, value in read(model, plain).items() if value != _ABSENT}


def differences(model: Any, baked: Mapping[str, str]) -> list[str]:
    here = read(model, baked)
    return [f"{name} is {here[name]} here, and was {baked[name]}" for name in baked if here[name] != baked[name]]
