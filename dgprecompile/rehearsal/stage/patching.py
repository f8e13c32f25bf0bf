"""Applies stubs as their modules are imported, and names any whose target has moved."""

import importlib.util
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType

from dgprecompile.core.imports import AfterImport
from dgprecompile.core.stubs import MovedError, Stub, replace_in


class Patches:
    """Applies stubs. `complain` also hears of each moved target, since an engine may swallow what an import raises."""

    def __init__(self, complain: Callable[[str], None]) -> None:
        self._complain = complain

    def add(self, stubs: Iterable[Stub]) -> None:
        """Apply each stub when its module is imported, unless its package is not installed."""
        for stub in stubs:
            module = stub.target.partition(":")[0]
            package, *inner = module.split(".")
            if spec := importlib.util.find_spec(package):
                places = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
                if any(place.is_dir() or any(place.parent.glob(f"{place.name}.*")) for place in places):
                    AfterImport([module], partial(self._apply, stub))
                elif not stub.optional:
                    raise self._moved(stub)

    def _apply(self, stub: Stub, module: ModuleType) -> None:
        name = stub.target.partition(":")[2]
        try:
            original, replacement = replace_in(module, name, stub.make)
        except MovedError:
            if stub.optional:
                return
            raise self._moved(stub) from None
        # A package's own modules may have taken copies while it was being imported.
        for other in list(sys.modules.values()) if "." not in name and callable(original) else ():
            if type(other) is ModuleType and vars(other).get(name) is original:
                setattr(other, name, replacement)

    def _moved(self, stub: Stub) -> MovedError:
        problem = f"found no {stub.target}, which a rehearsal replaces because {stub.why}"
        self._complain(problem)
        return MovedError(problem)
