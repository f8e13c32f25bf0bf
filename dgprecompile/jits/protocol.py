"""What each of the other JITs provides, and what it is given in a rehearsal."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from dgprecompile.core.stubs import Stub

NEVER_RUNS = "it would compile a kernel that never runs"


class Unit(NamedTuple):
    """A folder in a JIT's cache that is hit or missed as a whole."""

    folder: str
    inputs: tuple[str, ...] = ()  # files elsewhere in that cache, without which it is built again


Build = Callable[[], Iterable[Unit]]


class Workshop(Protocol):
    """Takes what the engine asks of the JITs. Each build runs in a fork of the engine's process."""

    in_a_build: bool

    def takes(self, jit: str) -> bool:
        """False in a rehearsal that only wants DeepGEMM's calls, and for a JIT that has been skipped."""

    def asking(self, jit: str) -> AbstractContextManager[None]:
        """Whatever is raised inside means that the JIT has changed, and is skipped from then on."""

    def real_folder(self, jit: str, private: str | Path) -> str:
        """The server's counterpart of the folder that the JIT has chosen here. Raises if that was not foreseen."""

    def now(self, jit: str, name: str, build: Build, cores: int = 1) -> Callable[[], bool]:
        """Start a long build. The result waits for it, and tells whether it worked."""

    def later(self, jit: str, name: str, build: Build) -> None:
        """Keep a short build for when the rehearsal is over."""

    def leave(self, jit: str, what: str) -> None:
        """Say what the server will still have to do."""


class OtherJit(Protocol):
    name: str
    package: str

    def stubs(self, workshop: Workshop) -> list[Stub]:
        """They keep it from compiling in the engine's process, and hand its requests to the workshop."""

    def folder(self, variables: Mapping[str, str]) -> str | None:
        """Its cache, in which `~` is the server's home. None if it has none that can be filled."""
        return None

    def held_in_place(self, folder: str) -> dict[str, str]:
        """The variables without which a server would stop looking in `folder` part way through its start."""
        return {}

    def would_rebuild(self, unit: Path) -> bool:
        """Whether it would pass over a unit whose files are whole."""
        return False

    def on_import(self, files: dict[str, bytes], baked_in: str, folder: str, stamp: int) -> dict[str, bytes]:
        """A unit's files, for their new `folder`. Each will get the time `stamp`, in nanoseconds."""
        return files
