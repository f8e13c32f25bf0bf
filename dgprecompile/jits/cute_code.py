"""Keeps the code that CuTe DSL compiles, which `cute.compile` never does by itself.

It traces a kernel's Python into MLIR, and then runs a pipeline of passes that ends in machine code. The result depends
only on that MLIR, the pipeline and the compiler, so those are the key. A server still traces, and skips the passes.
"""

import hashlib
import io
import logging
import platform
import re
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from dgprecompile.core.fingerprint import digest
from dgprecompile.jits.sources import checksum, is_whole, write

log = logging.getLogger(__name__)

FORMAT = 1
_CODE = "lowered.mlirbc"
NO_PASSES = "builtin.module()"


@cache
def compiler() -> list[Any]:
    """What tells one build of CuTe DSL's compiler from another. Its library is too large to hash at each start."""
    library = Path(sys.modules["cutlass._mlir._mlir_libs._cutlass_ir"].__file__ or "")
    digests = sorted(checksum(file) or "" for file in library.parent.glob("*_version_*.py"))
    return [sys.modules["cutlass"].__version__, library.name, library.stat().st_size, digests, platform.machine()]


def _bytes_of(module: Any) -> bytes:
    module.operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def place(root: Path, module: Any, pipeline: str) -> Path | None:
    """The folder of this module's code. None if the passes also write files, which their caller may go on to read."""
    if re.search(r"dump-\w+-path=", pipeline):
        return None
    linked = [checksum(path) for path in re.findall(r"/[^\s,'\"}]+", pipeline)]
    traced = hashlib.sha256(_bytes_of(module)).hexdigest()
    return root / f"code-{digest([FORMAT, compiler(), pipeline, linked, traced])[:40]}"


def keep(folder: Path, module: Any) -> None:
    """Write the code of a module that the passes have run on."""
    write(folder / _CODE, lambda path: path.write_bytes(_bytes_of(module)))


def _replace(module: Any, other: Any) -> None:
    """Give a module the contents of another. Some releases go on with the one that they handed to the passes."""
    for operation in list(module.body.operations):
        operation.erase()
    for operation in list(other.body.operations):
        module.body.append(operation)
    own, wanted = module.operation.attributes, other.operation.attributes
    for name in [own[index].name for index in range(len(own))]:
        del own[name]
    for index in range(len(wanted)):
        own[wanted[index].name] = wanted[index].attr


def baked_first(root: Path, compile_module: Any, on_kept: Callable[[Path], None] | None = None) -> Any:
    """Wrap `Compiler.compile` so that it takes baked code. With `on_kept`, it adds the rest and names each folder."""

    @wraps(compile_module)
    def compiled(own: Any, module: Any, pipeline: str, *args: Any, **kwargs: Any) -> Any:
        folder = baked = None
        try:
            if (folder := place(root, module, pipeline)) and is_whole(folder / _CODE):
                baked = type(module).parse((folder / _CODE).read_bytes(), module.context)
        except Exception as error:
            log.warning("CuTe DSL compiles a kernel, since the baked one does not load: %s", error)
        if baked is not None:
            _replace(module, baked)
        elif not on_kept:
            return compile_module(own, module, pipeline, *args, **kwargs)
        elif not folder:
            raise RuntimeError("it is compiled with an option that keeps its files, so a server compiles it again")
        else:
            # The hook adds the caller's own entry point, which the key does not cover. A server runs it again.
            hook, own._post_compile_hook = own._post_compile_hook, None
            try:
                compile_module(own, module, pipeline, *args, **kwargs)
            finally:
                own._post_compile_hook = hook
            keep(folder, module)
        if on_kept and folder:
            on_kept(folder)
        return compile_module(own, module, NO_PASSES, *args, **kwargs)

    return compiled
