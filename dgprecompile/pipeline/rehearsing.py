"""Adds the engine's calls to a plan: from a rehearsal that is kept, or by running one and keeping it."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgprecompile.cache.files import list_folder
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.variables import server_variables
from dgprecompile.engines import find_stack
from dgprecompile.engines.left_out import select
from dgprecompile.host.library import package_folder
from dgprecompile.pipeline import sharing
from dgprecompile.pipeline.folders import CacheDir, cache_for
from dgprecompile.pipeline.nearest import differences, nearest
from dgprecompile.planning.draft import config_of_draft
from dgprecompile.planning.rehearsal_inputs import RehearsalInputs
from dgprecompile.rehearsal.checkpoint import Checkpoint
from dgprecompile.rehearsal.request import MODEL, Request, server_key

if TYPE_CHECKING:
    from dgprecompile.cache.store import Store
    from dgprecompile.rehearsal.building import BuildTracker

log = logging.getLogger(__name__)


def is_open(plan: Plan) -> bool:
    """Whether a plan still wants a rehearsal, and its engine is installed."""
    return bool(plan.inputs and plan.inputs.wanted and not plan.rehearsals and package_folder(plan.engine))


def request_for(plan: Plan) -> Request:
    inputs: RehearsalInputs = plan.inputs
    engine, flags, variables = inputs.engine, inputs.flags, server_variables(inputs.changes)
    model, draft = Checkpoint(inputs.model, inputs.config), None
    if (named := engine.draft(flags)) and named.model == flags.model:
        draft = model
    elif named:
        draft = Checkpoint(named.model, config_of_draft(named, inputs.folder, variables))
    stack = find_stack(engine.name, plan.gpu, plan.stack_variables)
    selection = select(engine, flags, inputs.folder)
    return Request(engine, stack, model, draft, flags, selection, variables, inputs.adapters, inputs.multi_gpu_graphs)


def _with(plan: Plan, rehearsals: Sequence[Rehearsal]) -> Plan:
    inputs: RehearsalInputs = plan.inputs
    flags = tuple(select(inputs.engine, inputs.flags, inputs.folder).withheld) if rehearsals else ()
    with _named(plan):
        return inputs.answered(plan, [found._replace(withheld=flags) for found in rehearsals])


@contextmanager
def _named(plan: Plan) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{plan.name}: {error}") if plan.name else error from None


def _unanswered(plan: Plan, error: InputError | SetupError) -> Plan:
    """The plan with a failed rehearsal noted as one more gap. Raises the error if the plan needs that rehearsal."""
    if plan.inputs.required:
        with _named(plan):
            raise error
    return _with(replace(plan, unchecked=(*plan.unchecked, f"the engine could not be asked: {error}")), [])


def looked_up(plan: Plan, cache_dir: CacheDir, store: Store | None, only_if_told: bool = False) -> Plan:
    """The plan with its kept rehearsal, if the cache or the store has one.

    With `only_if_told`, it otherwise stays open only where the user asked for a rehearsal.
    """
    if not is_open(plan):
        if plan.inputs and plan.inputs.required and not plan.rehearsals:
            if plan.inputs.from_engine:
                raise SetupError(
                    f"{plan.inputs.engine.title} is not installed, and --from-engine runs it. Use the server's own "
                    "Python, or name the other engine with --engine."
                )
            return _with(plan, [])
        return plan
    try:
        key = request_for(plan).key
    except (InputError, SetupError) as error:
        return _unanswered(plan, error)
    found = cache_for([plan], cache_dir).kept(REHEARSALS, key)[:1] or sharing.fetch_rehearsal(store, key)
    return _with(plan, found) if found or (only_if_told and not plan.inputs.from_engine) else plan


def answered(plan: Plan, cache_dir: CacheDir, store: Store | None = None, keep: bool = True) -> Plan:
    """The plan, once the engine has closed what gaps it can."""
    if is_open(plan := looked_up(plan, cache_dir, store)):
        with EngineRun(plan, cache_for([plan], cache_dir), keep) as engine:
            engine.start()
            return engine.finish()
    return plan


def answered_for_server(plan: Plan, cache: Cache, store: Store | None) -> Plan:
    """The plan of a live server, whose flags the engine has resolved, with any kept rehearsals. No rank runs one."""
    # A cache that has been baked into knows all it needs, so its server never waits for the store.
    store = None if any(list_folder(root.folder_of(MANIFESTS)) for root in (cache, *cache.others)) else store
    if not (list_folder(cache.folder_of(REHEARSALS)) or cache.others or store):
        return _with(plan, [])
    inputs: RehearsalInputs = plan.inputs
    key = server_key(inputs.engine, find_stack(plan.engine, plan.gpu), inputs.config, vars(inputs.flags))
    if not (found := cache.kept(REHEARSALS, key)):
        _keep(cache, found := sharing.fetch_rehearsal(store, key))
    return inputs.answered(plan, found)


def _keep(cache: Cache | None, rehearsals: Sequence[Rehearsal]) -> None:
    if cache and rehearsals:
        with suppress(SetupError), Writer(cache) as writer:  # a read-only cache only costs time
            writer.save(REHEARSALS, rehearsals[0])


class EngineRun:
    """One rehearsal, which runs beside the caller. A context manager. Its result is kept in `cache`, if asked."""

    def __init__(self, plan: Plan, cache: Cache, keep: bool = True) -> None:
        self._plan, self._cache, self.request = plan, cache if keep else None, request_for(plan)
        self._nearest = None if plan.rehearsals else nearest(self.request.inputs, cache.kept(REHEARSALS))
        self.kernels: dict[str, Kernel] = {}  # all that the engine asked for
        self.failure: str | None = None

    def __enter__(self) -> EngineRun:
        from concurrent.futures import ThreadPoolExecutor

        with ExitStack() as undo:
            # In this order, so that an interruption kills the engine before its thread is waited for.
            self._pool = undo.enter_context(ThreadPoolExecutor(1))
            self._children = undo.enter_context(self.request.stack.children())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._undo.__exit__(*failure)

    @property
    def home(self) -> Path:
        from dgprecompile.rehearsal.driver import home_of

        return home_of(self._children)

    def start(self, tracker: BuildTracker | None = None, thorough: bool = False) -> None:
        """Start the rehearsal in the background. With a `tracker`, it builds for the other JITs too."""
        from dgprecompile.rehearsal.driver import run_engine

        request, inputs = self.request, self._plan.inputs
        if problem := request.stack.library.torch_problem():
            raise SetupError(problem)
        if self._plan.rehearsals:
            why = "what it asks of the other JITs" if tracker else "kernels that only it can ask for"
            log.info("rehearsing %s on the dry device, for %s", request.title, why)
        else:
            if not tracker and self._nearest and self._nearest.inputs.get(MODEL) == request.inputs[MODEL]:
                found = differences(request.inputs, self._nearest)
                log.info("no kept rehearsal fits. What differs from the nearest: %s", "; ".join(found))
            if not inputs.from_engine:
                cause = "do not know this model" if inputs.refusal else "leave gaps in this plan"
                log.info("the rules %s, so %s is asked; --no-from-engine forbids that", cause, request.engine.title)
            log.info("rehearsing %s on the dry device; that takes a minute or a few, once", request.title)
        self._tracker, self._started = tracker, time.monotonic()
        self._running = self._pool.submit(run_engine, self._children, request, thorough or bool(tracker), tracker)

    def check(self) -> None:
        """Raises if the engine has refused a deployment that has no plan without it."""
        if self._running.done() and self._plan.inputs.required:
            with _named(self._plan):
                self._running.result()

    def finish(self) -> Plan:
        """Wait for the engine, and give the plan with its answer."""
        try:
            found = self._read()
        except (InputError, SetupError) as error:
            return _unanswered(self._plan, error)
        self.failure = found.failure
        if self._plan.rehearsals:
            return self._plan
        if not found.failure:
            log.info("rehearsed in %.0f seconds", time.monotonic() - self._started)
            _keep(self._cache, [found])
        return _with(self._plan, [found])

    def _read(self) -> Rehearsal:
        from dgprecompile.discovery.driver import discover
        from dgprecompile.rehearsal.reading import read

        request, stack, shown = self.request, self.request.stack, self._running.result()
        self.kernels = shown.kernels
        with stack.children() as children:
            probe = partial(discover, children, stack, jobs=1, on_rejected=lambda shape, why: log.debug("%s", why))
            calls, fixed = read(shown, request.engine, stack.gpu, probe)
        server = server_key(request.engine, stack, request.model.config, shown.flags)
        found = Rehearsal(request.key, server, tuple(calls), tuple(fixed), inputs=request.inputs)
        if shown.failure:
            saved = self._save_log(shown.log)
            return found._replace(
                failure=f"the rehearsal of {request.title} failed {shown.failure} (its log is {saved})"
            )
        if self._tracker and any(outcome.failed for outcome in self._tracker.outcomes.values()):
            log.warning("some builds failed; their log is %s", self._save_log(shown.log))
        return found

    def _save_log(self, output: bytes) -> Path:
        if self._cache:
            with suppress(SetupError), Writer(self._cache) as writer:
                writer.write(
                    path := self._cache.folder_of(REHEARSALS) / f"{self.request.key}.log", output, public=False
                )
                return path
        with tempfile.NamedTemporaryFile(prefix="dgprecompile-rehearsal-", suffix=".log", delete=False) as stream:
            stream.write(output)
        return Path(stream.name)
