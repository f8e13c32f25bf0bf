"""The two products that only DeepSeek-V4 has."""

from __future__ import annotations

from ..calls import FP8, Call, Operand, Target, ceil_div, row_major
from ..shapes import Shape
from .base import Kind
from .scales import LAYOUTS, Blocks, scales


class Einsum(Kind):
    """The grouped output projection: every token meets each of the `groups` weights."""

    grouped = True

    def layouts(self, shape: Shape) -> tuple[str, ...]:
        return LAYOUTS

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        groups, n, k = shape.groups, shape.n, shape.k
        by_group, b_scales, workspace = scales((groups, m), (groups, n), k, Blocks(), layout, target)
        (_, _, columns), (group_stride, token_stride, column_stride) = by_group.shape, by_group.strides
        a_scales = Operand(by_group.dtype, (m, groups, columns), (token_stride, group_stride, column_stride))
        args = (
            "bhr,hdr->bhd",
            (row_major(FP8, m, groups, k), a_scales),
            (row_major(FP8, groups, n, k), b_scales),
            row_major("bfloat16", m, groups, n),
        )
        return Call("fp8_einsum", args, {"recipe": (1, 1 if b_scales.dtype == "int32" else 128, 128)}, workspace)


class Prenorm(Kind):
    """The hyper-connection product. The server splits K to fill the GPU, and each split is a kernel."""

    def layouts(self, shape: Shape) -> tuple[str, ...]:
        return ("served", "bucketed") if shape.style else ("served",)

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        splits = max(1, min(target.num_sms // ceil_div(m, 64), ceil_div(shape.k, 64) // 4))
        if layout == "bucketed":  # vLLM's fused paths keep to three splits
            splits = next(bucket for bucket in (1, 4, 16) if splits <= bucket or bucket == 16)
        args = (
            row_major("bfloat16", m, shape.k),
            row_major("float32", shape.n, shape.k),
            row_major("float32", splits, m, shape.n),
            row_major("float32", splits, m),
            splits,
        )
        return Call("tf32_hc_prenorm_gemm", args, {})
