"""DeepGEMM's kernel functions: where M is among the arguments of each, and how to change it."""

from typing import Any, NamedTuple

from .calls import ITEM_BYTES, Call, Operand, align, ceil_div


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
_DUAL_PRENORM = _Signature(("a", "b", "b2", "d", "d2", "sqr_sum"), (0, None, None, -2, -2, -1))
SCHEDULE = _Signature(("context_lens", "block_kv", "num_sms", "indices"), (0, None, None, 0))
_AS_RECORDED = _Signature()

_PRECISIONS = ("fp8", "fp4", "fp8_fp4", "bf16")
_PAGED = ("", "paged_")

# Only these are ever recorded or replayed: a recording cannot name any other function.
FUNCTIONS = {
    **{f"{p}_gemm_{order}": _DENSE for p in _PRECISIONS for order in ("nt", "nn")},
    **{f"{p}_gemm_{order}": _DENSE_TRANSPOSED for p in _PRECISIONS for order in ("tn", "tt")},
    **{f"m_grouped_{p}_gemm_{order}_contiguous": _CONTIGUOUS for p in _PRECISIONS for order in ("nt", "nn")},
    **{f"m_grouped_{p}_gemm_nt_masked": _MASKED for p in _PRECISIONS},
    **{f"{p}_m_grouped_gemm_nt_masked": _MASKED for p in ("fp8", "bf16")},
    **{f"k_grouped_{p}_gemm_{order}_contiguous": _AS_RECORDED for p in _PRECISIONS for order in ("nt", "tn")},
    **{f"{p}_{paged}mqa_logits": _AS_RECORDED for p in ("fp8", "fp8_fp4") for paged in _PAGED},
    **{
        f"fp8_fp4_{paged}{name}": _AS_RECORDED
        for paged in _PAGED
        for name in ("sparse_mqa_logits", "mqa_logits_legacy")
    },
    **{f"get_{paged}sparse_mqa_logits_metadata": _AS_RECORDED for paged in _PAGED},
    "fp8_gemm_nt_skip_head_mid": _Signature(("a", "b", "d"), (0, None, 0)),
    "einsum": _EINSUM,
    "fp8_einsum": _EINSUM,
    "tf32_hc_prenorm_gemm": _PRENORM,
    "tf32_hc_prenorm_gemm_dual": _DUAL_PRENORM,
    "get_mqa_logits_metadata": _AS_RECORDED,
    "get_mqa_logits_metadata_legacy": _AS_RECORDED,
    "get_paged_mqa_logits_metadata": SCHEDULE,
    "get_mn_major_tma_aligned_tensor": _AS_RECORDED,
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": _AS_RECORDED,
    "transform_sf_into_required_layout": _AS_RECORDED,
    "transform_ue4m3_sf_into_required_layout": _AS_RECORDED,
}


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
    # Where M is the fastest axis, the GPU reads whole 16-byte chunks: of transposed scales, and of any data.
    item = ITEM_BYTES[value.dtype]
    padded = strides[axis] == 1 and (axis != len(shape) - 1 or item < 4)
    stride = (align(m, 16 // item) if padded else m) * strides[axis]
    for i in sorted(outer, key=lambda i: (strides[i], -i)):
        if strides[i] >= extent:
            strides[i] = stride
            stride *= shape[i]
    return Operand(value.dtype, tuple(shape), tuple(strides))


def tensor_of(value: Any) -> Operand:
    """An operand, without the scales that may come with it."""
    operand = value[0] if type(value) is tuple and value else value
    if not isinstance(operand, Operand) or not operand.shape:
        raise ValueError(f"found {str(value)[:80]}; expected a tensor")
    return operand


def m_of(call: Call) -> int | None:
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
            return tensor_of(value).shape[axis]
    return None


def with_m(call: Call, m: int) -> Call:
    signature = FUNCTIONS[call.function]
    if signature is _MASKED:
        return call._replace(args=(*call.args[:4], m, *call.args[5:]))
    args = list(call.args)
    for i, axis in enumerate(signature.axes[: len(args)]):
        ends_of_groups = signature is _CONTIGUOUS and i == 3 and _uses_psum(call)
        if signature is _EINSUM and i == 3 and has_tiled_scales(call):
            args[i] = _resize(args[i][0], 0, m), _resize(args[i][1], 0, ceil_div(m, 128))
        elif axis is not None and not ends_of_groups:
            args[i] = _resize(args[i], axis, m)
    return call._replace(args=tuple(args))


def has_tiled_scales(call: Call) -> bool:
    """Whether an einsum writes scales beside its output, with one row for every 128 tokens."""
    asked = call.kwargs.get("use_128x4_sfd_layout") or any(call.args[7:8])
    return bool(asked) and type(call.args[3]) is tuple


def _uses_psum(call: Call) -> bool:
    position = 5 if "bf16" in call.function else 9
    return bool(call.kwargs.get("use_psum_layout") or any(call.args[position : position + 1]))
