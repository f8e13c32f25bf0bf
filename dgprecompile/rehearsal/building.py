"""Tells a rehearsal to build for the other JITs, and follows its reports of that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dgprecompile.core.progress import Progress
from dgprecompile.core.rehearsal import JitOutcome
from dgprecompile.core.secrets import hide
from dgprecompile.host.slots import Slots


@dataclass
class Order:
    folders: Mapping[str, str]  # the real cache of each JIT
    slots: Slots
    progress: Progress | None = None
    outcomes: dict[str, JitOutcome] = field(default_factory=dict)
    _open: dict[int, tuple[JitOutcome, str]] = field(default_factory=dict)
    _ended: int = 0

    def hear(self, event: Mapping[str, Any]) -> None:
        if "jit" in event:
            outcome = self.outcomes.setdefault(event["jit"], JitOutcome())
            if "asked" in event:
                self._open[event["asked"]] = outcome, event["name"]
            elif "skipped" in event:
                outcome.skipped = hide(" ".join(event["skipped"].split()))[:400]
            elif event["left"] not in outcome.not_covered:
                outcome.not_covered.append(event["left"])
        elif "ended" in event:
            outcome, name = self._open.pop(event["ended"])
            outcome.units.update(event.get("units", ()))
            outcome.failed += [f"{name}: {hide(' '.join(event['broke'].split()))}"] if "broke" in event else []
            self._ended += 1
            if self.progress:
                self.progress("other JITs", self._ended, self._ended + len(self._open))

    def close(self) -> None:
        """The process has ended, so a build that has not is lost."""
        while self._open:
            outcome, name = self._open.popitem()[1]
            outcome.failed.append(f"{name}: its process was killed; if memory ran out, lower --jobs")
