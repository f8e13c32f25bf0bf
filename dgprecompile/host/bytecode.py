"""Tells whether Python has to compile a package's source as it imports it, which doubles an engine's imports."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Iterable

from dgprecompile.host.library import package_folder


def compileall_command(packages: Iterable[str], since: float = float("inf")) -> str | None:
    """The command that writes these packages' bytecode, if one has none, or only what was written `since` then."""
    folders = []
    for folder in filter(None, map(package_folder, packages)):
        cached = importlib.util.cache_from_source(str(folder / "__init__.py"))
        if not os.path.exists(cached) or os.stat(cached).st_mtime > since:
            folders.append(str(folder.parent))
    return shlex.join([sys.executable, "-m", "compileall", "-qq", "-j0", *dict.fromkeys(folders)]) if folders else None
