"""The BF16 GEMM of deterministic inference, whose result for a row does not depend on the batch."""

from math import nan
from typing import Any

from ..adapter import DeepGemm
from ..calls import Call, Operand, Target, row_major
from ..shapes import Shape
from ..signatures import tensor_of
from .base import Kind, Results, Run, plain


class Invariant(Kind):
    name = "bf16_invariant"

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        transposed = Operand("bfloat16", (shape.k, shape.n), (1, shape.k))
        operands = row_major("bfloat16", m, shape.k), transposed, row_major("bfloat16", m, shape.n)
        return Call("bf16_gemm_nn", operands, {})

    def settings(self, shape: Shape) -> dict[str, Any]:
        return {**super().settings(shape), "deterministic": True}

    def problem(self, shape: Shape, target: Target) -> str | None:
        return "N and K must be multiples of 8" if shape.n % 8 or shape.k % 8 else None

    def shape_of(self, call: Call) -> Shape | None:
        if call.function != "bf16_gemm_nn" or tensor_of(call.args[2]).dtype != "bfloat16":
            return None
        k, n = tensor_of(call.args[1]).shape
        return Shape(self.name, n, k)

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        a, b, out = args
        out.fill_(nan)
        run()
        return out, plain(a) @ plain(b)


KINDS = (Invariant(),)
