"""What every kind of kernel provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from ..calls import Call, Target
from ..shapes import Shape


class Kind(ABC):
    """Says how a server calls one family of DeepGEMM's kernels."""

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
