"""Tells a rehearsal to build for the other JITs, and follows its reports of that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dgprecompile.core.progress import Progress
from dgprecompile.core.secrets import hide
from dgprecompile.host.slots import Slots


@dataclass
class JitOutcome:
    """What became of the engine's requests to one of the other JITs."""

    keys: set[str] = field(default_factory=set)  # of the artifacts that they needed
    not_covered: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    skipped: str | None = None


@dataclass
class BuildTracker:
    roots: Mapping[str, Path]  # each JIT's cache in the rehearsal's own home
    slots: Slots
    on_built: Callable[[str, str], None]  # is given a JIT and a key, as soon as that artifact is whole
    progress: Progress | None = None
    outcomes: dict[str, JitOutcome] = field(default_factory=dict)
    _open: dict[int, tuple[str, str]] = field(default_factory=dict)
    _ended: int = 0

    def hear(self, event: Mapping[str, Any]) -> None:
        if "jit" in event:
            outcome = self.outcomes.setdefault(event["jit"], JitOutcome())
            if "asked" in event:
                self._open[event["asked"]] = event["jit"], event["name"]
            elif "skipped" in event:
                outcome.skipped = hide(" ".join(event["skipped"].split()))[:400]
            elif event["left"] not in outcome.not_covered:
                outcome.not_covered.append(event["left"])
        elif "ended" in event:
            jit, name = self._open.pop(event["ended"])
            outcome = self.outcomes[jit]
            for key in (str(Path(folder).relative_to(self.roots[jit])) for folder in event.get("folders", ())):
                self.on_built(jit, key)
                outcome.keys.add(key)
            outcome.failed += [f"{name}: {hide(' '.join(event['broke'].split()))}"] if "broke" in event else []
            self._ended += 1
            if self.progress:
                self.progress("other JITs", self._ended, self._ended + len(self._open))

    def close(self) -> None:
        """Mark the builds that had not ended with the process as failed."""
        while self._open:
            jit, name = self._open.popitem()[1]
            self.outcomes[jit].failed.append(f"{name}: its process was killed; if memory ran out, lower --jobs")
