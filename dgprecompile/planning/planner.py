"""Puts a plan together from a model, a server's flags, extra shapes and recordings."""

from __future__ import annotations

import logging
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dgprecompile import gpus
from dgprecompile._warmup import KINDS, MAX_M, MSet, Shape, shape_problem
from dgprecompile.engines import flags as server_flags
from dgprecompile.engines import sglang, vllm
from dgprecompile.engines.flag_tables import SGLANG, VLLM
from dgprecompile.engines.folders import choose_engine
from dgprecompile.engines.needs import Model, Need, Needs
from dgprecompile.errors import InputError
from dgprecompile.gpus import Gpu
from dgprecompile.models.families import describe
from dgprecompile.models.quantization import read_quantization
from dgprecompile.models.source import load_config
from dgprecompile.planning import mlists
from dgprecompile.planning.plan import Plan, PlannedShape
from dgprecompile.recording import read_recording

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


def parse_flags(engine: str, flags: str | Sequence[str]) -> server_flags.Flags:
    try:
        tokens = shlex.split(flags) if isinstance(flags, str) else [str(flag) for flag in flags]
    except ValueError as error:
        raise InputError(f"cannot split the flags {flags!r}: {error}. Check their quotes.") from None
    own, foreign = (SGLANG, VLLM) if engine == "sglang" else (VLLM, SGLANG)
    return server_flags.parse(engine, own, foreign, tokens)


def choose_gpu(gpu: str | Gpu | None, fallback: str | None = None) -> Gpu:
    if gpu is not None:
        return gpus.parse(gpu) if isinstance(gpu, str) else gpu
    found = gpus.present()
    if found is not None and found.supported:
        return found
    seen = f"DeepGEMM does not run on the {found.name}" if found else "found no GPU"
    log.info("%s: working for %s; name another with --gpu", seen, fallback or "H100/H200 (sm90, 132 SMs)")
    return gpus.parse(fallback or "h200")


def _by_request(shape: Shape) -> bool:
    return shape.kind in KINDS and KINDS[shape.kind].counts_requests(shape)


def _any_m(layer: str, shape: Shape, seen: int = 1) -> Need:
    """With no model to say how far serving reaches, it is taken to reach as far as the engine's sweep."""
    return Need(layer, shape, max(seen, _REQUESTS)) if _by_request(shape) else Need(layer, shape, seen, swept=True)


def _given_shape(shape: Shape, engine: str, gpu: Gpu) -> list[Need]:
    """A shape with no model behind it is covered in each way that the engine may call it."""
    variants, by_request = [shape], _by_request(shape)
    if shape.kind.endswith("contiguous"):
        fitted = replace(shape, fitted=shape.fitted or gpu.major == 10)
        variants = [fitted, replace(fitted, psum=True)] if engine == "vllm" else [fitted]
    elif shape.kind in ("logits", "prenorm") or by_request:
        page = shape.page or (64 if by_request else 0)
        variants = [replace(shape, page=page, style=shape.style or ("vllm" if engine == "vllm" else ""))]
    return [_any_m("--shape", variant) for variant in variants]


def plan(
    model: str | os.PathLike[str] | None = None,
    flags: str | Sequence[str] = (),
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
    engine = choose_engine(engine)
    rules = sglang if engine == "sglang" else vllm
    parsed = parse_flags(engine, flags)
    name = parsed.get("model") if model is None else os.fspath(model)
    if parsed.get("model") not in (None, name) and not parsed.get("config"):
        raise InputError(f"found {parsed.get('model')!r} besides the model {name!r}; expected a flag, and one model.")
    given = [parse_shape(shape) if isinstance(shape, str) else shape for shape in shapes]
    recordings = [read_recording(Path(path)) for path in replay]
    if name is None and not given and not recordings:
        raise InputError(
            "nothing to plan; expected --model, --shape or --replay. Try --model deepseek-ai/DeepSeek-V3 --tp 8."
        )

    loaded = None
    if name is not None:
        config = load_config(name, revision or parsed.get("revision")).overridden(parsed.get("overrides", {}))
        loaded = Model(config, describe(config), read_quantization(config))
    device = choose_gpu(gpu, next((recording.gpu for recording in recordings), None))
    needs = rules.needs(loaded, parsed, device) if loaded else Needs(device)
    needs.calls += [need for shape in given for need in _given_shape(shape, engine, device)]
    for count in num_sms:
        needs.again_with_sms(count, "--num-sms", lambda need: True)

    swept = mlists.sweep(mode, rules.chunk_size(parsed, device), overshoot=engine == "sglang")
    planned: dict[Shape, PlannedShape] = {}

    def add(shape: Shape, ms: MSet, layer: str) -> None:
        if problem := shape_problem(shape, device.target):
            raise InputError(f"DeepGEMM cannot run {shape} ({layer}) on {device.name}: {problem}.")
        before = planned.get(shape, PlannedShape(shape, MSet()))
        planned[shape] = PlannedShape(shape, before.ms | ms, tuple(dict.fromkeys((*before.layers, layer))))

    def ms_of(need: Need) -> MSet:
        if max_m is None:
            return mlists.up_to(mode, need.reach) | (swept if need.swept else MSet())
        return mlists.up_to(mode, min(max_m, need.reach) if _by_request(need.shape) else max_m)

    for need in needs.calls:
        add(need.shape, ms_of(need), need.layer)
    for recording in recordings:
        for shape, (function, seen) in recording.calls.items():
            need = _any_m(function, shape, seen.last)
            add(shape, ms_of(need) | seen if seen else MSet.of([1]), function)

    if not planned and not allow_empty:
        raise InputError(_why_empty(name, loaded, needs))
    listed = map(str, given) if len(given) <= 3 else [f"{len(given)} given shapes"]
    sources = [name, parsed.summary, *listed, *(recording.path.name for recording in recordings)]
    return Plan(
        engine,
        device,
        tuple(planned.values()),
        deployment=f"{engine}: " + " ".join(source for source in sources if source),
        not_covered=tuple(dict.fromkeys(needs.not_covered)),
        not_deep_gemm=tuple(dict.fromkeys(needs.elsewhere)),
        ignored_flags=tuple(parsed.ignored),
    )


def _why_empty(name: str | None, model: Model | None, needs: Needs) -> str:
    if model is None:
        reason = "the recording holds no calls"
    elif not model.quantization.block:
        reason = f"it is {model.quantization.description}, and DeepGEMM runs FP8 in blocks of 128 x 128"
    else:
        reason = "; ".join(dict.fromkeys(needs.elsewhere)) or "its ignore list leaves out every product"
    return f"{name or 'this'} makes no DeepGEMM calls: {reason}. There is nothing to bake; --allow-empty accepts that."
