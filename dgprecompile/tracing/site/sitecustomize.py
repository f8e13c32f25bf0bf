"""Starts the recorder and the monitor's hooks in every Python that `run --record` or `run --on-miss` leads to.

This folder is first on PYTHONPATH, so any other `sitecustomize` is run from here.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_ours() -> None:
    """The server's Python need not be the one that has dgprecompile installed."""
    package = os.path.dirname(os.path.dirname(_HERE))
    if "dgprecompile" not in sys.modules:
        spec = importlib.util.spec_from_file_location("dgprecompile", os.path.join(package, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["dgprecompile"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["dgprecompile"])


def _start_recorder(path: str) -> None:
    _import_ours()
    from dgprecompile.core.imports import AfterImport

    def watch(module: ModuleType) -> None:
        """Start recording DeepGEMM. The import is late, since most processes never use DeepGEMM."""
        from dgprecompile.tracing.recorder import Recorder

        Recorder(path).watch(module)

    AfterImport(os.environ["DGPRECOMPILE_RECORD_MODULES"].split(), watch)


def _run_the_next_one() -> None:
    rest = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("DGPRECOMPILE_RECORD") and sys.version_info[:2] >= (3, 10):
    _start_recorder(os.environ["DGPRECOMPILE_RECORD"])
if os.environ.get("DGPRECOMPILE_MONITOR") and sys.version_info[:2] >= (3, 10):
    _import_ours()
    importlib.import_module("dgprecompile.monitor.hooks").install()
_run_the_next_one()
