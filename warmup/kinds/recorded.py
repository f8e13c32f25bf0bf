"""Calls that were seen in a running program, and are made again for other Ms."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any, NamedTuple

from ..adapter import SETTINGS
from ..calls import ITEM_BYTES, Call, Dtype, Operand, Target, align
from ..shapes import Shape
from .base import Kind

# M in a template: a multiple of every row alignment.
_TEMPLATE_M = 13440


class _Signature(NamedTuple):
    """A function's leading parameters, and for those that grow with M, the axis that does."""

    names: tuple[str, ...] = ()
    axes: tuple[int | None, ...] = ()
    aligned: bool = False


_DENSE = _Signature(("a", "b", "d", "c"), (0, None, 0, 0))
_DENSE_TRANSPOSED = _Signature(("a", "b", "d", "c"), (1, None, 0, 0))
_CONTIGUOUS = _Signature(("a", "b", "d", "grouped_layout"), (0, None, 0, 0), aligned=True)
_MASKED = _Signature(("a", "b", "d", "masked_m", "expected_m"))
_EINSUM = _Signature(("expr", "a", "b", "d", "c"), (None, 0, None, 0, 0))
_PRENORM = _Signature(("a", "b", "d", "sqr_sum"), (0, None, -2, -1))
_SCHEDULE = _Signature(("context_lens", "block_kv", "num_sms", "indices"), (0, None, None, 0))
_AS_RECORDED = _Signature()

_PRECISIONS = ("fp8", "fp4", "fp8_fp4", "bf16")

# Only these are ever recorded or replayed: a recording cannot name any other function.
FUNCTIONS = {
    **{f"{p}_gemm_{order}": _DENSE for p in _PRECISIONS for order in ("nt", "nn")},
    **{f"{p}_gemm_{order}": _DENSE_TRANSPOSED for p in _PRECISIONS for order in ("tn", "tt")},
    **{f"m_grouped_{p}_gemm_{order}_contiguous": _CONTIGUOUS for p in _PRECISIONS for order in ("nt", "nn")},
    **{f"m_grouped_{p}_gemm_nt_masked": _MASKED for p in _PRECISIONS},
    **{f"{p}_m_grouped_gemm_nt_masked": _MASKED for p in ("fp8", "bf16")},
    **{f"k_grouped_{p}_gemm_{order}_contiguous": _AS_RECORDED for p in _PRECISIONS for order in ("nt", "tn")},
    **{f"{p}_{paged}mqa_logits": _AS_RECORDED for p in ("fp8", "fp8_fp4") for paged in ("", "paged_")},
    "fp8_gemm_nt_skip_head_mid": _Signature(("a", "b", "d"), (0, None, 0)),
    "einsum": _EINSUM,
    "fp8_einsum": _EINSUM,
    "tf32_hc_prenorm_gemm": _PRENORM,
    "get_mqa_logits_metadata": _AS_RECORDED,
    "get_paged_mqa_logits_metadata": _SCHEDULE,
    "get_mn_major_tma_aligned_tensor": _AS_RECORDED,
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": _AS_RECORDED,
    "transform_sf_into_required_layout": _AS_RECORDED,
}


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


def _resize(value: Any, axis: int, m: int) -> Any:
    """The same tensor, or pair of them, with `m` along `axis` and the same order in memory."""
    if not isinstance(value, Operand):
        return tuple(_resize(item, axis, m) for item in value) if isinstance(value, tuple) else value
    shape, strides = list(value.shape), list(value.strides)
    axis %= len(shape)
    extent = shape[axis] * strides[axis]
    # Of two axes with one stride, one of which has a single element, the earlier is the outer.
    outer = [i for i in range(len(shape)) if i != axis and (strides[i], -i) > (strides[axis], -axis)]
    shape[axis] = m
    # Where M is the fastest axis, the GPU reads whole 16-byte units: of transposed scales, and of any data.
    item = ITEM_BYTES[value.dtype]
    padded = strides[axis] == 1 and (axis != len(shape) - 1 or item < 4)
    stride = (align(m, 16 // item) if padded else m) * strides[axis]
    for i in sorted(outer, key=lambda i: (strides[i], -i)):
        if strides[i] >= extent:
            strides[i] = stride
            stride *= shape[i]
    return Operand(value.dtype, tuple(shape), tuple(strides))


def _tensor(value: Any) -> Operand:
    """An operand, without the scales that may come with it."""
    operand = value[0] if type(value) is tuple and value else value
    if not isinstance(operand, Operand) or not operand.shape:
        raise ValueError(f"found {str(value)[:80]}; expected a tensor")
    return operand


def _m_of(call: Call) -> int | None:
    """The call's M, or None for a call that is replayed only as it was seen."""
    signature = FUNCTIONS[call.function]
    if signature is _MASKED:
        if type(call.args[4]) is not int:
            raise ValueError(f"found expected_m {call.args[4]!r}; expected a whole number")
        return call.args[4]
    if signature is _EINSUM and call.args[0] not in ("bhr,hdr->bhd", "bhd,hdr->bhr"):
        return None
    dims = call.kwargs.get("compiled_dims") or next((v for v in call.args[3:] if isinstance(v, str)), "")
    if "m" in str(dims):  # every M would be a kernel of its own
        return None
    for value, axis in zip(call.args, signature.axes, strict=False):
        if axis is not None:
            return _tensor(value).shape[axis]
    return None


def _with_m(call: Call, m: int) -> Call:
    signature = FUNCTIONS[call.function]
    if signature is _MASKED:
        return call._replace(args=(*call.args[:4], m, *call.args[5:]))
    args = list(call.args)
    for i, axis in enumerate(signature.axes[: len(args)]):
        ends_of_groups = signature is _CONTIGUOUS and i == 3 and _uses_psum(call)
        if axis is not None and not ends_of_groups:
            args[i] = _resize(args[i], axis, m)
    return call._replace(args=tuple(args))


def _uses_psum(call: Call) -> bool:
    position = 5 if "bf16" in call.function else 9
    return bool(call.kwargs.get("use_psum_layout") or any(call.args[position : position + 1]))


def to_shape(data: dict[str, Any]) -> tuple[Shape, int | None]:
    """The shape that a recorded call belongs to, and its M if it has one. Raises ValueError on bad data."""
    call, settings = _parse(data)
    n = k = groups = 1
    try:
        m = _m_of(call)
        if m is not None:
            call = _with_m(call, _TEMPLATE_M)
        if m is not None and FUNCTIONS[call.function] is not _SCHEDULE:
            *outer, n, k = _tensor(call.args[FUNCTIONS[call.function].names.index("b")]).shape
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
    grouped = True

    def counts_requests(self, shape: Shape) -> bool:
        return bool(shape.template) and FUNCTIONS[function_of(shape)] is _SCHEDULE

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        call = _template(shape.template)[0]
        return call if _m_of(call) is None else _with_m(call, m)

    def aligned(self, shape: Shape) -> bool:
        return FUNCTIONS[function_of(shape)].aligned

    def settings(self, shape: Shape) -> dict[str, Any]:
        return dict(_template(shape.template)[1])

    def problem(self, shape: Shape, target: Target) -> str | None:
        return None if shape.template else "recorded calls come from --replay"
