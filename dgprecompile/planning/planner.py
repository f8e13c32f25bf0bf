"""Puts a plan together from a model, a server's flags, extra shapes and recordings."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgprecompile.core import gpus
from dgprecompile.core.calls import CallSet, GemmCall
from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan, PlannedShape
from dgprecompile.core.warmup import KINDS, MAX_M, MSet, Shape, shape_problem
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.secrets import hidden_in_errors, hide
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.library import engine_version
from dgprecompile.models.families import describe
from dgprecompile.models.model import Model
from dgprecompile.models.quantization import read_quantization
from dgprecompile.planning import mlists
from dgprecompile.planning.given_variables import for_the_cache, server_variables, without_effect
from dgprecompile.planning.server import config_of, read_server
from dgprecompile.tracing.recording import Recording, read_recording, with_sms

log = logging.getLogger(__name__)

# The largest batch, where no flags tell.
_REQUESTS = 1024


def parse_shape(text: str) -> Shape:
    found = re.fullmatch(
        r"(\w+):([0-9]{1,9})x([0-9]{1,9})(?:x([0-9]{1,9}))?", text.strip().lower().replace("\u00d7", "x")
    )
    if found is None:
        raise InputError(
            f"--shape is {text!r}; expected KIND:NxK[xGROUPS], such as normal:7168x2048 or masked:4096x7168x32."
        )
    kind = found[1]
    if found[4] is None and kind.endswith(("contiguous", "masked")) and kind in KINDS:
        log.warning(
            "--shape %s names no group count, so it is baked for one group; the count is part of the kernel", text
        )
    return Shape(kind, int(found[2]), int(found[3]), int(found[4] or 1))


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


def _by_request(shape: Shape) -> bool:
    return shape.kind in KINDS and KINDS[shape.kind].counts_requests(shape)


def _unbounded(call: GemmCall) -> GemmCall:
    """With no model to say how far serving reaches, it is taken to reach as far as the engine's sweep."""
    if not call.max_m:
        return call
    return call._replace(max_m=max(call.max_m, _REQUESTS)) if _by_request(call.shape) else call._replace(swept=True)


def _with_defaults(shape: Shape, gpu: Gpu) -> Shape:
    if shape.kind.endswith("contiguous"):
        return replace(shape, fitted=shape.fitted or gpu.blackwell)
    return replace(shape, page=shape.page or 64) if _by_request(shape) else shape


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
) -> Plan:
    """Find the shapes that a server will call. The arguments are the command line's options of the same names.

    `flags` are the server's own, as a string or a list; `command` is its whole command, whose model `model` replaces.
    `env` holds variables that the server has besides this process's. The files that flags name are looked for in
    `folder` first. Raises InputError for anything wrong in them.
    """
    if mode not in mlists.MODES:
        raise InputError(f"the mode is {mode!r}; expected full or fast.")
    if max_m is not None and not 1 <= max_m <= MAX_M:
        raise InputError(f"--max-m is {max_m}; expected a whole number within 1..{MAX_M}.")
    name, server, parsed, changes = read_server(model, flags, command, engine, env, folder)
    variables = server_variables(changes)
    given = [parse_shape(shape) if isinstance(shape, str) else shape for shape in shapes]
    recordings = _read(replay)
    if name is None and not given and not recordings:
        raise InputError(
            "nothing to plan; expected --model, --shape or --replay. Try --model deepseek-ai/DeepSeek-V3 --tp 8."
        )

    loaded = None
    if name is not None:
        config = config_of(name, revision or parsed.revision, variables).overridden(parsed.overrides or {})
        loaded = Model(config, describe(config), read_quantization(config))
    device = choose_gpu(gpu, next((recording.gpu for recording in recordings), None))
    deployment = loaded and Deployment(engine_version(server.name), loaded, parsed, variables, device)
    found: CallSet = server.part("rules").calls_of(deployment) if deployment else CallSet(device)
    variants = [variant for shape in given for variant in server.variants(_with_defaults(shape, device))]
    found.calls += [_unbounded(GemmCall("--shape", variant, 1)) for variant in variants]
    replayed = [_unbounded(call) for call in _recorded_for(device, recordings)]
    for count in num_sms:
        found.again_with_sms(count, "--num-sms", lambda call: True)
        if count < device.num_sms:
            replayed += [with_sms(call, count, device.num_sms) for call in replayed if not call.shape.num_sms]
    found.calls += replayed
    if gpu is None and len(seen_on := _recorded_gpus(recordings)) > 1:
        found.not_covered += [f"the calls recorded on {other}" for other in seen_on if other != device.spec]
    doubts = [*parsed.unchecked, *without_effect(changes, server)]
    if deployment and (doubt := server.release_doubt(deployment.version)):
        doubts.append(doubt)

    swept = mlists.sweep(mode, server.chunk_size(parsed, variables, device), server.sweep_overshoots)
    planned: dict[Shape, PlannedShape] = {}
    for call in found.calls:
        shape = call.shape
        if problem := shape_problem(shape, device.target):
            raise InputError(f"DeepGEMM cannot run {shape} ({call.layer}) on {device.name}: {problem}.")
        if max_m is None or not call.max_m:
            ms = mlists.up_to(mode, max(1, call.max_m)) | (swept if call.swept else MSet())
        else:
            ms = mlists.up_to(mode, min(max_m, call.max_m) if _by_request(shape) else max_m)
        before = planned.get(shape, PlannedShape(shape, MSet()))
        layers = tuple(dict.fromkeys((*before.layers, call.layer)))
        planned[shape] = PlannedShape(shape, before.ms | ms | call.seen, layers)

    if not planned and not allow_empty:
        raise InputError(_why_empty(name, loaded, found))
    listed = map(str, given) if len(given) <= 3 else [f"{len(given)} given shapes"]
    sources = [name, parsed.summary, *listed, *(recording.path.name for recording in recordings)]
    return Plan(
        server.name,
        device,
        tuple(planned.values()),
        deployment=hide(f"{server.name}: " + " ".join(source for source in sources if source)),
        not_covered=tuple(map(hide, dict.fromkeys(found.not_covered))),
        not_deep_gemm=tuple(map(hide, dict.fromkeys(found.elsewhere))),
        ignored_flags=parsed.ignored,
        unchecked=tuple(doubts),
        cache_variables=for_the_cache(changes),
    )


def plan_each(
    gpu: Sequence[str | Gpu | None] = (), replay: Iterable[str | os.PathLike[str]] = (), **options: Any
) -> list[Plan]:
    """A plan for each GPU that is named, or else for each of several that the recordings saw."""
    recordings = _read(replay)
    seen_on = _recorded_gpus(recordings)
    devices = list(dict.fromkeys(filter(lambda name: name is not None, gpu)))
    return [plan(gpu=each, replay=recordings, **options) for each in devices or (seen_on if seen_on[1:] else [None])]


def _read(replay: Iterable[str | os.PathLike[str] | Recording]) -> list[Recording]:
    return [each if isinstance(each, Recording) else read_recording(Path(each)) for each in replay]


def _recorded_gpus(recordings: list[Recording]) -> list[str]:
    return list(dict.fromkeys(gpu for recording in recordings for gpu in recording.by_gpu if gpu))


def _recorded_for(device: Gpu, recordings: list[Recording]) -> list[GemmCall]:
    """Another generation's calls have scales of another type, so they are a last resort."""
    seen_on = _recorded_gpus(recordings)
    alike = [spec for spec in seen_on if re.fullmatch(rf"sm{device.major}[0-9]:[0-9]+", spec)]
    if len(seen_on) < 2 or not alike:
        return [call for recording in recordings for call in recording.calls]
    return [
        call
        for recording in recordings
        for spec in (None, *alike)
        for call in recording.by_gpu.get(spec, ())
        if call.shape.num_sms <= device.num_sms
    ]


def _why_empty(name: str | None, model: Model | None, found: CallSet) -> str:
    if model is None:
        reason = "the recording holds no calls"
    elif not model.quantization.block:
        reason = f"it is {model.quantization.description}, and DeepGEMM runs FP8 in blocks of 128 x 128"
    else:
        reason = "; ".join(dict.fromkeys(found.elsewhere)) or "its ignore list leaves out every GEMM"
    return f"{name or 'this'} makes no DeepGEMM calls: {reason}. There is nothing to bake; --allow-empty accepts that."
