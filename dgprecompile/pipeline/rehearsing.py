"""Answers the planner's question: from a kept rehearsal, or by running one and keeping it."""

import logging
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dgprecompile.cache import rehearsals
from dgprecompile.cache.store import Cache, list_folder
from dgprecompile.core.errors import SetupError
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.plan import Plan
from dgprecompile.core.progress import Progress
from dgprecompile.core.rehearsal import Built, OtherJits, Rehearsal
from dgprecompile.engines import find_stack
from dgprecompile.host.library import package_folder
from dgprecompile.host.slots import Slots
from dgprecompile.pipeline.folders import CacheDir, cache_for, folders_of_other_jits
from dgprecompile.planning.draft import config_of_draft
from dgprecompile.planning.question import Question
from dgprecompile.rehearsal.request import Checkpoint, Request, passed_on, server_key, withheld

if TYPE_CHECKING:
    from dgprecompile.cache.remote import Remote

log = logging.getLogger(__name__)


class Work(NamedTuple):
    """A bake that goes on while the engine runs."""

    # It gets a function that raises if it should give up, and the slots that it shares with the other JITs.
    meanwhile: Callable[[Callable[[], None], Slots | None], None]
    jobs: int | None
    progress: Progress | None
    other_jits: bool = True  # whether it builds for them, if the plan wishes that


def ask_engine(
    question: Question,
    cache_dir: CacheDir = None,
    keep: bool = True,
    work: Callable[[Plan], Work] | None = None,
    remote: "Remote | None" = None,
    only_kept: bool = False,
) -> list[Rehearsal]:
    """The kept rehearsal, or a new one. `work` is given the rules' plan.

    With `only_kept`, a new one is run only if the user asked for it.
    """
    engine = question.engine
    if not package_folder(engine.name):
        if question.unasked:
            return []
        raise SetupError(
            f"{engine.title} is not installed, and --from-engine runs it. Use the server's own Python, or name the "
            "other engine with --engine."
        )
    request = request_for(question)
    runs = _Rehearsals(request, cache_for([question.by_rules], cache_dir), keep, question.all_jits)
    found = next(iter(rehearsals.kept(runs.store, request.key)), None) or _fetched(remote, request.key, runs.store)
    if found is None and only_kept and question.unasked:
        return []
    if found is None and question.unasked:
        cause = "leave gaps in this plan" if question.known else "do not know this model"
        log.info("the rules %s, so %s is asked; --no-from-engine forbids that", cause, engine.title)
    found = found or runs.first(work(question.by_rules) if work else None)
    others = OtherJits(request.key_for_other_jits, runs.folders, runs.build) if question.all_jits else None
    return [found._replace(sources=runs.sources, others=others, withheld=withheld(engine, question.flags))]


def kept_for_server(question: Question, store: Cache, remote: "Remote | None" = None) -> list[Rehearsal]:
    """For a live server, whose flags the engine has resolved. No rank ever rehearses."""
    # A cache that has been baked into knows all it needs, so its server never waits for the store.
    remote = remote if not any(list_folder(root.manifests_folder) for root in (store, *store.others)) else None
    if not list_folder(store.rehearsals_folder) and not store.others and not remote:
        return []
    stack = find_stack(question.engine.name, question.gpu)
    key = server_key(question.engine, stack, question.config, vars(question.flags))
    return rehearsals.kept(store, key) or list(filter(None, [_fetched(remote, key, store)]))


def _fetched(remote: "Remote | None", key: str, store: Cache) -> Rehearsal | None:
    if remote is None:
        return None
    from dgprecompile.cache.writer import Writer
    from dgprecompile.pipeline.sharing import fetch_rehearsal

    if found := fetch_rehearsal(remote, key):
        with suppress(SetupError), Writer(store) as writer:
            writer.keep(found)
    return found


def request_for(question: Question) -> Request:
    engine, flags = question.engine, question.flags
    model, draft = Checkpoint(question.model, question.config), None
    if (named := engine.draft(flags)) and named.model == flags.model:
        draft = model
    elif named:
        draft = Checkpoint(named.model, config_of_draft(named, question.folder, question.variables))
    stack = find_stack(engine.name, question.gpu, question.by_rules.stack_variables)
    return Request(engine, stack, model, draft, passed_on(engine, flags, question.folder), question.variables)


class _Rehearsals:
    """Of one deployment. The first gives the plan; a bake may need another, for what is not kept."""

    def __init__(self, request: Request, store: Cache, keep: bool, all_jits: bool) -> None:
        self._request, self.store, self._keep = request, store, keep
        self.folders = folders_of_other_jits(request.engine, request.variables) if all_jits else {}
        self._kernels: dict[str, Kernel] = {}
        self._built: Built | None = None

    def first(self, work: Work | None) -> Rehearsal:
        log.info("rehearsing %s on the dry device; that takes about a minute, once", self._request.title)
        started = time.monotonic()
        found = self._run(work)
        if not found.failure:
            log.info("rehearsed in %.0f seconds", time.monotonic() - started)
            if self._keep:
                from dgprecompile.cache.writer import Writer

                with suppress(SetupError), Writer(self.store) as writer:  # a read-only cache only costs time
                    writer.keep(found)
        return found

    def sources(self, entries: Collection[str]) -> Mapping[str, Kernel]:
        for thorough in (False, True):  # the kept result may be from either kind
            if not self._kernels.keys() >= set(entries):
                log.info("rehearsing %s again, for kernels that only it can ask for", self._request.title)
                self._run(None, thorough)
        return self._kernels

    def build(self, work: Work) -> Built:
        if self._built is None:
            log.info("rehearsing %s on the dry device, for what it asks of the other JITs", self._request.title)
            self._run(work)
        built, self._built = self._built, None
        assert built is not None
        return built

    def _run(self, work: Work | None, thorough: bool = False) -> Rehearsal:
        # Imported here, so that a kept result does not pay for them.
        from concurrent.futures import ThreadPoolExecutor

        from dgprecompile.discovery.driver import discover
        from dgprecompile.host.resources import default_jobs
        from dgprecompile.pipeline.other_jits import discard_damaged
        from dgprecompile.rehearsal.building import Order
        from dgprecompile.rehearsal.driver import perform
        from dgprecompile.rehearsal.reading import read

        request, stack, order = self._request, self._request.stack, None
        if problem := stack.library.torch_problem():
            raise SetupError(problem)
        # In this order, so that an interruption kills the engine before its thread is waited for.
        with ThreadPoolExecutor(1) as pool, stack.children() as children:
            if work and work.other_jits and self.folders:
                discard_damaged(self.store, self.folders)
                slots = Slots(str(children.folder / "slots"), work.jobs or default_jobs()).create()
                order = Order(self.folders, slots, work.progress)
            since, running = time.time(), pool.submit(perform, children, request, thorough or bool(order), order)

            def give_up_if_refused() -> None:
                if running.done():
                    running.result()

            if work:
                work.meanwhile(give_up_if_refused, order.slots if order else None)
            shown = running.result()
        with stack.children() as children:
            probe = partial(discover, children, stack, jobs=1, on_rejected=lambda shape, why: log.debug("%s", why))
            calls, fixed = read(shown, request.engine, stack.gpu, probe)
        server = server_key(request.engine, stack, request.model.config, shown.flags)
        found = Rehearsal(request.key, server, tuple(calls), tuple(fixed))
        if shown.failure or (order and any(outcome.failed for outcome in order.outcomes.values())):
            saved = self._save_log(found, shown.log)
            failure = shown.failure and f"the rehearsal of {request.title} failed {shown.failure} (its log is {saved})"
            found = found._replace(failure=failure)
            if not failure:
                log.warning("some builds failed; their log is %s", saved)
        self._kernels |= shown.kernels
        self._built = Built(order.outcomes, since, found.failure) if order else self._built
        return found

    def _save_log(self, failed: Rehearsal, output: bytes) -> Path:
        from dgprecompile.cache.writer import Writer

        with suppress(SetupError):
            if self._keep:
                with Writer(self.store) as writer:
                    return writer.save_log(failed, output)
        with tempfile.NamedTemporaryFile(prefix="dgprecompile-rehearsal-", suffix=".log", delete=False) as stream:
            stream.write(output)
        return Path(stream.name)
