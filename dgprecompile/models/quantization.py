"""Which of a model's weights are block FP8."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.models.config import Config
from dgprecompile.models.layers import Experts, Linear

# Checkpoints and engines disagree about these leading parts of a path.
_WRAPPERS = ("model", "language_model")


class Names:
    """Module names, matched by whole path parts so that `gate` never hits `gate_up_proj`, and `re:` patterns."""

    def __init__(self, names: Sequence[str], origin: str) -> None:
        self._everything = "Linear" in names
        self._runs = set()
        self._patterns = []
        for name in names:
            if name.startswith("re:"):
                try:
                    self._patterns.append(re.compile(name[3:]))
                except (re.error, RecursionError, OverflowError) as error:
                    raise InputError(
                        f"{origin}: {name[:80]!r} is not a regular expression ({error}). Correct it."
                    ) from None
            else:
                parts = name.strip(".").split(".")
                while len(parts) > 1 and parts[0] in _WRAPPERS:
                    del parts[0]
                self._runs.add(tuple(parts))

    def match(self, path: str, through: str | None = None) -> bool:
        """With `through`, a name counts only if that part is in it."""
        parts = tuple(path.split("."))
        runs = (parts[start:end] for end in range(1, len(parts) + 1) for start in range(end))
        spellings = (f"model.{path}", f"model.language_model.{path}", path)
        return (
            self._everything
            or any(run in self._runs and (through is None or through in run) for run in runs)
            or any(pattern.match(spelling) for pattern in self._patterns for spelling in spellings)
        )


@dataclass(frozen=True)
class Quantization:
    method: str
    block: int  # the side of a block of weights that shares a scale; 0 if they are not block FP8
    description: str
    ignored: Names
    targets: Names

    def _quantized(self, path: str, through: str | None = None) -> bool:
        return self.targets.match(path) and not self.ignored.match(path, through)

    def covers(self, linear: Linear) -> bool:
        """Whether any decoder layer has this GEMM in block FP8."""
        if not self.block:
            return False
        folder, found = linear.path.rpartition(".")[0], False
        for prefix in _prefixes(linear.layers):
            if self.ignored.match(prefix + linear.path):
                continue
            parts = {part.name: self._quantized(f"{prefix}{folder}.{part.name}") for part in linear.parts}
            if len(set(parts.values())) > 1:
                plain = ", ".join(name for name, quantized in parts.items() if not quantized)
                raise InputError(
                    f"the quantization config leaves out {plain} but not the rest of {prefix}{linear.path}, which "
                    "engines run as one GEMM. Leave out all of its parts, or none."
                )
            found |= any(parts.values())
        return found

    def expert_precisions(self, experts: Experts) -> list[str]:
        """Which of fp4, fp8 and bf16 the routed experts come in; layers may differ."""
        if not self.block:
            return [] if self.method else ["bf16"]
        paths = (f"{prefix}{experts.path}.0.down_proj" for prefix in _prefixes(experts.layers))
        states = {self._quantized(path, through="experts") for path in paths}
        return [("fp4" if experts.fp4 else "fp8") if state else "bf16" for state in sorted(states, reverse=True)]


def _prefixes(layers: Iterable[int]) -> list[str]:
    return [f"layers.{layer}." for layer in layers] or [""]


def read_quantization(config: Config) -> Quantization:
    found = (
        config.data.get("quantization_config") or config.get("quantization_config") or config.get("compression_config")
    )
    if found and not isinstance(found, dict):
        raise config.error("quantization_config", found, "an object")
    section = Config(found or {}, config.origin)
    method = str(section.get("quant_method", "compressed-tensors" if section.get("config_groups") else ""))
    method = method.lower().replace("compressed_tensors", "compressed-tensors")
    ignore_key = next((key for key in ("ignored_layers", "modules_to_not_convert") if section.get(key)), "ignore")
    size: list[int] = []
    targets = ["Linear"]
    if method == "fp8":
        size = section.items("weight_block_size", int)
        description = "per-tensor FP8"
    elif method == "compressed-tensors":
        size, targets, description = _block_groups(section)
    else:
        description = f"quantized with {method[:40]}" if method else "not quantized"
    if size and (len(size) != 2 or min(size) < 1):
        raise config.error("the weight block size", size, "two sizes, such as [128, 128]")
    if size:
        description = f"FP8 in blocks of {size[0]} x {size[1]}"
    block = size[0] if size in ([128, 128], [32, 32]) else 0
    ignored = Names(section.items(ignore_key, str), config.origin)
    return Quantization(method, block, description, ignored, Names(targets, config.origin))


def _block_groups(section: Config) -> tuple[list[int], list[str], str]:
    groups: Any = section.get("config_groups", {})
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise section.error("config_groups", groups, "an object of objects")
    size, targets, description = [], [], "compressed-tensors without block FP8"
    for group in groups.values():
        weights = group.get("weights")
        if isinstance(weights, dict) and (weights.get("type"), weights.get("num_bits")) == ("float", 8):
            description = f"per-{str(weights.get('strategy'))[:20]} FP8"
            if weights.get("strategy") == "block":
                structure = weights.get("block_structure")
                if isinstance(structure, str) and re.fullmatch(r"[0-9]{1,5}x[0-9]{1,5}", structure):
                    structure = [int(side) for side in structure.split("x")]
                size = Config({"block_structure": structure}, section.origin).items("block_structure", int)
                targets += Config(group, section.origin).items("targets", str) or ["Linear"]
    return size, targets, description
