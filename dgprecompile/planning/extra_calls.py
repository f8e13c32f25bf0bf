"""Calls that have no model behind them: given shapes, and recordings."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgprecompile.core.calls import GemmCall
from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.warmup import KINDS, Shape
from dgprecompile.engines.engine import Engine
from dgprecompile.planning.coverage import by_request
from dgprecompile.tracing.recording import Recording, read_recording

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
    if found[4] is None and kind.endswith(("contiguous", "masked", "bmm", "einsum")) and kind in KINDS:
        raise InputError(
            f"--shape is {text!r}, with no group count; expected {kind}:{found[2]}x{found[3]}xGROUPS. The count is "
            "compiled into the kernel, so give the experts, heads or groups on one rank."
        )
    return Shape(kind, int(found[2]), int(found[3]), int(found[4] or 1))


def _unbounded(call: GemmCall) -> GemmCall:
    """Extend a call's Ms as far as the engine's sweep, since no model says how far serving reaches."""
    if not call.max_m:
        return call
    return call._replace(max_m=max(call.max_m, _REQUESTS)) if by_request(call.shape) else call._replace(swept=True)


def _with_defaults(shape: Shape, gpu: Gpu) -> Shape:
    if shape.kind.endswith("contiguous"):
        return replace(shape, fitted=shape.fitted or not gpu.hopper)
    return replace(shape, page=shape.page or 64) if by_request(shape) else shape


def given_calls(shapes: Iterable[Shape], engine: Engine[Any], gpu: Gpu) -> list[GemmCall]:
    variants = (variant for shape in shapes for variant in engine.variants(_with_defaults(shape, gpu)))
    return [_unbounded(GemmCall("--shape", variant, 1)) for variant in variants]


def recorded_calls(gpu: Gpu, recordings: list[Recording]) -> list[GemmCall]:
    return [_unbounded(call) for call in _recorded_for(gpu, recordings)]


def read_recordings(replay: Iterable[str | os.PathLike[str] | Recording]) -> list[Recording]:
    return [each if isinstance(each, Recording) else read_recording(Path(each)) for each in replay]


def recorded_gpus(recordings: list[Recording]) -> list[str]:
    return list(dict.fromkeys(gpu for recording in recordings for gpu in recording.by_gpu if gpu))


def _recorded_for(device: Gpu, recordings: list[Recording]) -> list[GemmCall]:
    """The recorded calls of this GPU's generation, or failing that all: another's scales have another type."""
    seen_on = recorded_gpus(recordings)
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
