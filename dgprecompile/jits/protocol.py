"""What a JIT's module says of its cache, and how it hands the engine's requests to a rehearsal."""

import mmap
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from dgprecompile.core import elf
from dgprecompile.core.stubs import Stub

SEAL = "dgprecompile.json"  # in an artifact's folder, the checksums of its files
NEVER_RUNS = "it would compile a kernel that never runs"
TORCH_COMPILE = "torch_compile"
UNKNOWN_JIT = "an unknown JIT"  # stands for any that has no module here; it has gaps, and never an artifact

Build = Callable[[], Iterable[str | Path]]  # compiles, and gives the folder of each artifact that it made or found


class Jit(Protocol):
    """The format of a cache, whose artifacts are folders. Nothing here compiles, writes, or imports the JIT."""

    name: str
    required: tuple[str, ...] = ()  # the files that every seal covers
    compiles: bool = True  # false for a cache that only saves other work

    def is_sealed(self, name: str) -> bool:
        """Whether a file is part of the artifact, and so is checked and shipped."""
        return not (name.endswith("lock") or ".tmp." in name or name.startswith("tmp."))

    def is_input(self, name: str) -> bool:
        """Whether a file says what the artifact was built from, so that one that differs in it must be replaced."""
        return False

    def check(self, folder: Path) -> str | None:
        """What is plainly wrong with an artifact's files, whatever their checksums."""
        for file in (file for file in folder.iterdir() if file.suffix in (".cubin", ".o", ".so")):
            try:
                with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    elf.sections(data)
            except ValueError:
                return f"{file.name} is not a whole ELF file"
        return None

    def why_missed(self, folder: Path) -> str | None:
        """Why the JIT that is installed here would pass over an artifact whose files are whole."""
        return None

    def pointers_to(self, folder: Path) -> dict[Path, object]:
        """The JSON files through which the JIT finds an artifact. They depend on its place, so they are not shipped."""
        return {}


class Graphs(NamedTuple):
    """How a rehearsal is to bake torch.compile's graphs."""

    withheld: str | None = None  # what is left to the server, if none may be stored
    devices: int = 1  # the GPUs that the server uses on one node
    bandwidth: float = 0  # the least bytes a second that its memory moves at its peak
    without_timings: str = ""  # the engine's variable, with its value, that turns off Inductor's max-autotune


class Builds(Protocol):
    """Takes what the engine asks of the JITs. Each build runs in a fork of the engine's process."""

    building: str | None  # in such a fork, the JIT whose build it runs
    graphs: Graphs
    batch: str  # the name of the requests that are being served
    reach: int  # the size to which the traffic drives requests of their kind

    def takes(self, jit: str) -> bool:
        """False in a rehearsal that only wants DeepGEMM's calls, and for a JIT that has been skipped."""

    def asking(self, jit: str) -> AbstractContextManager[None]:
        """Wrap a request. Any error inside means that the JIT has changed, so it is skipped from then on."""

    def root(self, jit: str) -> Path:
        """A JIT's cache in this rehearsal."""

    def unstubbed(self) -> AbstractContextManager[None]:
        """Inside this, the rehearsal leaves torch itself as it is in a server, so Dynamo may trace."""

    def check_cache(self, jit: str, chosen: str | Path) -> None:
        """Raises if the JIT has not chosen the cache that its module says. A server's would be elsewhere too."""

    def now(self, jit: str, name: str, build: Build, cores: int = 1, memory: int = ...) -> Callable[[], bool]:
        """Start a long build, which can use `cores` compilers of `memory` bytes each.

        The result waits for it, and tells whether it worked.
        """

    def later(self, jit: str, name: str, build: Build, memory: int = ...) -> None:
        """Keep a short build for when the rehearsal is over."""

    def after_traffic(self, jit: str, ask: Callable[[Sequence[int]], None]) -> None:
        """Call `ask` once all requests are served, with the engine's limits on the sizes of a batch."""

    def leave(self, jit: str, what: str) -> None:
        """Say what the server will still have to do."""


class OtherJit(Jit, Protocol):
    """A JIT other than DeepGEMM, whose kernels are found by rehearsing the engine."""

    package: str
    variable: str | None = None  # names a folder, and its cache is in there
    below: str = ""  # the path from that folder to its artifacts
    writes_below: str = ""  # the path from that folder to all that it writes
    always_writes: bool = False  # it dies in a folder that it cannot write to, even if it hits
    must_be_named: bool = False  # unless `variable` is set, something moves its cache part way through a start

    def default(self, variables: Mapping[str, str]) -> str | None:
        """The folder that stands in where `variable` is not set. `~` is the server's home."""
        return None

    def setting(self, variables: Mapping[str, str]) -> str | None:
        """The folder that the user or the engine has chosen, or else the default. No import changes it."""
        given = variables.get(self.variable or "")
        return given if given and not self.sets_by_itself(given) else self.default(variables)

    def root_here(self) -> Path:
        """Its cache in this process, for a JIT whose artifacts only our own code looks up."""
        return Path(os.path.abspath(os.path.expanduser(self.setting(os.environ) or "")), self.below)

    def sets_by_itself(self, setting: str) -> bool:
        """Whether this value of `variable` is one that an import puts into the environment."""
        return False

    def stubs(self, builds: Builds) -> list[Stub]:
        """The patches that keep it from compiling in the engine's process, and hand its requests to `builds`."""

    def needs_plugin(self, folder: Path) -> bool:
        """Whether a server finds this artifact only after `patch_server`."""
        return False

    def patch_server(self) -> None:
        """Patch the JIT so that it finds such artifacts. Called in each process of a server whose cache holds one."""
        return

    def follow(self, setting: str) -> None:
        """Move the JIT's cache in a server whose `variable` has just been set, if the JIT has read it already."""
        return
