"""Runs a function as soon as a module has been imported, without importing it."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `action` on each named module after its import, or at once if it is imported already."""

    def __init__(self, names: Iterable[str], action: Callable[[ModuleType], None]) -> None:
        self._names, self._action = set(names), action
        for name in self._names & sys.modules.keys():
            action(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader, self._action)  # type: ignore[assignment]
                return spec
        return None

    def cancel(self) -> None:
        sys.meta_path.remove(self)


class _Loader:
    def __init__(self, loader: Any, action: Callable[[ModuleType], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._action(module)
