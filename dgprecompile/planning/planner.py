"""Puts a plan together from a model, a server's flags, extra shapes and recordings."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dgprecompile.core import gpus
from dgprecompile.core.calls import CallSet, GemmCall
from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan, PlannedShape
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import KINDS, MAX_M, MSet, Shape, shape_problem
from dgprecompile.engines import choose_engine
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flag_reader import parse_flags
from dgprecompile.engines.flags import Flags
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.library import engine_version
from dgprecompile.models.families import describe
from dgprecompile.models.model import Model
from dgprecompile.models.quantization import read_quantization
from dgprecompile.models.source import load_config
from dgprecompile.planning import mlists
from dgprecompile.tracing.recording import read_recording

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
    if gpu is not None:
        return gpus.parse(gpu) if isinstance(gpu, str) else gpu
    found = present_gpu()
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


def plan(
    model: str | os.PathLike[str] | None = None,
    flags: str | Sequence[str] | Flags = (),
    *,
    shapes: Iterable[str | Shape] = (),
    replay: Iterable[str | os.PathLike[str]] = (),
    engine: str | None = None,
    gpu: str | Gpu | None = None,
    mode: str = "full",
    max_m: int | None = None,
    num_sms: Iterable[int] = (),
    revision: str | None = None,
    allow_empty: bool = False,
) -> Plan:
    """Find the shapes that a server will call. The arguments are the command line's options of the same names.

    `flags` are the server's own, as a string or a list. Raises InputError for anything wrong in them.
    """
    if mode not in mlists.MODES:
        raise InputError(f"the mode is {mode!r}; expected full or fast.")
    if max_m is not None and not 1 <= max_m <= MAX_M:
        raise InputError(f"--max-m is {max_m}; expected a whole number within 1..{MAX_M}.")
    server, variables = choose_engine(engine), Variables(os.environ)
    parsed = flags if isinstance(flags, Flags) else parse_flags(server, flags)
    name = parsed.model if model is None else os.fspath(model)
    if parsed.model not in (None, name) and not parsed.config:
        raise InputError(f"found {parsed.model!r} besides the model {name!r}; expected a flag, and one model.")
    given = [parse_shape(shape) if isinstance(shape, str) else shape for shape in shapes]
    recordings = [read_recording(Path(path)) for path in replay]
    if name is None and not given and not recordings:
        raise InputError(
            "nothing to plan; expected --model, --shape or --replay. Try --model deepseek-ai/DeepSeek-V3 --tp 8."
        )

    loaded = None
    if name is not None:
        config = load_config(name, revision or parsed.revision).overridden(parsed.overrides or {})
        loaded = Model(config, describe(config), read_quantization(config))
    device = choose_gpu(gpu, next((recording.gpu for recording in recordings), None))
    deployment = loaded and Deployment(engine_version(server.name), loaded, parsed, variables, device)
    found: CallSet = server.part("rules").calls_of(deployment) if deployment else CallSet(device)
    variants = [variant for shape in given for variant in server.variants(_with_defaults(shape, device))]
    found.calls += [_unbounded(GemmCall("--shape", variant, 1)) for variant in variants]
    for count in num_sms:
        found.again_with_sms(count, "--num-sms", lambda call: True)
    found.calls += [_unbounded(call) for recording in recordings for call in recording.calls]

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
        deployment=f"{server.name}: " + " ".join(source for source in sources if source),
        not_covered=tuple(dict.fromkeys(found.not_covered)),
        not_deep_gemm=tuple(dict.fromkeys(found.elsewhere)),
        ignored_flags=parsed.ignored,
    )


def _why_empty(name: str | None, model: Model | None, found: CallSet) -> str:
    if model is None:
        reason = "the recording holds no calls"
    elif not model.quantization.block:
        reason = f"it is {model.quantization.description}, and DeepGEMM runs FP8 in blocks of 128 x 128"
    else:
        reason = "; ".join(dict.fromkeys(found.elsewhere)) or "its ignore list leaves out every GEMM"
    return f"{name or 'this'} makes no DeepGEMM calls: {reason}. There is nothing to bake; --allow-empty accepts that."
