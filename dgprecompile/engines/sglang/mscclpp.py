"""Spares SGLang the tuning of `--enable-mscclpp` at every start.

SGLang's `_tune` asks `_get_time` about each candidate at each size, and keeps the fastest. Only that question is
replaced: its answers are noted, or come from a table. So the engine sets itself up as it always does.
"""

import hashlib
import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.engines.engine import Launcher
from dgprecompile.host.library import engine_version
from symm_guard import hardware
from symm_guard.peers import Peers, describe
from symm_guard.tables import Row, Table

log = logging.getLogger(__name__)

MODULE = "sglang.srt.distributed.device_communicators.pymscclpp"

# The ranks have just connected to each other, so one that stays away has no working plugin.
_ARRIVAL_SECONDS = 30
_TIMEOUT_SECONDS = 120


class Trial(NamedTuple):
    """One call of `_get_time`."""

    size: int
    candidate: str
    run: Callable[[], Any]  # once, giving MSCCL++'s status
    microseconds: float  # for each call, in one unit of its answer


def _name(algorithm: Any, blocks: int, threads: int) -> str:
    return f"{algorithm.name}/{blocks}x{threads}"


class _Release16:
    """The class of 0.5.16."""

    dtype = "float16"
    tune = "self n_warmup n_graph_launches n_ops_per_graph algos_config"
    get_time = "self algo tune_tensor size nb nt n_warmup n_graph_launches n_ops_per_graph"

    def candidates(self, given: dict[str, Any]) -> tuple[str, dict[str, list[int]]]:
        return "allreduce", {
            _name(algorithm, blocks, threads): list(algorithm.message_size_range)
            for algorithm, block_counts, thread_counts in given["algos_config"]
            for blocks in block_counts
            for threads in thread_counts
        }

    def trial(self, arguments: list[Any]) -> Trial:
        comm, algorithm, _, size, blocks, threads, _, replays, calls = arguments
        unit = 1000 * comm.world_size / (replays * calls)  # it gives all calls' milliseconds, over the number of ranks
        return Trial(size, _name(algorithm, blocks, threads), lambda: comm._run_algo(*arguments[1:6], True), unit)


class _Release23:
    """The class of 0.5.23 and later, which tunes up to three collectives, one at a time."""

    dtype = "bfloat16"
    tune = "self algorithms n_warmup n_graph_launches n_ops_per_graph"
    get_time = (
        "self algorithm_config input_tensor output_tensor message_size nblocks nthreads "
        "n_warmup n_graph_launches n_ops_per_graph"
    )

    def candidates(self, given: dict[str, Any]) -> tuple[str, dict[str, list[int]]]:
        [collective] = {each.collective for each in given["algorithms"]}
        return collective, {
            _name(each.algorithm, *launch): [each.message_size_range.minimum, each.message_size_range.maximum]
            for each in given["algorithms"]
            for launch in each.tuning_launches()
        }

    def trial(self, arguments: list[Any]) -> Trial:
        comm, config, _, _, size, blocks, threads, *_ = arguments
        return Trial(size, _name(config.algorithm, blocks, threads), lambda: comm._run_algorithm(*arguments[1:7]), 1000)


def patch(launcher: Launcher, module: Any) -> None:
    """Patch the communicator's class, if its two methods are those of a release that is known."""
    communicator: Any = getattr(module, "PyMscclppCommunicator", None)
    methods = [getattr(communicator, name, None) for name in ("_tune", "_get_time")]
    found = [" ".join(inspect.signature(method).parameters) for method in methods if method]
    for release in (_Release16(), _Release23()):
        if found == [release.tune, release.get_time]:
            communicator._tune = _tuning_once(launcher, release, module)
            return
    log.debug("this release's MSCCL++ communicator is not known, so it tunes at every start")


def _tuning_once(launcher: Launcher, release: _Release16 | _Release23, module: Any) -> Callable[..., None]:
    own_tune, own_time = module.PyMscclppCommunicator._tune, module.PyMscclppCommunicator._get_time

    def agreed_table(comm: Any, given: dict[str, Any]) -> tuple[dict[str, Any], Table | None]:
        """The key, and its table if every rank has the same. The ranks meet through the store, where none can hang."""
        with Peers("mscclpp", _TIMEOUT_SECONDS, comm.group, _ARRIVAL_SECONDS) as peers:
            key = hardware.survey(peers, comm.device)
            key["collective"], key["candidates"] = release.candidates(given)
            key["versions"] |= {"mscclpp": comm.mscclpp.__version__, "sglang": engine_version("sglang")}
            source = hashlib.sha256(Path(module.__file__).read_bytes()).hexdigest()  # builds may share a version
            key |= {"dtype": release.dtype, "symmetric_memory": bool(comm.symm_mem_enabled), "tuner": source[:16]}
            table = launcher.find_table(key)
            return key, table if peers.agree(table.checksum if table else None) else None

    @contextmanager
    def answering(comm: Any, answer: Callable[[Trial, Callable[[], float]], float]) -> Iterator[None]:
        def get_time(*args: Any, **kwargs: Any) -> float:
            arguments = list(inspect.signature(own_time).bind(comm, *args, **kwargs).arguments.values())
            return answer(release.trial(arguments), lambda: own_time(*arguments))

        comm._get_time = get_time
        try:
            yield
        finally:
            del comm._get_time

    @wraps(own_tune)
    def tune(comm: Any, *args: Any, **kwargs: Any) -> None:
        try:
            key, table = agreed_table(comm, inspect.signature(own_tune).bind(comm, *args, **kwargs).arguments)
        except Exception as error:
            log.warning("MSCCL++ is tuned by SGLang, and its table is not kept. %s", describe(error))
            own_tune(comm, *args, **kwargs)
            return
        if table:
            with answering(comm, replay := _Replay(table, comm.group)):
                own_tune(comm, *args, **kwargs)
            if replay.is_whole():
                _say(comm, "loaded MSCCL++'s tuning table %s, and timed nothing", table.name)
                return
            _say(comm, "a winner in MSCCL++'s tuning table %s no longer runs, so SGLang tunes again", table.name)
        with answering(comm, notes := _Notes()):
            own_tune(comm, *args, **kwargs)
        if notes.best:
            try:
                launcher.keep_table(table := Table(key, tuple(notes.best.values())), upload=comm.rank == 0)
                _say(comm, "SGLang has tuned MSCCL++; the table for its next start is %s", table.name)
            except Exception as error:
                log.warning("MSCCL++'s tuning table is not kept. %s", describe(error))

    return tune


def _say(comm: Any, message: str, name: str) -> None:
    log.log(logging.INFO if comm.rank == 0 else logging.DEBUG, message, name)


class _Notes:
    """Lets the engine time each candidate, and notes the fastest at each size. All ranks are given the same times."""

    def __init__(self) -> None:
        self.best: dict[int, Row] = {}

    def __call__(self, trial: Trial, own: Callable[[], float]) -> float:
        row = Row(trial.size, trial.candidate, (answer := own()) * trial.microseconds)
        if row.time_us < (self.best[row.size].time_us if row.size in self.best else math.inf):
            self.best[row.size] = row
        return answer


class _Replay:
    """Answers from a table. Each winner runs once, as it would have: that connects it, and shows that it still runs."""

    def __init__(self, table: Table, group: Any) -> None:
        self._waiting, self._group = {(row.size, row.winner): row.time_us for row in table.rows}, group

    def __call__(self, trial: Trial, own: Callable[[], float]) -> float:
        import torch
        import torch.distributed as dist

        if (trial.size, trial.candidate) not in self._waiting:
            return math.inf
        refused = torch.tensor([int(trial.run())])
        dist.all_reduce(refused, dist.ReduceOp.MAX, self._group)
        return math.inf if refused else self._waiting.pop((trial.size, trial.candidate)) / trial.microseconds

    def is_whole(self) -> bool:
        return not self._waiting
