"""The scales of a quantised GEMM, in the two layouts that servers use.

`rows` is row-major fp32, as the engines' start-up sweeps and some serving paths pass them: DeepGEMM
first runs a layout kernel. `served` is the layout that the GEMM itself reads.
"""

from math import prod
from typing import NamedTuple

from ..calls import Operand, Target, ceil_div, column_major, row_major

LAYOUTS = ("rows", "served")


class Blocks(NamedTuple):
    """How many values share a scale: along K for activations, and along N and K for weights."""

    a_k: int = 128
    b_n: int = 128
    b_k: int = 128


def scales(
    a_rows: tuple[int, ...], b_rows: tuple[int, ...], k: int, blocks: Blocks, layout: str, target: Target
) -> tuple[Operand, Operand, int]:
    """The scales of A and of B, and the bytes that DeepGEMM allocates to convert them.

    `a_rows` and `b_rows` are each operand's shape without K.
    """
    a_columns, b_columns = ceil_div(k, blocks.a_k), ceil_div(k, blocks.b_k)
    a = row_major("float32", *a_rows, a_columns)
    b = row_major("float32", *b_rows[:-1], ceil_div(b_rows[-1], blocks.b_n), b_columns)
    if target.hopper:
        transposed = column_major("float32", *a.shape)
        return (a, b, transposed.nbytes) if layout == "rows" else (transposed, b, 0)

    # Blackwell packs four exponents into a word, and wants a scale for every row of the weight.
    packed_a = column_major("int32", *a_rows, ceil_div(a_columns, 4))
    packed_b = column_major("int32", *b_rows, ceil_div(b_columns, 4))
    if layout == "served":
        return packed_a, packed_b, 0
    if blocks.b_n == 1:
        return a, b, packed_a.nbytes + packed_b.nbytes
    broadcast, row_index = prod(b_rows) * b_columns * 4, b_rows[-1] * 8
    return a, b, packed_a.nbytes + broadcast + max(row_index, packed_b.nbytes)
