"""The DeepGEMM calls of a deployment, in one type whether a rule gave them or they were seen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.warmup import MSet, Shape, under_its_kind


class GemmCall(NamedTuple):
    layer: str  # or the function, where the call was only seen
    shape: Shape
    max_m: int  # the largest M that serving is known to bring; 0 for a call that has no M
    swept: bool = False  # whether the engine's start-up sweep calls it too
    role: str = "attention"
    seen: MSet = MSet()


@dataclass
class CallSet:
    gpu: Gpu
    calls: list[GemmCall] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    elsewhere: list[str] = field(default_factory=list)  # GEMMs that do not go to DeepGEMM, and why

    def add(self, layer: str, shape: Shape, max_m: int, swept: bool = False, role: str = "attention") -> None:
        self.calls.append(GemmCall(layer, shape, max_m, swept, role))

    def again_with_sms(self, num_sms: int, cause: str, which: Callable[[GemmCall], bool]) -> None:
        """Repeat the calls that `which` picks with `num_sms` SMs, since each SM count has its own kernels."""
        if not 2 <= num_sms <= self.gpu.num_sms:
            raise InputError(
                f"{cause} leaves DeepGEMM {num_sms} SMs; expected 2..{self.gpu.num_sms} on {self.gpu.name}."
            )
        if num_sms < self.gpu.num_sms:
            whole = [call for call in self.calls if not call.shape.num_sms and which(call)]
            self.calls += [call._replace(shape=replace(call.shape, num_sms=num_sms)) for call in whole]

    def switch_off(self, variable: str, exempt: tuple[str, ...]) -> None:
        """Drop all calls but those of the `exempt` kinds, because the engine's switch `variable` is off."""
        self.calls = [call for call in self.calls if call.shape.kind in exempt]
        self.elsewhere = [f"every {'other ' * bool(self.calls)}GEMM: {variable} is off"]
        if not self.calls:
            self.not_covered.clear()

    def __sub__(self, other: CallSet) -> CallSet:
        """The calls that `other` lacks, or has only up to a smaller M."""
        tops: dict[Shape, int] = {}
        for call in other.calls:
            shape = under_its_kind(call.shape, other.gpu.target)
            for covered in (shape, replace(shape, fitted=False)):
                tops[covered] = max(call.max_m, tops.get(covered, 0))
        left = [call for call in self.calls if call.max_m > tops.get(under_its_kind(call.shape, self.gpu.target), -1)]
        return CallSet(self.gpu, left)
