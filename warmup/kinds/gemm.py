"""Dense, contiguous-grouped and masked-grouped products.

None of these calls names `compiled_dims`: servers leave it out, and its default, which differs between
DeepGEMM builds, is part of the kernel.
"""

from __future__ import annotations

from typing import Any

from ..calls import FP8, Call, Target, row_major
from ..shapes import Shape
from .base import Kind
from .scales import LAYOUTS, Blocks, scales

# A masked kernel is chosen by `expected_m`, not by its buffers, so these hold just one tile of rows.
MASKED_ROWS = 128

_BLOCKS = {"fp8": Blocks(), "block32": Blocks(32, 32, 32), "fp4": Blocks(128, 1, 32)}


class Product(Kind):
    """`precision` is fp8, block32 (FP8 in 32-wide blocks), fp4 (FP8 by FP4 weights) or bf16."""

    def __init__(self, function: str, precision: str = "fp8") -> None:
        self.function = function
        self.precision = precision

    def layouts(self, shape: Shape) -> tuple[str, ...]:
        return ("served",) if self.precision == "bf16" else LAYOUTS

    def problem(self, shape: Shape, target: Target) -> str | None:
        if self.precision == "fp4" and target.major == 9:
            return "FP4 weights need a Blackwell GPU"
        if shape.n % 8 or shape.k % (8 if self.precision == "bf16" else 16):
            return "DeepGEMM reads and writes rows of whole 16-byte units: N must be a multiple of 8, and K of 16"
        return None

    def product(self, shape: Shape, rows: tuple[int, ...], layout: str, target: Target, *rest: Any) -> Call:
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


class Dense(Product):
    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        return self.product(shape, (m,), layout, target)


class Contiguous(Product):
    """The experts' rows follow each other, each expert padded to the row alignment."""

    grouped = True

    def aligned(self, shape: Shape) -> bool:
        return True

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        return self.product(shape, (m,), layout, target, row_major("int32", shape.groups if shape.psum else m))


class Masked(Product):
    """Every expert has a buffer of its own, and a count of the rows in use. M is `expected_m`."""

    grouped = True

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        counts = row_major("int32", shape.groups)
        return self.product(shape, (shape.groups, MASKED_ROWS), layout, target, counts, m)
