"""A bake as `bake` and `run` do it: the rules' kernels compile while the engine is rehearsed."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dgprecompile.cli import output
from dgprecompile.cli.plan_text import doubts, harmless_flags, joined
from dgprecompile.core.errors import IncompleteError
from dgprecompile.core.plan import Plan
from dgprecompile.pipeline import baking, cautions

log = logging.getLogger(__name__)


class BakeJob:
    def __init__(self, cache_dir: str | None, **settings: Any) -> None:
        self._cache_dir, self._settings = cache_dir, settings
        self._started = time.monotonic()
        self._early: list[baking.BakeResult] = []
        self.rehearsal = {"cache_dir": cache_dir, "meanwhile": self._meanwhile}

    def _meanwhile(self, by_rules: Plan, give_up_if_refused: Callable[[], None]) -> None:
        cautions.require_kernels([by_rules])
        with output.progress() as progress, suppress(IncompleteError):  # the whole bake reports that

            def watched(stage: str, done: int, total: int) -> None:
                give_up_if_refused()
                progress(stage, done, total)

            self._early.append(baking.bake(by_rules, self._cache_dir, progress=watched, **self._settings))

    def finish(self, plans: list[Plan]) -> baking.BakeResult:
        if harmless := harmless_flags(plans):
            log.info("ignored, since they change no kernel: %s", " ".join(harmless))
        for line in doubts(plans):
            log.warning("unchecked: %s", line)
        for line in joined(plans, "not_covered"):
            log.warning("not covered: %s", line)
        if not any(plan.requests or plan.fixed or plan.failures for plan in plans):
            log.info("there are no DeepGEMM calls, so there is nothing to bake")
        cautions.require_kernels(plans)
        for line in cautions.other_host(plans):
            log.warning("%s", line)
        try:
            with output.progress() as progress:
                return self._whole(baking.bake(plans, self._cache_dir, progress=progress, **self._settings), plans)
        except IncompleteError as error:
            error.result = self._whole(error.result, plans)
            raise

    def _whole(self, last: baking.BakeResult, plans: list[Plan]) -> baking.BakeResult:
        if not any(plan.rehearsals for plan in plans):
            return last
        parts = [*self._early, last]
        compiled = sum(part.compiled for part in parts)
        return replace(
            last,
            compiled=compiled,
            cached=last.kernels - compiled,
            repaired=sum(part.repaired for part in parts),
            adopted=sum(part.adopted for part in parts),
            seconds=round(time.monotonic() - self._started, 3),
        )
