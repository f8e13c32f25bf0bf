"""Answers the planner's question: from a kept rehearsal, or by running one and keeping it."""

import logging
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from dgprecompile.cache import rehearsals
from dgprecompile.cache.store import Cache, list_folder
from dgprecompile.core.errors import SetupError
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.engines import find_stack
from dgprecompile.host.library import package_folder
from dgprecompile.pipeline.folders import CacheDir, cache_for
from dgprecompile.planning.question import Question
from dgprecompile.planning.server import config_of
from dgprecompile.rehearsal.request import Checkpoint, Request, passed_on, server_key

log = logging.getLogger(__name__)

# Work to do while the engine runs. It gets the rules' plan, and a function that raises if it should give up.
Meanwhile = Callable[[Plan, Callable[[], None]], None]


def ask_engine(
    question: Question, cache_dir: CacheDir = None, keep: bool = True, meanwhile: Meanwhile | None = None
) -> list[Rehearsal]:
    engine = question.engine
    if not package_folder(engine.name):
        if question.unasked:
            return []
        raise SetupError(
            f"{engine.title} is not installed, and --from-engine runs it. Use the server's own Python, or name the "
            "other engine with --engine."
        )
    if question.unasked:
        log.info("the rules do not know this model, so %s is asked; --no-from-engine forbids that", engine.title)
    request, store = _request(question), cache_for([question.by_rules], cache_dir)
    for found in rehearsals.kept(store, request.key):
        return [found._replace(sources=cache(partial(_sources, request)))]

    log.info("rehearsing %s on the dry device; that takes about a minute, once", request.title)
    started = time.monotonic()
    found, output = _rehearse(request, partial(meanwhile, question.by_rules) if meanwhile else None)
    if found.failure:
        saved = _save_log(store if keep else None, found, output)
        return [found._replace(failure=f"the rehearsal of {request.title} failed {found.failure} (its log is {saved})")]
    log.info("rehearsed in %.0f seconds", time.monotonic() - started)
    if keep:
        from dgprecompile.cache.writer import Writer

        with suppress(SetupError), Writer(store) as writer:  # a cache that cannot be written only costs time
            writer.keep(found)
    return [found]


def kept_for_server(question: Question, store: Cache) -> list[Rehearsal]:
    """For a live server, whose flags the engine has resolved. No rank ever rehearses."""
    if not list_folder(store.rehearsals_folder) and not store.others:
        return []
    stack = find_stack(question.engine.name, question.gpu)
    return rehearsals.kept(store, server_key(question.engine, stack, question.config, vars(question.flags)))


def _request(question: Question) -> Request:
    engine, flags = question.engine, question.flags
    model, draft = Checkpoint(question.model, question.config), None
    if name := engine.part("rehearsal").draft_of(flags):
        beside = question.folder and (question.folder / name).exists() and str(question.folder / name)
        draft = model if name == flags.model else Checkpoint(name, config_of(beside or name, None, question.variables))
    stack = find_stack(engine.name, question.gpu)
    return Request(engine, stack, model, draft, passed_on(engine, flags, question.folder), question.variables)


def _rehearse(request: Request, meanwhile: Callable[[Callable[[], None]], None] | None) -> tuple[Rehearsal, bytes]:
    # Imported here, so that a kept result does not pay for them.
    from concurrent.futures import ThreadPoolExecutor

    from dgprecompile.discovery.driver import discover
    from dgprecompile.host.processes import ChildProcesses
    from dgprecompile.rehearsal.driver import perform
    from dgprecompile.rehearsal.reading import read

    stack = request.stack
    if problem := stack.library.torch_problem():
        raise SetupError(problem)
    # In this order, so that an interruption kills the engine before its thread is waited for.
    with ThreadPoolExecutor(1) as pool, ChildProcesses() as children:
        running = pool.submit(perform, children, request)
        if meanwhile:

            def give_up_if_refused() -> None:
                if running.done():
                    running.result()

            meanwhile(give_up_if_refused)
        shown = running.result()
    with ChildProcesses() as children:
        probe = partial(discover, children, stack, jobs=1, on_rejected=lambda shape, why: log.debug("%s", why))
        calls, fixed = read(shown, request.engine, stack.gpu, probe)
    server = server_key(request.engine, stack, request.model.config, shown.flags)
    return Rehearsal(request.key, server, tuple(calls), tuple(fixed), lambda: shown.kernels, shown.failure), shown.log


def _sources(request: Request) -> Mapping[str, Kernel]:
    log.info("rehearsing %s again, for kernels that only it can ask for", request.title)
    return _rehearse(request, None)[0].sources()


def _save_log(store: Cache | None, failed: Rehearsal, output: bytes) -> Path:
    from dgprecompile.cache.writer import Writer

    with suppress(SetupError):
        if store:
            with Writer(store) as writer:
                return writer.save_log(failed, output)
    with tempfile.NamedTemporaryFile(prefix="dgprecompile-rehearsal-", suffix=".log", delete=False) as stream:
        stream.write(output)
    return Path(stream.name)
