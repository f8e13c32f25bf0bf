"""torch.compile's graphs: Inductor's entries for small functions, and an engine's own for a whole model.

Their Triton kernels are Triton's artifacts. An engine may move Inductor's folder as it starts, and Inductor writes
there, so the bake keeps the graphs apart and the plugin leads the server to them.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dgprecompile.core.stubs import Stub
from dgprecompile.host.library import package_folder
from dgprecompile.jits.inductor import entries
from dgprecompile.jits.protocol import TORCH_COMPILE, Builds, OtherJit
from dgprecompile.jits.sources import first_change

MODEL = "model"  # an engine's own file of a whole model's graph
# Beside it, the files that Dynamo traced: each one's package, its path in there, and its SHA-256.
TRACED = "traced.json"


class Inductor(OtherJit):
    name, package = TORCH_COMPILE, "torch"
    variable, below, writes_below = "TORCHINDUCTOR_CACHE_DIR", "baked", "baked"
    must_be_named = True  # its own default is under /tmp

    def default(self, variables: Mapping[str, str]) -> str:
        return f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/torch/inductor"

    def sets_by_itself(self, setting: str) -> bool:
        """torch sets its default as it is imported, and vLLM sets a folder for each model."""
        return Path(setting).name.startswith("torchinductor_") or Path(setting).match("torch_aot_compile/*/*")

    def is_input(self, name: str) -> bool:
        """A bake compiles a model again only if the engine could not load the one that is there."""
        return name == MODEL

    def why_missed(self, folder: Path) -> str | None:
        with suppress(FileNotFoundError):
            traced = json.loads((folder / TRACED).read_bytes())
            return first_change(traced, {package: package_folder(package) for package in {own[0] for own in traced}})
        return None

    def needs_plugin(self, folder: Path) -> bool:
        return True

    def patch_server(self) -> None:
        entries.take_baked_first(self.root_here())
        entries.load_kernels_in_process()

    def stubs(self, builds: Builds) -> list[Stub]:
        from dgprecompile.jits.inductor.functions import Functions

        why = "it would compile in the engine's process, and time kernels that never run"
        return [Stub("torch:compile", Functions(builds).in_place_of, why)] if builds.takes(self.name) else []
