"""The kinds of kernel, by name. A new kind is one file here, with a `KINDS` of its own."""

import importlib
import pkgutil
from contextlib import suppress
from dataclasses import replace

from ..calls import Call, Target
from ..memory import backing_bytes
from ..shapes import Shape
from .base import Kind

# Manifests are trusted only under the same revision. Raise it when a kind's calls change.
REVISION = 1

_MODULES = [importlib.import_module(f".{found.name}", __name__) for found in pkgutil.iter_modules(__path__)]
KINDS: dict[str, Kind] = {kind.name: kind for module in _MODULES for kind in getattr(module, "KINDS", ())}

_MAX_DIMENSION = 1 << 20
_MAX_GROUPS = 1 << 13
_MAX_WEIGHT = 1 << 38


def shape_problem(shape: Shape, target: Target) -> str | None:
    """Why `shape` cannot be a DeepGEMM call, or None. DeepGEMM has the last word, during discovery."""
    kind = KINDS.get(shape.kind)
    if kind is None:
        return f"the kind must be one of {', '.join(name for name in KINDS if name != 'recorded')}"
    if not (1 <= shape.n <= _MAX_DIMENSION and 1 <= shape.k <= _MAX_DIMENSION):
        return f"N and K must be within 1..{_MAX_DIMENSION}"
    if not 1 <= shape.groups <= (_MAX_GROUPS if kind.grouped else 1):
        return f"groups must be within 1..{_MAX_GROUPS}" if kind.grouped else f"{shape.kind} has no groups"
    if shape.groups * shape.n * shape.k > _MAX_WEIGHT:
        return "the weight would not fit any GPU"
    if type(shape.num_sms) is not int or not 0 <= shape.num_sms <= target.num_sms:
        return f"the SM count must be within 1..{target.num_sms}"
    return kind.problem(shape, target)


def under_its_kind(shape: Shape, target: Target) -> Shape:
    """The first kind's name for the shape's call, so that a recorded call compares with a planned one."""
    call, settings = KINDS[shape.kind].call(shape, 128, "served", target), KINDS[shape.kind].settings(shape)
    for kind in KINDS.values():
        with suppress(IndexError, ValueError):  # a recording may hold any arguments
            if found := kind.shape_of(call):
                fitted = shape.fitted or (kind.aligned(found) and "alignment" in settings)
                return replace(found, num_sms=shape.num_sms, fitted=fitted)
    return shape


def _largest_call(shape: Shape, m: int, major: int, num_sms: int) -> Call:
    kind = KINDS[shape.kind]
    return kind.call(shape, m, kind.layouts(shape)[0], Target(major, num_sms))


def memory_bytes(shape: Shape, m: int, major: int = 9, num_sms: int = 132) -> int:
    """The GPU memory of one call with a buffer for each operand: scales and their conversion included."""
    call = _largest_call(shape, m, major, num_sms)
    return sum(operand.nbytes for operand in call.operands()) + call.workspace


def load_bytes(shape: Shape, m: int, major: int, num_sms: int) -> int:
    """The GPU memory that loading the kernels of one call takes: its operands share a mirrored buffer."""
    call = _largest_call(shape, m, major, num_sms)
    return backing_bytes(max((operand.nbytes for operand in call.operands()), default=0)) + call.workspace
