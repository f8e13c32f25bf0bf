"""A bake as `bake` and `run` do it: the rules' kernels compile while the engine is rehearsed."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dgprecompile.cli import output
from dgprecompile.cli.plan_text import harmless_flags
from dgprecompile.core import events
from dgprecompile.core.errors import IncompleteError
from dgprecompile.core.plan import Plan
from dgprecompile.host.slots import Slots
from dgprecompile.pipeline import baking, cautions
from dgprecompile.pipeline.options import Options

log = logging.getLogger(__name__)

_SUMMED = ("repaired", "adopted", "fetched", "reused", "uploaded")


class BakeJob:
    def __init__(self, cache_dir: str | None, memory_budget: int | None, **options: Any) -> None:
        self._cache_dir, self._budget, self._options = cache_dir, memory_budget, Options(**options)
        self._started = time.monotonic()
        self._early: list[baking.BakeResult] = []
        self._bars = ExitStack()
        self.rehearsal: dict[str, Any] = {"cache_dir": cache_dir, "work": self._work, "remote": self._options.remote}
        # A server that may compile for itself does not wait for a rehearsal that nobody asked for.
        self.rehearsal["only_kept"] = self._options.for_run and self._options.allow_partial

    def _work(self, by_rules: Plan) -> Any:
        from dgprecompile.pipeline.rehearsing import Work

        cautions.require_kernels([by_rules])
        self._bars.close()
        progress = self._bars.enter_context(output.progress())

        def meanwhile(give_up_if_refused: Callable[[], None], slots: Slots | None) -> None:
            def watched(stage: str, done: int, total: int) -> None:
                give_up_if_refused()
                progress(stage, done, total)

            options = replace(self._options, progress=watched, slots=slots)
            self._early.append(baking.bake_ahead(by_rules, self._cache_dir, options))

        return Work(meanwhile, self._options.jobs, progress, other_jits=self._options.shard[0] == 1)

    def finish(self, plans: list[Plan]) -> baking.BakeResult:
        self._bars.close()
        if harmless := harmless_flags(plans):
            log.info("ignored, since they change no kernel: %s", " ".join(harmless))
        if not any(plan.requests or plan.rehearsals for plan in plans):
            log.info("there are no DeepGEMM calls, so there is nothing to bake")
        try:
            with output.progress() as progress:
                options = replace(self._options, progress=progress)
                result = self._whole(baking.bake_with(plans, self._cache_dir, options, self._budget))
        except IncompleteError as error:
            raise IncompleteError(self._whole(error.result)) from None
        for gap in result.gaps:
            log.warning("%s", gap)
        return result

    def _whole(self, last: baking.BakeResult) -> baking.BakeResult:
        parts = [*self._early, last]
        compiled = sum(part.compiled for part in parts)
        counts: dict[str, Any] = {"kernels": last.kernels, "compiled": compiled, "cached": last.kernels - compiled}
        sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in _SUMMED}
        seconds = round(time.monotonic() - self._started, 3)
        result = replace(last, **counts | sums, jits={**last.jits, "deep_gemm": counts}, seconds=seconds)
        events.emit("bake", **counts, seconds=seconds, cache_dir=result.cache_dir)
        return result
