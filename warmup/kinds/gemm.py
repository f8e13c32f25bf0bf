"""Dense, contiguous-grouped and masked-grouped GEMMs.

None of these calls names `compiled_dims`: servers leave it out, and its default, which differs between
DeepGEMM builds, is part of the kernel.
"""

import re
from dataclasses import replace
from math import nan
from typing import Any

from ..adapter import DeepGemm
from ..calls import FP8, Call, Target, row_major
from ..shapes import Shape
from ..signatures import tensor_of
from .base import Kind, Results, Run, plain
from .scales import LAYOUTS, Blocks, scales

# A masked kernel is chosen by `expected_m`, not by its buffers, so these hold just one tile of rows.
MASKED_ROWS = 128

_BLOCKS = {"fp8": Blocks(), "block32": Blocks(32, 32, 32), "fp4": Blocks(128, 1, 32)}


class Gemm(Kind):
    """A GEMM whose `precision` is fp8, block32 (FP8 in 32-wide blocks), fp4 (FP8 by FP4 weights) or bf16."""

    def __init__(self, name: str, function: str, precision: str = "fp8") -> None:
        self.name, self.function, self.precision = name, function, precision

    def has_reference(self, shape: Shape, target: Target) -> bool:
        return self.precision != "fp4"

    def shape_of(self, call: Call) -> Shape | None:
        # Builds put the precision in different places of a function's name, and some leave it to the operands.
        if re.sub("(fp8|fp4|bf16)_", "", call.function) != re.sub("(fp8|fp4|bf16)_", "", self.function):
            return None
        weight = tensor_of(call.args[1])
        narrow = tuple(call.kwargs.get("recipe") or ())[-1:] == (32,)
        precision = {"bfloat16": "bf16", FP8: "block32" if narrow else "fp8"}.get(weight.dtype, "fp4")
        *groups, n, _ = weight.shape
        shape = Shape(self.name, n, tensor_of(call.args[0]).shape[-1], groups[0] if groups else 1)
        return replace(shape, psum=bool(call.kwargs.get("use_psum_layout"))) if precision == self.precision else None

    def layouts(self, shape: Shape) -> tuple[str, ...]:
        return ("served",) if self.precision == "bf16" else LAYOUTS

    def problem(self, shape: Shape, target: Target) -> str | None:
        if self.precision == "fp4" and target.hopper:
            return "FP4 weights need a Blackwell GPU"
        if shape.n % 8 or shape.k % (8 if self.precision == "bf16" else 16):
            return "DeepGEMM reads and writes rows of whole 16-byte units: N must be a multiple of 8, and K of 16"
        return None

    def gemm(self, shape: Shape, rows: tuple[int, ...], layout: str, target: Target, *rest: Any) -> Call:
        """The call whose activations have the shape `rows` x K; `rest` follows the output."""
        n, k = shape.n, shape.k
        weight = (shape.groups, n) if self.grouped else (n,)
        options: dict[str, Any] = {"use_psum_layout": True} if shape.psum else {}
        if self.precision == "bf16":
            out = row_major("bfloat16" if self.grouped else "float32", *rows, n)
            operands = row_major("bfloat16", *rows, k), row_major("bfloat16", *weight, k)
            return Call(self.function, (*operands, out, *rest), options)

        a_scales, b_scales, workspace = scales(rows, weight, k, _BLOCKS[self.precision], layout, target)
        b = row_major(FP8, *weight, k)
        if self.precision == "fp4":
            b = row_major("int8", *weight, k // 2)
            options.update(recipe_a=(1, 128), recipe_b=(1, 32))
        elif self.precision == "block32":
            options["recipe"] = (1, 1 if b_scales.dtype == "int32" else 32, 32)
        pairs = (row_major(FP8, *rows, k), a_scales), (b, b_scales)
        return Call(self.function, (*pairs, row_major("bfloat16", *rows, n), *rest), options, workspace)


class Dense(Gemm):
    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        return self.gemm(shape, (m,), layout, target)

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        a, b, out = args
        out.fill_(nan)
        run()
        return out, plain(a) @ plain(b).T


class Contiguous(Gemm):
    """A grouped GEMM in which the experts' rows follow each other, each expert padded to the row alignment."""

    grouped = True

    def aligned(self, shape: Shape) -> bool:
        return True

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        return self.gemm(shape, (m,), layout, target, row_major("int32", shape.groups if shape.psum else m))

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        import torch

        a, b, out, layout = args
        groups, step = shape.groups, library.alignment()
        ends = [len(out) // step * (group + 1) // groups * step for group in range(groups)]
        rows = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        for group, part in enumerate(rows):
            if shape.psum:
                layout[group] = part.stop
            else:
                layout[part] = group
        out.fill_(nan)
        run()
        dense = plain(a)
        return out, torch.cat([dense[part] @ plain(b, g).T for g, part in enumerate(rows) if part.stop > part.start])


class Masked(Gemm):
    """A grouped GEMM in which each expert has its own buffer, and a count of the rows in use. M is `expected_m`."""

    grouped = True

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        counts = row_major("int32", shape.groups)
        return self.gemm(shape, (shape.groups, MASKED_ROWS), layout, target, counts, m)

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        import torch

        a, b, out, counts, _ = args
        used = [1 + (MASKED_ROWS - 1 + 37 * group) % MASKED_ROWS for group in range(len(counts))]
        counts.copy_(torch.tensor(used))
        out.fill_(nan)
        run()
        got = torch.cat([out[group, :rows] for group, rows in enumerate(used)])
        return got, torch.cat([plain(a, group)[:rows] @ plain(b, group).T for group, rows in enumerate(used)])


KINDS = (
    Dense("normal", "fp8_gemm_nt"),
    Contiguous("contiguous", "m_grouped_fp8_gemm_nt_contiguous"),
    Masked("masked", "m_grouped_fp8_gemm_nt_masked"),
    Dense("block32", "fp8_gemm_nt", "block32"),
    Dense("bf16_normal", "bf16_gemm_nt", "bf16"),
    Contiguous("bf16_contiguous", "m_grouped_bf16_gemm_nt_contiguous", "bf16"),
    Masked("bf16_masked", "m_grouped_bf16_gemm_nt_masked", "bf16"),
    Contiguous("fp4_contiguous", "m_grouped_fp8_fp4_gemm_nt_contiguous", "fp4"),
    Masked("fp4_masked", "m_grouped_fp8_fp4_gemm_nt_masked", "fp4"),
    Masked("mla_bmm", "m_grouped_fp8_gemm_nt_masked"),
)
