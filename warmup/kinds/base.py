"""What every kind of kernel provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..adapter import DeepGemm
from ..calls import Call, Target, ceil_div
from ..shapes import Shape

if TYPE_CHECKING:
    from torch import Tensor

Run = Callable[[], Any]
Results = tuple["Tensor", "Tensor"]


class Kind(ABC):
    """Says how a server calls one family of DeepGEMM's kernels."""

    name: str
    grouped = False  # whether `Shape.groups` may exceed 1

    @abstractmethod
    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        """The call for `m` tokens."""

    def layouts(self, shape: Shape) -> tuple[str, ...]:
        """The ways to call it. The first should reach every kernel that the others do."""
        return ("served",)

    def aligned(self, shape: Shape) -> bool:
        """Whether M must be a multiple of DeepGEMM's row alignment."""
        return False

    def counts_requests(self, shape: Shape) -> bool:
        """Whether M counts requests. A range meant for tokens would add thousands of kernels then."""
        return False

    def settings(self, shape: Shape) -> dict[str, Any]:
        """DeepGEMM's global settings that are in force during the call."""
        return {"num_sms": shape.num_sms} if shape.num_sms else {}

    def problem(self, shape: Shape, target: Target) -> str | None:
        """Why no server can make this call, if that is known without asking DeepGEMM."""
        return None

    def shape_of(self, call: Call) -> Shape | None:
        """The shape of a call that was seen, if it looks like one of this kind."""
        return None

    def has_reference(self, shape: Shape, target: Target) -> bool:
        return type(self).check is not Kind.check

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        """Prepare the random arguments, run the call, and return what it gave and what it should have."""
        raise NotImplementedError


def plain(value: Any, index: Any = ...) -> Tensor:
    """An operand in fp32, with its scales multiplied in."""
    result: Tensor = (value[0] if isinstance(value, tuple) else value)[index].float()
    if not isinstance(value, tuple):
        return result
    scales: Tensor = value[1][index]
    for axis in (-2, -1):
        size, count = result.shape[axis], scales.shape[axis]
        block = next(block for block in (128, 32, 1) if ceil_div(size, block) == count)
        scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
    return result.mul(scales)
