"""What an engine's rules produce: the calls that a deployment makes."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dgprecompile._warmup import Shape
from dgprecompile.errors import InputError
from dgprecompile.gpus import Gpu
from dgprecompile.models.config import Config
from dgprecompile.models.layers import Layers
from dgprecompile.models.quantization import Quantization


class Model(NamedTuple):
    config: Config
    layers: Layers
    quantization: Quantization

    def computes_in_bf16(self, dtype_flag: str) -> bool:
        """DeepGEMM's FP8 products write nothing else."""
        own = self.config.get("torch_dtype") or self.config.get("dtype")
        return own != "float16" if dtype_flag == "auto" else dtype_flag == "bfloat16"


class Need(NamedTuple):
    layer: str
    shape: Shape
    reach: int  # the largest M that serving can bring
    swept: bool = False  # whether the engine's start-up sweep calls it too
    role: str = "attention"


@dataclass
class Needs:
    gpu: Gpu
    calls: list[Need] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    elsewhere: list[str] = field(default_factory=list)  # products that do not go to DeepGEMM, and why

    def again_with_sms(self, num_sms: int, cause: str, which: Callable[[Need], bool]) -> None:
        """Each SM count is a separate set of kernels."""
        if not 2 <= num_sms <= self.gpu.num_sms:
            raise InputError(
                f"{cause} leaves DeepGEMM {num_sms} SMs; expected 2..{self.gpu.num_sms} on {self.gpu.name}."
            )
        if num_sms < self.gpu.num_sms:
            whole = [need for need in self.calls if not need.shape.num_sms and which(need)]
            self.calls += [need._replace(shape=replace(need.shape, num_sms=num_sms)) for need in whole]


def switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "1", "true", "yes", "y", "0", "false", "no", "n"):
        raise InputError(f"{name} is {os.environ[name]!r}; expected 1 or 0.")
    return value in ("1", "true", "yes", "y") if value else default


def number(name: str, default: int) -> int:
    value = os.environ.get(name, "").strip() or str(default)
    if not (value.isascii() and value.isdigit() and len(value) < 10):
        raise InputError(f"{name} is {value!r}; expected a whole number.")
    return int(value)


def setting(values: object, name: str, default: int, flag: str) -> int:
    """A count within a flag's JSON value."""
    value = values.get(name) if isinstance(values, dict) else None
    if value is not None and (type(value) is not int or not 0 <= value <= 1 << 20):
        raise InputError(f"{name} in {flag} is {value!r}; expected a whole number.")
    return default if value is None else value
