"""A bake as `bake` and `run` do it: the rules' kernels compile while the engine is rehearsed."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from dgprecompile.cli import output
from dgprecompile.cli.jit_text import warn_of_gaps
from dgprecompile.cli.plan_text import doubts, harmless_flags, joined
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
        self.rehearsal = {"cache_dir": cache_dir, "work": self._work, "remote": self._options.remote}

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
            with suppress(IncompleteError):  # the whole bake reports that
                self._early.append(baking.bake_with([by_rules], self._cache_dir, options, self._budget))

        return Work(meanwhile, self._options.jobs, progress, other_jits=self._options.shard[0] == 1)

    def finish(self, plans: list[Plan]) -> baking.BakeResult:
        self._bars.close()
        if harmless := harmless_flags(plans):
            log.info("ignored, since they change no kernel: %s", " ".join(harmless))
        for line in doubts(plans):
            log.warning("unchecked: %s", line)
        for line in joined(plans, "not_covered"):
            log.warning("not covered: %s", line)
        if not any(plan.requests or plan.rehearsals for plan in plans):
            log.info("there are no DeepGEMM calls, so there is nothing to bake")
        cautions.require_kernels(plans)
        for line in cautions.other_host(plans):
            log.warning("%s", line)
        try:
            with output.progress() as progress:
                options = replace(self._options, progress=progress)
                return self._whole(baking.bake_with(plans, self._cache_dir, options, self._budget), plans)
        except IncompleteError as error:
            error.result = self._whole(error.result, plans)
            raise

    def _whole(self, last: baking.BakeResult, plans: list[Plan]) -> baking.BakeResult:
        result = self._summed(last) if any(plan.rehearsals for plan in plans) else last
        names = ("kernels", "compiled", "cached", "seconds", "cache_dir")
        events.emit("bake", **{name: getattr(result, name) for name in names})
        return result

    def _summed(self, last: baking.BakeResult) -> baking.BakeResult:
        parts = [*self._early, last]
        compiled = sum(part.compiled for part in parts)
        counts = {"kernels": last.kernels, "compiled": compiled, "cached": last.kernels - compiled}
        sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in _SUMMED}
        warn_of_gaps(last.jits)
        return replace(
            last,
            compiled=compiled,
            cached=counts["cached"],
            jits={**last.jits, "deep_gemm": counts},
            **sums,
            seconds=round(time.monotonic() - self._started, 3),
        )
