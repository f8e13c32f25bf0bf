"""What an engine provides, and what it is given."""

import importlib
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.flags import Flags
from dgprecompile.models.model import Model

if TYPE_CHECKING:
    from symm_guard.tables import Table

F = TypeVar("F", bound=Flags)


@dataclass(frozen=True)
class Deployment(Generic[F]):
    """The inputs of an engine's rules, which read nothing else."""

    version: str | None  # of the installed engine
    model: Model
    flags: F
    variables: Variables
    gpu: Gpu


def before(version: str | None, *release: int) -> bool:
    """Whether `version` is older than `release`. A build from source counts as newer than all."""
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version or "")
    return found is not None and (0, 0, 0) < tuple(map(int, found.groups())) < release


class Draft(NamedTuple):
    """A draft model that has a checkpoint of its own."""

    model: str
    revision: str | None
    flags: Flags  # as if it were served by itself
    standalone: bool  # it is an ordinary model, with no layers that read the target's hidden states


class Patch(NamedTuple):
    """A change to a module of the engine, made as it is imported, if it still has all of `needs`."""

    module: str
    needs: tuple[str, ...]  # `a|b` for a name that differs between releases
    apply: Callable[[Any], None]
    optional: bool = False  # the loading of kernels does not depend on it


def run_inside(owner: Any, name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Patch a function of the engine's to run inside a context."""
    own = getattr(owner, name)

    @wraps(own)
    def patched(*args: Any, **kwargs: Any) -> Any:
        with context():
            return own(*args, **kwargs)

    setattr(owner, name, patched)


class Launcher(Protocol):
    """What an engine's plugin calls, in each rank of a server."""

    active: bool  # false once it has fallen back: the engine's own warm-up must then run

    def guarded(self) -> AbstractContextManager[None]:
        """Fall back on the engine's warm-up at any error.

        It wraps `configure`, `start` and `finish`, never engine code.
        """

    def loading(self) -> AbstractContextManager[None]:
        """Goes around the engine's loading of weights. An error passes through, and the other ranks hear of it."""

    def configure(self, flags: Flags) -> None:
        """Take the server's flags, as the engine has resolved them."""

    def start(self, meet: bool) -> None:
        """Plan, and bake in the background."""

    def finish(self, shapes: Iterable[Shape]) -> None:
        """Load the plan's kernels, and those of any other weights that the loaded model has."""

    def first_use(self, kernel_type: IntEnum, n: int, k: int, groups: int) -> bool:
        """Bake and load a shape that turns up while serving. False if that is left to the engine."""

    def capturing(self) -> AbstractContextManager[None]:
        """Goes around the capture of CUDA graphs."""

    def serving(self, uncounted: str | None) -> None:
        """Mark the end of this rank's start. `uncounted` says where the metric of late compiles does not reach."""

    def front_end(self, state: Literal["starting", "warming up", "ready"]) -> None:
        """Follow a front end that warms the ranks up itself. The server is ready only when that is."""

    def expose(self, registry: Any) -> None:
        """Add the node's count of late compiles to a Prometheus registry that serves one process alone."""

    def find_table(self, key: Mapping[str, Any]) -> "Table | None":
        """The tuning table for this key, from this machine or else the store."""

    def keep_table(self, table: "Table", upload: bool) -> None:
        """Save a tuning table. With `upload` it goes to the store too, if the server may write there."""


class Engine(Protocol[F]):
    name: str  # of its package too
    title: str
    flags: type[F]
    cache_variable: str
    nvrtc_switches: tuple[str, ...] = ("DG_JIT_USE_NVRTC",)
    own_deep_gemm: str | None = None  # the module of its own copy
    model_flag: str | None = None  # a spelling that gives away a user's own launcher for it
    sweep_overshoots: bool = False
    sets_jit_defaults: bool = True  # by itself, as it is imported. Otherwise `run` and the plugin do
    ready_line: str  # a part of what its server logs once it takes requests
    without_timings: str  # the variable, with its value, that turns off Inductor's max-autotune

    def part(self, name: str) -> Any:
        """Import a module of the engine's folder, such as `rules` or `plugin`, only once it is needed."""
        return importlib.import_module(f"{type(self).__module__}.{name}")

    def image_command(self, image: str) -> list[str]:
        """What a container image runs when it is given only arguments, if it is one of this engine's."""
        return [self.name, "serve"] if image.rpartition("/")[2].startswith(self.flags.known().images) else []

    def release_doubt(self, version: str | None) -> str | None:
        releases = self.flags.known().releases
        if version is None or re.split(r"\+|\.post", version)[0] in releases:
            return None
        return f"{self.title} {version} is installed, and the rules were checked against {' and '.join(releases)}"

    def cache_folder(self, variables: Variables) -> str:
        """The DeepGEMM cache folder that the installed release will read."""

    def usual_folders(self, variables: Variables) -> Mapping[str, str]:
        """The default folder of each release, with who reads it."""

    def jit_defaults(self, variables: Variables) -> Mapping[str, str]:
        """The variables that move the caches of other JITs into its own, unless they are set."""
        return {}

    def load_baked_graphs(self, root: Path) -> None:
        """In a server: patch the engine so that it takes its model's graph from torch.compile's baked ones."""
        return

    def imports_before_plugins(self, version: str | None, flags: F) -> tuple[str, ...]:
        """The other JITs that it imports before it loads any plugin."""
        return ()

    def chunk_size(self, flags: F, variables: Variables, gpu: Gpu) -> int:
        """The tokens of one step, which its start-up sweep goes by."""

    def draft(self, flags: F) -> Draft | None: ...

    def sweep_mode(self, variables: Variables) -> str:
        return "full"

    def sweep_writes(self, version: str | None, variables: Variables) -> str | None:
        """If its own sweep writes to the cache even when nothing is missing, the variable that turns the sweep off."""
        return None

    def variants(self, shape: Shape) -> list[Shape]:
        """The variants in which the engine may call a shape that was given without a model."""
        return [shape]
