"""The GEMMs that only DeepSeek-V4 and its successors have."""

from math import nan
from typing import Any

from ..adapter import DeepGemm
from ..calls import FP8, Call, Operand, Target, ceil_div, row_major
from ..shapes import Shape
from ..signatures import has_tiled_scales, tensor_of
from .base import Kind, Results, Run, plain
from .scales import LAYOUTS, Blocks, scales


class Einsum(Kind):
    """The grouped output projection: every token meets each of the `groups` weights."""

    name, grouped, blocks = "einsum", True, Blocks()

    def layouts(self, shape: Shape) -> tuple[str, ...]:
        return LAYOUTS

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        groups, n, k = shape.groups, shape.n, shape.k
        by_group, b_scales, workspace = scales((groups, m), (groups, n), k, self.blocks, layout, target)
        (_, _, columns), (group_stride, token_stride, column_stride) = by_group.shape, by_group.strides
        a_scales = Operand(by_group.dtype, (m, groups, columns), (token_stride, group_stride, column_stride))
        args = (
            "bhr,hdr->bhd",
            (row_major(FP8, m, groups, k), a_scales),
            (row_major(FP8, groups, n, k), b_scales),
            row_major("bfloat16", m, groups, n),
        )
        return Call("fp8_einsum", args, {"recipe": (1, 1 if b_scales.dtype == "int32" else 128, 128)}, workspace)

    def shape_of(self, call: Call) -> Shape | None:
        if (call.function, call.args[:1]) != ("fp8_einsum", ("bhr,hdr->bhd",)):
            return None
        groups, n, k = tensor_of(call.args[2]).shape
        recipe = call.kwargs.get("recipe") or next(iter(call.args[5:6]), None) or (128,)
        narrow, tiled = isinstance(recipe, tuple) and recipe[-1] == 32, has_tiled_scales(call)
        return Shape(self.name, n, k, groups) if narrow == tiled == (self.blocks.b_k == 32) else None

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        import torch

        _, a, b, out = args
        out.fill_(nan)
        run()
        parts = [plain(a, (slice(None), group)) @ plain(b, group).T for group in range(shape.groups)]
        return out, torch.stack(parts, dim=1)


class QuantizingEinsum(Einsum):
    """The einsum in MXFP8, output included. The output's scales come in tiles of 128 tokens."""

    name, blocks = "mxfp8_einsum", Blocks(32, 1, 32)

    def layouts(self, shape: Shape) -> tuple[str, ...]:
        return ("served",)

    def problem(self, shape: Shape, target: Target) -> str | None:
        if not target.blackwell:
            return "MXFP8 output needs a Blackwell GPU"
        return "N must be a multiple of 128" if shape.n % 128 else None

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        inputs = super().call(shape, m, layout, target)
        out_scales = row_major("int32", ceil_div(m, 128), shape.groups * shape.n // 128, 128)
        out = row_major(FP8, m, shape.groups, shape.n), out_scales
        return inputs._replace(
            args=(*inputs.args[:3], out), kwargs={"recipe": (1, 1, 32), "use_128x4_sfd_layout": True}
        )

    def has_reference(self, shape: Shape, target: Target) -> bool:
        return False  # its scales are packed


class Prenorm(Kind):
    """The hyper-connection GEMM. The server splits K to fill the GPU, and each split is a kernel."""

    name = "prenorm"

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

    def shape_of(self, call: Call) -> Shape | None:
        if call.function != "tf32_hc_prenorm_gemm":
            return None
        n, k = tensor_of(call.args[1]).shape
        return Shape(self.name, n, k)

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        import torch

        a, b, out, squares, _ = args
        out.fill_(nan)
        squares.fill_(nan)
        run()
        dense, k = a.float(), a.shape[1]
        got = torch.cat([out.sum(0), squares.sum(0)[:, None] / k**0.5], dim=1)
        return got, torch.cat([dense @ b.T, dense.square().sum(1, keepdim=True) / k**0.5], dim=1)


KINDS = (Einsum(), QuantizingEinsum(), Prenorm())
