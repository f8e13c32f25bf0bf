"""torch.compile, which is never baked: Inductor times its kernels as it compiles, and keeps the winners."""

from functools import partial, wraps
from types import FunctionType
from typing import Any

from dgprecompile.core.stubs import Stub
from dgprecompile.jits.protocol import Builds, OtherJit


class Inductor(OtherJit):
    name, package = "torch_compile", "torch"
    is_baked, variable = False, "TORCHINDUCTOR_CACHE_DIR"

    def sets_by_itself(self, setting: str) -> bool:
        return setting.rpartition("/")[2].startswith("torchinductor_")

    def stubs(self, builds: Builds) -> list[Stub]:
        # A rehearsal has it switched off, so this only names what the server would compile.
        noting = Stub("torch:compile", lambda original: partial(_compile, builds, original), "its uses are listed")
        return [noting] if builds.takes(self.name) else []


def _compile(builds: Builds, original: Any, model: Any = None, **options: Any) -> Any:
    if model is None:
        return partial(_compile, builds, original, **options)
    if options.get("disable") or not isinstance(model, FunctionType):
        return original(model, **options)

    @wraps(model)
    def call(*args: Any, **kwargs: Any) -> Any:
        builds.leave("torch_compile", f"{model.__name__}, since Inductor times its kernels on the GPU")
        return model(*args, **kwargs)

    return call
