"""One DeepGEMM call as plain data, so that its memory is known without torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

FP8 = "float8_e4m3fn"

ITEM_BYTES = {
    FP8: 1,
    "float8_e8m0fnu": 1,
    "int8": 1,
    "uint8": 1,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "int32": 4,
    "int64": 8,
}


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def align(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Target(NamedTuple):
    """The properties of a GPU that change the arguments of a call."""

    major: int
    num_sms: int

    @property
    def hopper(self) -> bool:
        return self.major == 9

    @property
    def blackwell(self) -> bool:
        return self.major == 10


class Form(NamedTuple):
    """One of the ways in which a shape is called: a layout of the scales, and a row alignment."""

    layout: str
    alignment: int = 0  # 0 leaves DeepGEMM's own

    @classmethod
    def parse(cls, text: str) -> Form:
        layout, _, alignment = text.partition("@")
        return cls(layout, int(alignment or 0))

    def __str__(self) -> str:
        return f"{self.layout}@{self.alignment}" if self.alignment else self.layout


class Operand(NamedTuple):
    """A tensor without its contents."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The storage behind it, padding included."""
        if 0 in self.shape:
            return 0
        pairs = list(zip(self.shape, self.strides, strict=True))
        reach = 1 + sum((size - 1) * stride for size, stride in pairs)
        # TMA reads the padding that follows the last column of transposed scales.
        return max([reach, *(size * stride for size, stride in pairs)]) * ITEM_BYTES[self.dtype]


class Dtype(NamedTuple):
    """An argument that is a torch dtype."""

    name: str


class Call(NamedTuple):
    """A function of DeepGEMM and its arguments, with operands standing for tensors."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    workspace: int = 0  # the peak of what DeepGEMM itself allocates during the call

    def operands(self) -> Iterator[Operand]:
        return _operands((*self.args, *self.kwargs.values()))


def _operands(values: tuple[Any, ...]) -> Iterator[Operand]:
    for value in values:
        if isinstance(value, Operand):
            yield value
        elif isinstance(value, tuple):
            yield from _operands(value)


def row_major(dtype: str, *shape: int) -> Operand:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return Operand(dtype, shape, tuple(strides[::-1]))


def column_major(dtype: str, *shape: int) -> Operand:
    """Scales as the kernels read them: the last two axes swapped, and rows padded to 16 bytes."""
    rows = align(shape[-2], 4)
    outer = (rows * shape[-1],) if len(shape) == 3 else ()
    return Operand(dtype, shape, (*outer, 1, rows))
