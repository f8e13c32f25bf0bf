"""Puts a plan together from a model, a server's flags, extra shapes and recordings."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dgprecompile.core import gpus
from dgprecompile.core.calls import CallSet
from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan
from dgprecompile.core.secrets import hide
from dgprecompile.core.variables import Variables, server_variables
from dgprecompile.core.warmup import MAX_M, MSet, Shape
from dgprecompile.engines import installed_engines
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.left_out import Selection, for_other_jits
from dgprecompile.engines.settings import encoders_of
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.library import engine_version
from dgprecompile.models.config import Config
from dgprecompile.models.families import UnknownArchitectureError, describe
from dgprecompile.models.model import Model, fp8_encoders
from dgprecompile.models.quantization import read_quantization
from dgprecompile.models.vision import tower_of
from dgprecompile.planning import mlists
from dgprecompile.planning.adapters import Adapters, adapters_of
from dgprecompile.planning.coverage import Coverage
from dgprecompile.planning.draft import add_draft
from dgprecompile.planning.extra_calls import given_calls, parse_shape, read_recordings, recorded_calls, recorded_gpus
from dgprecompile.planning.given_variables import for_the_cache, for_the_stack
from dgprecompile.planning.rehearsal_inputs import RECORD_IT, RehearsalInputs, no_calls
from dgprecompile.planning.server import GivenFlags, Server, config_of, read_servers, refuse_unknown
from dgprecompile.tracing.recording import Recording

log = logging.getLogger(__name__)


def _gpu_meant(gpu: str | Gpu | None) -> Gpu | None:
    """The GPU that is named, or else the one that is present."""
    if isinstance(gpu, Gpu):
        return gpu
    if not isinstance(gpu, str | None):
        raise InputError(f"gpu is a {type(gpu).__name__}; expected one name, such as 'h200'. Make a plan for each GPU.")
    named = None if gpu is None else gpus.parse(gpu)
    found = present_gpu()
    if named is None or found is None:
        return named or (found if found and found.supported else None)
    # Cards of one name or one SM count differ, so the table is only for those that are not here.
    same = found.cuda_name == named.cuda_name if named.name in gpus.KNOWN else found.spec == named.spec
    return replace(found, name=named.name, arm_host=named.arm_host) if same else named


def _no_gpu() -> str:
    found = present_gpu()
    return f"the {found.name} (sm{found.major}{found.minor}) is not supported" if found else "found no GPU"


def choose_gpu(gpu: str | Gpu | None, fallback: str | None = None) -> Gpu:
    if meant := _gpu_meant(gpu):
        return meant
    log.info("%s: working for %s; name another with --gpu", _no_gpu(), fallback or "H100/H200 (sm90, 132 SMs)")
    return gpus.parse(fallback or "h200")


def gpu_not_named() -> InputError:
    """The error for `verify` with no GPU present or named: an assumed one would prove nothing about the server's."""
    return InputError(f"{_no_gpu()}, and none is named. Give --gpu with the one that will serve, such as h200.")


def plan(
    model: str | os.PathLike[str] | None = None,
    flags: GivenFlags | Flags = (),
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
    multi_gpu_graphs: bool = False,
    needs_gpu: bool = False,
    allow_partial: bool = False,
    entry_point: str | None = None,
    files: Mapping[str, str] | None = None,
) -> Plan:
    """Make a plan; see `dgprecompile.plan`.

    This goes by the rules alone. The plan's `inputs` say whether the engine is to be asked too.
    """
    if mode not in mlists.MODES:
        raise InputError(f"the mode is {mode!r}; expected full or fast.")
    if max_m is not None and not 1 <= max_m <= MAX_M:
        raise InputError(f"--max-m is {max_m}; expected a whole number within 1..{MAX_M}.")
    all_jits |= multi_gpu_graphs
    beside = None if folder is None else Path(folder)
    servers = read_servers(model, flags, command, engine, env, beside, entry_point, files)
    if not allow_partial:
        refuse_unknown(list(dict.fromkeys(line for server in servers for line in _unknown(server))))
    given = [parse_shape(shape) if isinstance(shape, str) else shape for shape in shapes]
    recordings = read_recordings(replay)
    if any(server.model is None for server in servers):
        if not given and not recordings:
            raise InputError(
                "nothing to plan; expected --model, --shape or --replay. Try --model deepseek-ai/DeepSeek-V3 --tp 8."
            )
        if from_engine or all_jits:
            option = "--all-jits" if all_jits else "--from-engine"
            raise InputError(f"{option} needs a model to run; found only shapes or recordings. Give --model too.")

    recorded_on = next((recording.gpu for recording in recordings), None)
    if (assumed := gpu is None and recorded_on is None and _gpu_meant(None) is None) and needs_gpu:
        raise gpu_not_named()
    device = choose_gpu(gpu, recorded_on)
    if not device.runs_deep_gemm and gpu is None and recorded_on:
        device = gpus.parse(recorded_on)
    if not device.runs_deep_gemm:
        if given or recordings:
            raise InputError(
                f"shapes and recordings are DeepGEMM's, which does not run on {device.name}; expected Hopper or later. "
                "Name such a GPU with --gpu."
            )
        from_engine = False  # only the other JITs need the engine
    unseen = recorded_gpus(recordings) if gpu is None and len(recorded_gpus(recordings)) > 1 else []
    planner = _Planner(
        device,
        assumed,
        Coverage(mode, max_m, tuple(num_sms), MSet()),
        given,
        recordings,
        [f"the calls recorded on {other}. Plan for that GPU too." for other in unseen if other != device.spec],
        beside,
        revision,
        True if all_jits else from_engine,
        all_jits,
        multi_gpu_graphs,
        allow_empty or all_jits or len(servers) > 1,
    )
    plans = [planner.plan(server) for server in servers]
    if not (engine or command or isinstance(flags, Mapping) or installed_engines()):
        plans = [(replace(made, engine_assumed=True), why) for made, why in plans]
    if not (allow_empty or any(made.requests or (made.inputs and made.inputs.required) for made, _ in plans)):
        raise no_calls(*plans[0])
    distinct: list[Plan] = []
    for made, _ in plans:  # a script's branches often differ only in what changes no kernel, such as a rank
        asks = made.inputs and made.inputs.wanted  # and then any flag may matter
        if asks or all(replace(other, ignored_flags=made.ignored_flags) != made for other in distinct):
            distinct.append(made)
    return replace(distinct[0], other_servers=tuple(distinct[1:]))


def _unknown(server: Server) -> tuple[str, ...]:
    return tuple(map(hide, (*server.flags.unknown, *for_the_stack(server.variables, server.engine)[1])))


@dataclass(frozen=True)
class _Planner:
    """Plans each server of one command, and holds what they have in common."""

    gpu: Gpu
    gpu_assumed: bool
    coverage: Coverage
    shapes: list[Shape]
    recordings: list[Recording]
    not_covered: list[str]
    folder: Path | None
    revision: str | None
    from_engine: bool | None
    all_jits: bool
    multi_gpu_graphs: bool
    allow_empty: bool

    def plan(self, server: Server) -> tuple[Plan, str]:
        """The server's plan, and why it is empty, if it is."""
        name, engine, flags, changes = server
        variables = server_variables(changes)
        config = None if name is None else config_of(name, self.revision or flags.revision, variables)
        model, by_rules, refusal, doubts = None, CallSet(self.gpu), None, list(flags.unchecked)
        try:
            if not self.gpu.runs_deep_gemm:
                by_rules.elsewhere, doubts = [f"every GEMM: DeepGEMM does not run on {self.gpu.name}"], []
            elif config is not None:
                model, by_rules = self._by_rules(server, config, variables)
                doubts += filter(None, [engine.release_doubt(engine_version(engine.name))])
        except InputError as error:
            if not (self.from_engine or (self.from_engine is None and isinstance(error, UnknownArchitectureError))):
                raise
            refusal = error  # the engine has the last word

        swept = mlists.sweep(self.coverage.mode, engine.chunk_size(flags, variables, self.gpu), engine.sweep_overshoots)
        coverage = self.coverage._replace(swept=swept)
        made = self._plan_of(server, config, by_rules, doubts, coverage)
        if name and config:
            encoders = [gap for gap, is_run in _encoders(config, flags).items() if is_run]
            settles = (*map(hide, by_rules.not_covered), *doubts, *encoders)
            asked = (name, config, flags, tuple(dict(changes).items()), self.folder, coverage, settles, refusal)
            adapters = Adapters() if self.from_engine is False else adapters_of(flags, self.folder)
            options = (self.from_engine, self.all_jits, self.allow_empty, adapters.configs, self.multi_gpu_graphs)
            inputs = RehearsalInputs(engine, *asked, *options)
            left = for_other_jits(engine, flags, config, variables, self.folder) if self.all_jits else Selection()
            gaps = dict.fromkeys(map(hide, (*made.not_covered, *adapters.not_covered, *left.not_covered)))
            made = replace(made, inputs=inputs, not_covered=tuple(gaps), left_to_server=tuple(left.left_to_server))
        return made, _why_empty(model, made)

    def _by_rules(self, server: Server, config: Config, variables: Variables) -> tuple[Model, CallSet]:
        engine, flags = server.engine, server.flags
        overridden = config.overridden(flags.overrides or {})
        model = Model(overridden, describe(overridden), read_quantization(overridden))
        deployment = Deployment(engine_version(engine.name), model, flags, variables, self.gpu)
        found: CallSet = engine.part("rules").calls_of(deployment)
        if (draft := engine.draft(flags)) and draft.model != flags.model:  # or else it is the model's own draft layer
            add_draft(found, engine, draft, deployment, self.folder)
        return model, found

    def _plan_of(
        self, server: Server, config: Config | None, found: CallSet, doubts: list[str], coverage: Coverage
    ) -> Plan:
        name, engine, flags, changes = server
        calls = [*found.calls, *given_calls(self.shapes, engine, self.gpu)]
        listed = map(str, self.shapes) if len(self.shapes) <= 3 else [f"{len(self.shapes)} given shapes"]
        sources = [name, flags.summary, *listed, *(recording.path.name for recording in self.recordings)]
        not_covered = [*found.not_covered, *self.not_covered, *(gap for each in self.recordings for gap in each.gaps)]
        not_covered += _encoders(config, flags) if self.gpu.runs_deep_gemm else []
        return Plan(
            engine.name,
            self.gpu,
            coverage.shapes(self.gpu, calls, recorded_calls(self.gpu, self.recordings)),
            deployment=hide(f"{engine.name}: " + " ".join(source for source in sources if source)),
            not_covered=tuple(map(hide, dict.fromkeys(not_covered))),
            not_deep_gemm=tuple(map(hide, dict.fromkeys(found.elsewhere))),
            ignored_flags=flags.ignored,
            unchecked=tuple(doubts),
            unknown=_unknown(server),
            cache_variables=for_the_cache(changes),
            stack_variables=for_the_stack(changes, engine)[0],
            model=name and hide(name),
            gpu_assumed=self.gpu_assumed,
        )


def _encoders(config: Config | None, flags: Flags) -> dict[str, bool]:
    """A gap for each encoder that may call DeepGEMM, and whether a rehearsal closes it."""
    if config is None or not encoders_of(flags, overridden := config.overridden(flags.overrides or {})):
        return {}
    gaps = {}
    for kind in fp8_encoders(overridden):
        is_run = kind == "vision" and kind in fp8_encoders(config) and tower_of(config) is not None
        gap = f"the {kind} encoder, which the config does not leave out of block FP8"
        gaps[gap if is_run else f"{gap}. {RECORD_IT}"] = is_run
    return gaps


def plan_each(
    gpu: Sequence[str | Gpu | None] = (), replay: Iterable[str | os.PathLike[str]] = (), **options: Any
) -> list[Plan]:
    """A plan for each GPU that is named, or else for each of several that the recordings saw."""
    recordings = read_recordings(replay)
    seen_on = recorded_gpus(recordings)
    devices = list(dict.fromkeys(filter(lambda name: name is not None, gpu)))
    plans = [plan(gpu=each, replay=recordings, **options) for each in devices or (seen_on if seen_on[1:] else [None])]
    return each_server(plans)


def each_server(plans: Iterable[Plan]) -> list[Plan]:
    """A plan for each server, with none inside another."""
    return [each for made in plans for each in (replace(made, other_servers=()), *made.other_servers)]


def _why_empty(model: Model | None, made: Plan) -> str:
    if not made.gpu.runs_deep_gemm:
        reason = f"DeepGEMM does not run on {made.gpu.name}, where only --all-jits has work to do"
    elif model is None:
        reason = "the recording holds no calls"
    elif not model.quantization.block:
        reason = f"it is {model.quantization.description}, and DeepGEMM runs FP8 in blocks of 128 x 128"
    else:
        reason = "; ".join(made.not_deep_gemm) or "its ignore list leaves out every GEMM"
    return reason + "".join(f"; not covered: {gap.rstrip('.')}" for gap in made.not_covered)
