"""Runs the launch hook for an engine's plugin. If anything fails, the server goes on with the engine's own warm-up."""

import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import IntEnum
from typing import Any

from dgprecompile.core import events
from dgprecompile.core.calls import CallSet
from dgprecompile.core.errors import BakeError, DgprecompileError, InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.secrets import hide
from dgprecompile.core.sizes import parse_size
from dgprecompile.core.switches import is_strict
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flags import Flags
from dgprecompile.host.gpu import current_gpu
from dgprecompile.launch import first_use, loader, once, report
from dgprecompile.launch.hook import Launch, decline, warm_up
from dgprecompile.monitor import journal, metric, start_up
from dgprecompile.pipeline import tables
from dgprecompile.pipeline.options import store_of_server
from dgprecompile.pipeline.plugin_setup import read_additions, read_coverage
from symm_guard.attempts import attempt_name
from symm_guard.tables import Table

log = logging.getLogger(__name__)

# Ranks start together, right after they have made their group. One that stays away has no working plugin.
_ARRIVAL_SECONDS = 120
_LONGEST_CAUSE = 1000


def launch_options() -> dict[str, Any]:
    budget = os.environ.get("DGPRECOMPILE_MEMORY_BUDGET")
    timeout = Variables(os.environ).number("DGPRECOMPILE_TIMEOUT", 1800)
    try:
        return {"memory_budget": parse_size(budget) if budget else None, "timeout": timeout}
    except ValueError as problem:
        raise InputError(f"DGPRECOMPILE_MEMORY_BUDGET: {problem}") from None


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, DgprecompileError) else f"{type(error).__name__}: {error}"
    return hide(" ".join(text.split()))[:_LONGEST_CAUSE]


def _has_group() -> bool:
    """Whether there is a process group. It imports nothing, since torch may be half imported."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and bool(dist.is_available() and dist.is_initialized())


def _store() -> Any:
    """The store through which ranks report a late failure. None until they have a process group and agree on keys."""
    import torch.distributed as dist

    if not _has_group() or (attempt := attempt_name()) is None:
        return None
    prefix = f"dgprecompile/{attempt}"
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]


class Launcher:
    def __init__(self, engine: Engine[Any]) -> None:
        self.active = True
        self._engine = engine
        self._planned: set[tuple[int, int, int]] = set()
        self._launch: Launch | None = None
        self._cause: Exception | None = None
        self._awaited = True  # the other ranks may be waiting to hear from this one
        self._launched = False
        self._spared: set[tuple[int, int, int]] = set()  # loaded before a late failure, so never swept

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fall_back(error)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Turn an error in the counting of compiles into a warning, since it is no reason to fall back."""
        try:
            yield
        except Exception as error:
            if self.active and once.claim("not counting"):
                log.warning("compiles after start-up may not be counted: %s", _describe(error))

    @contextmanager
    def loading(self) -> Iterator[None]:
        if self._cause is not None:  # it may have come before there was a process group
            self._tell_others(self._cause)
        journal.send("loading")
        try:
            with journal.timed(start_up.WEIGHTS):
                yield
        except Exception as error:
            if self._launch is not None:
                self._tell_others(error)
            raise

    def configure(self, flags: Flags) -> None:
        if self.active:
            variables, budget = Variables(os.environ), launch_options()["memory_budget"]
            is_strict()  # warns of a misspelt value now, and not only after a failure
            coverage = read_coverage(self._engine, variables)
            first_use.settings = first_use.Settings(self._engine, flags, **coverage, memory_budget=budget)

    def start(self, meet: bool) -> None:
        self._awaited &= meet
        if self.active:
            plan, options = self._plan(), launch_options()
            self._planned = {(shape.n, shape.k, shape.groups) for shape in plan.requests}
            self._awaited = False
            self._launch = Launch(plan, meet=meet, arrival=_ARRIVAL_SECONDS, **options)

    def _plan(self) -> Plan:
        settings, additions = first_use.settings, read_additions(Variables(os.environ))
        model = additions.pop("model") or settings.flags.model
        for count in additions["num_sms"]:  # checked here, or a bad count would pass for an unknown model
            CallSet(current_gpu()).again_with_sms(count, "DGPRECOMPILE_NUM_SMS", lambda call: True)
        try:
            return settings.plan_for(model, **additions)
        except InputError as error:
            unplanned = error
        if additions["shapes"] or additions["replay"]:
            plan = settings.plan_for(**additions)
        else:
            plan = Plan(self._engine.name, current_gpu(), ())
        if once.claim("no plan"):
            log.info("no plan for this model, so its shapes are read once it is loaded (%s)", unplanned)
        return plan

    def finish(self, shapes: Iterable[Shape]) -> None:
        if not self.active:
            return
        # The plan may have a weight under another kind.
        new = [s for s in dict.fromkeys(shapes) if not ((s.n, s.k, s.groups) in self._planned or loader.is_covered(s))]
        more = first_use.settings.plan_for(shapes=new) if new else None
        with journal.timed("deep_gemm"):
            if self._launch is not None:
                self._launch.finish(more)
            elif more is not None:
                self._follow_others()
                warm_up(more, meet=False, **launch_options())
        self._launch, self._launched = None, True

    def first_use(self, kernel_type: IntEnum, n: int, k: int, groups: int) -> bool:
        if self.active:
            try:
                if first_use.is_new(kernel_type, n, k, groups):
                    self._follow_others()
                    with journal.timed("deep_gemm"):
                        first_use.deep_gemm_execution_hook(1, n, k, groups, kernel_type)
                return True
            except Exception as error:
                self._fall_back(error)
        return (n, k, groups) in self._spared

    def capturing(self) -> AbstractContextManager[None]:
        return journal.timed(start_up.GRAPHS)

    def serving(self, uncounted: str | None) -> None:
        if uncounted:
            advice = "Alert on the log's lines, or on the `miss` events of DGPRECOMPILE_EVENTS"
            journal.send("note", text=f"{metric.NAME}_total {uncounted}. {advice}")
        journal.send("serving")

    def front_end(self, state: str) -> None:
        journal.send("front end", state=state)

    def expose(self, registry: Any) -> None:
        metric.add_to(registry)

    def find_table(self, key: Mapping[str, Any]) -> Table | None:
        return tables.find(key, store_of_server(None, False))

    def keep_table(self, table: Table, upload: bool) -> None:
        tables.keep(table, store_of_server(None, False) if upload else None)

    def _fall_back(self, error: Exception) -> None:
        self._tell_others(error)
        if is_strict():
            raise error
        if not self.active:
            return
        self.active, self._cause = False, error
        # Until every rank has loaded, none may keep what it loaded, or they would differ in what they sweep.
        self._spared = loader.covered_weights() if self._launched else set()
        events.emit("fallback", cause=_describe(error))
        if once.claim("fell back"):
            log.warning("falling back to %s's own warm-up. %s", self._engine.title, _describe(error))
        log.debug("%s", "".join(traceback.format_exception(error)))

    def _tell_others(self, error: Exception) -> None:
        launch, self._launch = self._launch, None
        with suppress(Exception):  # `error` is the one to report
            if launch is not None:
                launch.cancel(error)
            elif _has_group():
                if self._awaited:
                    self._awaited = False
                    decline(error)
                if (store := _store()) is not None:
                    store.compare_set("failed", "", f"rank {report.rank()} failed: {_describe(error)}")

    def _follow_others(self) -> None:
        """Raise if another rank has noted a failure in the store.

        Ranks come to a new shape at different times, and some never, so they cannot wait for each other.
        """
        failure = None
        with suppress(RuntimeError):  # the store's host may have left an elastic group
            if (store := _store()) is not None and store.check(["failed"]):
                failure = store.get("failed").decode(errors="replace")
        if failure:
            raise BakeError(failure)
