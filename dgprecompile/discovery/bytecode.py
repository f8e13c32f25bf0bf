"""Compiles torch's Python on idle cores while torch is imported.

Images made with uv, or without pip's bytecode, have none, and then over half of the import is Python's
compiler. Nothing else can start until it ends. The installation itself is not written to.
"""

import hashlib
import importlib.util
import marshal
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

_PACKAGES = ("torch", "numpy")

# Most of the source is in these, and `import torch` needs next to none of them.
_UNUSED = {"_dynamo", "_inductor", "distributed", "f2py", "include", "onnx", "testing", "tests"}

# More would finish no sooner than torch's own libraries are loaded.
_MOST_HELPERS = 12


def _without_bytecode() -> list[str]:
    """The source files of each package that has none, those nearest its top first."""
    files = []
    for spec in map(importlib.util.find_spec, _PACKAGES):
        if spec and spec.origin and spec.cached and not os.path.exists(spec.cached):
            for folder, folders, names in os.walk(os.path.dirname(spec.origin)):
                folders[:] = set(folders) - _UNUSED
                files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return sorted(files, key=lambda file: file.count(os.sep))


def _stored(folder: Path, file: str, source: bytes) -> Path:
    return folder / hashlib.sha256(os.fsencode(file) + b"\0" + source).hexdigest()


def _help(folder: Path, files: list[str]) -> NoReturn:
    try:
        os.nice(5)
        partial = folder / str(os.getpid())
        for file in files:
            with suppress(OSError, SyntaxError, ValueError):  # the import reports these, if it needs the file
                source = Path(file).read_bytes()
                partial.write_bytes(marshal.dumps(compile(source, file, "exec", dont_inherit=True)))
                partial.replace(_stored(folder, file, source))
    finally:
        os._exit(0)


@contextmanager
def compiled_ahead(folder: Path, cores: int) -> Iterator[None]:
    """Compile torch's bytecode in forks while the block imports torch. A file not yet reached is compiled as usual."""
    files = _without_bytecode() if cores > 0 else []
    count, helpers = min(cores, _MOST_HELPERS, len(files)), []
    folder.mkdir()
    for index in range(count):
        helpers.append(os.fork() or _help(folder, files[index::count]))
    usual = SourceFileLoader.source_to_code

    def source_to_code(loader: Any, source: bytes, file: str, *args: Any, **options: Any) -> Any:
        try:
            return marshal.loads(_stored(folder, file, source).read_bytes())
        except OSError:
            return usual(loader, source, file, *args, **options)

    if helpers:
        SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        if helpers:
            del SourceFileLoader.source_to_code  # it is inherited
        for helper in helpers:
            os.kill(helper, signal.SIGKILL)
            os.waitpid(helper, 0)
