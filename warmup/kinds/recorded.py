"""Calls that were seen in a running program, and are made again for other Ms."""

import json
from functools import lru_cache
from typing import Any

from ..adapter import SETTINGS
from ..calls import ITEM_BYTES, Call, Dtype, Operand, Target
from ..shapes import Shape
from ..signatures import FUNCTIONS as FUNCTIONS
from ..signatures import SCHEDULE, m_of, tensor_of, with_m
from .base import Kind

# M in a template: a multiple of every row alignment.
_TEMPLATE_M = 13440


def encode(value: Any) -> Any:
    """An argument as JSON data."""
    if isinstance(value, Operand):
        return {"dtype": value.dtype, "shape": list(value.shape), "strides": list(value.strides)}
    if isinstance(value, Dtype):
        return {"dtype": value.name}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return value


def _decode(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list) and depth < 3:
        return tuple(_decode(item, depth + 1) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if not isinstance(value, dict) or not isinstance(value.get("dtype"), str) or value["dtype"] not in ITEM_BYTES:
        raise ValueError(f"found the argument {str(value)[:80]}; expected a tensor, a dtype or a plain value")
    if "shape" not in value:
        return Dtype(value["dtype"])
    shape, strides = value["shape"], value.get("strides")
    if not (
        isinstance(shape, list)
        and isinstance(strides, list)
        and len(shape) == len(strides) <= 6
        and all(type(number) is int and number >= 0 for number in shape + strides)
        and (operand := Operand(value["dtype"], tuple(shape), tuple(strides))).nbytes < 1 << 40
    ):
        raise ValueError(f"found the tensor {str(value)[:120]}; expected sizes and strides of under a terabyte")
    return operand


def _parse(data: Any) -> tuple[Call, dict[str, Any]]:
    function, args, kwargs, settings = (data.get(key) for key in ("function", "args", "kwargs", "settings"))
    if not isinstance(function, str) or function not in FUNCTIONS:
        raise ValueError(f"found the function {function!r}; expected one of DeepGEMM's kernel functions")
    if not (isinstance(args, list) and isinstance(kwargs, dict) and isinstance(settings, dict)):
        raise ValueError("expected a list `args`, and objects `kwargs` and `settings`")
    if unknown := sorted(set(settings) - set(SETTINGS)):
        raise ValueError(f"found the setting {unknown[0]!r}; expected one of {', '.join(SETTINGS)}")
    positional = [_decode(value) for value in args]
    named = {name: _decode(value) for name, value in kwargs.items()}
    for name in FUNCTIONS[function].names[len(positional) :]:
        if name not in named:
            break
        positional.append(named.pop(name))
    return Call(function, tuple(positional), named), {name: _decode(value) for name, value in settings.items()}


def to_shape(data: dict[str, Any]) -> tuple[Shape, int | None]:
    """The shape that a recorded call belongs to, and its M if it has one. Raises ValueError on bad data."""
    call, settings = _parse(data)
    n = k = groups = 1
    try:
        m = m_of(call)
        if m is not None:
            call = with_m(call, _TEMPLATE_M)
            if "b" in (names := FUNCTIONS[call.function].names):
                *outer, n, k = tensor_of(call.args[names.index("b")]).shape
                groups = outer[0] if outer else 1
    except (IndexError, ZeroDivisionError):
        raise ValueError(f"found too few arguments or axes for {call.function}") from None
    template = {
        "function": call.function,
        "args": encode(call.args),
        "kwargs": {name: encode(value) for name, value in call.kwargs.items()},
        "settings": {name: encode(value) for name, value in settings.items()},
    }
    text = json.dumps(template, sort_keys=True, separators=(",", ":"))
    return Shape("recorded", n, k, groups, num_sms=settings.get("num_sms") or 0, template=text), m


@lru_cache(maxsize=256)
def _template(text: str) -> tuple[Call, dict[str, Any]]:
    return _parse(json.loads(text))


def function_of(shape: Shape) -> str:
    return _template(shape.template)[0].function


class Recorded(Kind):
    name, grouped = "recorded", True

    def counts_requests(self, shape: Shape) -> bool:
        return bool(shape.template) and FUNCTIONS[function_of(shape)] is SCHEDULE

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        call = _template(shape.template)[0]
        return call if m_of(call) is None else with_m(call, m)

    def aligned(self, shape: Shape) -> bool:
        return FUNCTIONS[function_of(shape)].aligned

    def settings(self, shape: Shape) -> dict[str, Any]:
        return dict(_template(shape.template)[1])

    def problem(self, shape: Shape, target: Target) -> str | None:
        return None if shape.template else "recorded calls come from --replay"


KINDS = (Recorded(),)
