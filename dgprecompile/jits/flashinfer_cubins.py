"""Lets a rehearsal ask for FlashInfer's TensorRT-LLM modules, which launch cubins that NVIDIA has built.

Such a module is built against headers that come with its cubins. They are in `flashinfer-cubin`. Without that package
a server downloads them, which a rehearsal cannot, so the module is a gap.
"""

import os
import sys
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.jits.protocol import Builds


def stubs(builds: Builds) -> list[Stub]:
    return [Stub("flashinfer.jit:JitSpec", partial(_patch, builds), "some modules download parts just to be described")]


def _patch(builds: Builds, jit_spec: Any) -> Any:
    """Patch FlashInfer's `jit` package. By now it has all its generators, and nothing outside it has taken copies."""
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer.jit") and type(module) is ModuleType:
            for key, function in list(vars(module).items()):
                if key == "setup_cubin_loader":
                    setattr(module, key, Nothing())
                elif key in ("ensure_symlink", "verify_symlinked_headers"):
                    setattr(module, key, partial(_with_our_link, function))
                elif key.startswith("gen_") and key.endswith("_module") and callable(function):
                    setattr(module, key, _unless_it_downloads(builds, key, function))
    return jit_spec


def _unless_it_downloads(builds: Builds, name: str, generator: Any) -> Any:
    @wraps(generator)
    def describe(*args: Any, **kwargs: Any) -> Any:
        try:
            return generator(*args, **kwargs)
        except RuntimeError as error:
            if "FLASHINFER_NO_DOWNLOAD" not in str(error):
                raise
            builds.leave("flashinfer", f"{name.removeprefix('gen_')}, since no matching flashinfer-cubin is installed")
            return Nothing()

    return describe


def _with_our_link(function: Any, link: str | Path, *args: Any, **kwargs: Any) -> Any:
    """FlashInfer links to the headers from inside the installed package. Put that link in the rehearsal's own folder.

    The compilers find it through a variable, so the module's flags stay those that the server will compare.
    """
    paths = sys.modules["flashinfer.jit.env"]
    if Path(link).is_relative_to(paths.FLASHINFER_CUBIN_DIR):
        ours = paths.FLASHINFER_GEN_SRC_DIR / "cubin_headers"
        link = ours / Path(link).relative_to(paths.FLASHINFER_CUBIN_DIR)
        if str(ours) not in (folders := os.environ.get("CPATH", "").split(os.pathsep)):
            os.environ["CPATH"] = os.pathsep.join(filter(None, [str(ours), *folders]))
    return function(link, *args, **kwargs)
