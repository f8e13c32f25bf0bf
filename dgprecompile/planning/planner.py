"""Puts a plan together from a model, a server's flags, extra shapes and recordings."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgprecompile.core import gpus
from dgprecompile.core.calls import CallSet
from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan
from dgprecompile.core.warmup import MAX_M, Shape
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.secrets import hidden_in_errors, hide
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.library import engine_version
from dgprecompile.models.families import UnknownArchitectureError, describe
from dgprecompile.models.model import Model
from dgprecompile.models.quantization import read_quantization
from dgprecompile.planning import mlists
from dgprecompile.planning.coverage import Coverage, with_rehearsals
from dgprecompile.planning.extra_calls import given_calls, parse_shape, read_recordings, recorded_calls, recorded_gpus
from dgprecompile.planning.given_variables import for_the_cache, server_variables, without_effect
from dgprecompile.planning.question import AskEngine, Question
from dgprecompile.planning.server import config_of, read_server
from dgprecompile.tracing.recording import Recording

log = logging.getLogger(__name__)


def choose_gpu(gpu: str | Gpu | None, fallback: str | None = None) -> Gpu:
    if isinstance(gpu, Gpu):
        return gpu
    named = None if gpu is None else gpus.parse(gpu)
    found = present_gpu() if named is None or named.cuda_name else None
    if named is not None:
        # Cards of one name differ, so the table is only for those that are not here.
        same = found is not None and found.cuda_name == named.cuda_name
        return replace(named, num_sms=found.num_sms, memory_gib=found.memory_gib) if found and same else named
    if found is not None and found.supported:
        return found
    seen = f"DeepGEMM does not run on the {found.name}" if found else "found no GPU"
    log.info("%s: working for %s; name another with --gpu", seen, fallback or "H100/H200 (sm90, 132 SMs)")
    return gpus.parse(fallback or "h200")


@hidden_in_errors()
def plan(
    model: str | os.PathLike[str] | None = None,
    flags: str | Sequence[str] | Flags = (),
    *,
    shapes: Iterable[str | Shape] = (),
    replay: Iterable[str | os.PathLike[str] | Recording] = (),
    engine: str | None = None,
    gpu: str | Gpu | None = None,
    mode: str = "full",
    max_m: int | None = None,
    num_sms: Iterable[int] = (),
    revision: str | None = None,
    allow_empty: bool = False,
    command: str | Sequence[str] | None = None,
    env: Mapping[str, str | None] | None = None,
    folder: str | os.PathLike[str] | None = None,
    from_engine: bool | None = False,
    all_jits: bool = False,
    ask_engine: AskEngine = lambda question: (),
) -> Plan:
    """See `dgprecompile.plan`. With `from_engine=None`, the engine is asked only about a model that the rules lack."""
    from_engine = True if all_jits else from_engine
    if mode not in mlists.MODES:
        raise InputError(f"the mode is {mode!r}; expected full or fast.")
    if max_m is not None and not 1 <= max_m <= MAX_M:
        raise InputError(f"--max-m is {max_m}; expected a whole number within 1..{MAX_M}.")
    name, server, parsed, changes = read_server(model, flags, command, engine, env, folder)
    variables = server_variables(changes)
    given = [parse_shape(shape) if isinstance(shape, str) else shape for shape in shapes]
    recordings = read_recordings(replay)
    if name is None and not given and not recordings:
        raise InputError(
            "nothing to plan; expected --model, --shape or --replay. Try --model deepseek-ai/DeepSeek-V3 --tp 8."
        )

    if from_engine and name is None:
        option = "--all-jits" if all_jits else "--from-engine"
        raise InputError(f"{option} needs a model to run; found only shapes or recordings. Give --model too.")

    config = None if name is None else config_of(name, revision or parsed.revision, variables)
    device = choose_gpu(gpu, next((recording.gpu for recording in recordings), None))
    loaded, by_rules, refusal = None, CallSet(device), None
    doubts = list(parsed.unchecked)
    try:
        if config is not None:
            overridden = config.overridden(parsed.overrides or {})
            loaded, version = (
                Model(overridden, describe(overridden), read_quantization(overridden)),
                engine_version(server.name),
            )
            by_rules = server.part("rules").calls_of(Deployment(version, loaded, parsed, variables, device))
            doubts += filter(None, [server.release_doubt(version)])
    except InputError as error:
        if not (from_engine or (from_engine is None and isinstance(error, UnknownArchitectureError))):
            raise
        refusal = error  # the engine has the last word

    by_rules.calls += given_calls(given, server, device)
    replayed = recorded_calls(device, recordings)
    seen_on = recorded_gpus(recordings) if gpu is None else []
    unseen = [f"the calls recorded on {other}" for other in seen_on if len(seen_on) > 1 and other != device.spec]
    coverage = Coverage(
        mode,
        max_m,
        tuple(num_sms),
        mlists.sweep(mode, server.chunk_size(parsed, variables, device), server.sweep_overshoots),
    )
    listed = map(str, given) if len(given) <= 3 else [f"{len(given)} given shapes"]
    sources = [name, parsed.summary, *listed, *(recording.path.name for recording in recordings)]
    made = Plan(
        server.name,
        device,
        coverage.shapes(device, by_rules.calls, replayed),
        deployment=hide(f"{server.name}: " + " ".join(source for source in sources if source)),
        not_covered=tuple(map(hide, dict.fromkeys([*by_rules.not_covered, *unseen]))),
        not_deep_gemm=tuple(map(hide, dict.fromkeys(by_rules.elsewhere))),
        ignored_flags=parsed.ignored,
        unchecked=(*doubts, *without_effect(changes, server)),
        cache_variables=for_the_cache(changes),
    )

    if name and config and (from_engine or refusal):
        beside = None if folder is None else Path(folder)
        rehearsals = ask_engine(
            Question(server, name, config, parsed, variables, device, beside, made, not from_engine, all_jits)
        )
        unknown = isinstance(refusal, UnknownArchitectureError)
        if refusal and (not rehearsals or (not unknown and all(found.failure for found in rehearsals))):
            raise refusal
        if rehearsals:
            if not any(found.failure for found in rehearsals):  # the engine has settled what the rules left open
                made = replace(made, not_covered=tuple(unseen), unchecked=made.unchecked[len(doubts) :])
            made = with_rehearsals(made, rehearsals, coverage, config, by_rules=refusal is None)
    if not (made.requests or made.fixed or made.failures or allow_empty or all_jits):
        raise InputError(_why_empty(name, loaded, by_rules, made))
    return made


def plan_each(
    gpu: Sequence[str | Gpu | None] = (), replay: Iterable[str | os.PathLike[str]] = (), **options: Any
) -> list[Plan]:
    """A plan for each GPU that is named, or else for each of several that the recordings saw."""
    recordings = read_recordings(replay)
    seen_on = recorded_gpus(recordings)
    devices = list(dict.fromkeys(filter(lambda name: name is not None, gpu)))
    return [plan(gpu=each, replay=recordings, **options) for each in devices or (seen_on if seen_on[1:] else [None])]


def _why_empty(name: str | None, model: Model | None, found: CallSet, made: Plan) -> str:
    if made.rehearsals:
        reason = "; ".join(["the engine made none in a rehearsal", *made.not_deep_gemm])
    elif model is None:
        reason = "the recording holds no calls"
    elif not model.quantization.block:
        reason = f"it is {model.quantization.description}, and DeepGEMM runs FP8 in blocks of 128 x 128"
        reason += "".join(f"; not covered: {gap}" for gap in made.not_covered)
    else:
        reason = "; ".join(dict.fromkeys(found.elsewhere)) or "its ignore list leaves out every GEMM"
    return f"{name or 'this'} makes no DeepGEMM calls: {reason}. There is nothing to bake; --allow-empty accepts that."
