"""Which of a model's weights are block FP8."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.models.config import Config
from dgprecompile.models.layers import Experts, Linear
from dgprecompile.models.names import Names

_ALL, _NONE = Names(["Linear"]), Names()
_BLOCKS_OF_128 = "FP8 in blocks of 128 x 128"
_MODELOPT_BLOCKS = ("FP8_PB_WO", "FP8_BLOCK_SCALES")

# What else an engine calls a module, for a config that was written against that engine.
_RENAMES: tuple[dict[str, str], ...] = (
    {},
    {"self_attn": "attn", "mlp": "ffn", "wqkv_a": "fused_wqa_wkv"},
    {"fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa"},
)


def _named(names: Names, paths: Sequence[str]) -> set[str]:
    if not names.names:
        return set()
    renamed = {
        ".".join(other.get(part, part) for part in path.split(".")): path for other in _RENAMES for path in paths
    }
    return {renamed[name] for name in names.among(renamed)}


@dataclass(frozen=True)
class Quantization:
    method: str
    block: int  # the side of a block of weights that shares a scale; 0 if they are not block FP8
    description: str
    ignored: Names = _NONE
    targets: Names = _NONE  # in block FP8
    others: Names = _NONE  # quantized in any other way

    def _ignored(self, paths: Sequence[str], through: str | None = None) -> set[str]:
        return set(paths) if self.ignored.everything else self.ignored.among(paths, through)

    def _targeted(self, paths: Sequence[str]) -> set[str]:
        """The paths that block FP8 targets. A module that is named goes by its name, and not by its class."""
        rest = set(paths) - _named(self.others, paths) if self.targets.everything else set()
        return _named(self.targets, paths) | rest if self.block else set()

    def covers(self, linear: Linear) -> bool:
        """Whether any decoder layer has this GEMM in block FP8."""
        if not self.block:
            return False
        folder, found = linear.path.rpartition(".")[0], False
        fused = {
            prefix + linear.path: {part.name: f"{prefix}{folder}.{part.name}" for part in linear.parts}
            for prefix in _prefixes(linear.layers)
        }
        paths = [path for whole, parts in fused.items() for path in (whole, *parts.values())]
        ignored, targeted = self._ignored(paths), self._targeted(paths)
        named = _named(self.targets, list(fused))
        for whole, parts in fused.items():
            if whole in ignored:
                continue
            plain = [
                name for name, path in parts.items() if path in ignored or not (path in targeted or whole in named)
            ]
            if 0 < len(plain) < len(parts):
                raise InputError(
                    f"the quantization config leaves out {', '.join(plain)} but not the rest of {whole}, which "
                    "engines run as one GEMM. Leave out all of its parts, or none."
                )
            found |= not plain
        return found

    def expert_precisions(self, experts: Experts) -> list[str]:
        """Which of fp4, fp8, bf16 and other the routed experts come in; layers may differ."""
        return self._precisions(experts, _prefixes(experts.layers), "experts")

    def leaves_draft_in_bf16(self, experts: Experts, layers: int) -> bool:
        """Whether the draft layer's experts are BF16.

        Checkpoints keep it after the last of `layers`, or under `mtp`.
        """
        return "bf16" in self._precisions(experts, [f"layers.{layers}.", "mtp.layers.0."], None)

    def _precisions(self, experts: Experts, prefixes: Sequence[str], through: str | None) -> list[str]:
        paths = [f"{prefix}{experts.path}.0.down_proj" for prefix in prefixes]
        ignored, targeted = self._ignored(paths, through), self._targeted(paths)
        other = (set(paths) if self.others.everything else _named(self.others, paths)) - targeted
        groups = {
            "fp4" if experts.fp4 else "fp8": targeted - ignored,
            "bf16": set(paths) - ((targeted | other) - ignored),
            "other": other - ignored,
        }
        return [precision for precision, members in groups.items() if members]

    def or_as_asked(self, method: str | None) -> "Quantization":
        """This quantization, or that of the engine's --quantization where the checkpoint has none."""
        return self if self.method or method in (None, "unquant", "None") else _by_method(str(method), _NONE)

    def in_blocks_at_load(self) -> "Quantization":
        """The quantization after the engine has turned all that the checkpoint keeps in BF16 into block FP8."""
        if self.block:
            return replace(self, ignored=_NONE, targets=_ALL)
        return replace(BLOCK_FP8, method="online", others=Names(["experts"]) if self.method else _NONE)


UNQUANTIZED = Quantization("", 0, "not quantized")
BLOCK_FP8 = Quantization("fp8", 128, _BLOCKS_OF_128, targets=_ALL)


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
    if method.startswith("modelopt") or not section.get("quant_method"):
        for values in (found or {}, config.quant_file or {}):
            inner = values.get("quantization")
            modelopt = Config(inner if isinstance(inner, dict) else values, config.origin)
            if modelopt.get("quant_algo"):
                return _modelopt(modelopt)

    ignore_key = next((key for key in ("ignored_layers", "modules_to_not_convert") if section.get(key)), "ignore")
    ignored = Names(section.items(ignore_key, str), config.origin)
    if method == "compressed-tensors":
        return _compressed_tensors(section, ignored)
    if method == "fp8" and (size := section.items("weight_block_size", int)):
        return _in_blocks(section, size, replace(BLOCK_FP8, ignored=ignored))
    return _by_method(method, ignored)


def _by_method(method: str, ignored: Names) -> Quantization:
    """The quantization of a method that is known by its name alone."""
    if method == "w4afp8":
        description = f"{_BLOCKS_OF_128}, with 4-bit experts"
        return Quantization(method, 128, description, targets=_ALL, others=Names(["experts"]))
    if method == "fp8":
        return Quantization("fp8_per_tensor", 0, "per-tensor FP8", ignored, others=_ALL)
    return Quantization(method, 0, f"quantized with {method[:40]}", ignored, others=_ALL) if method else UNQUANTIZED


def _in_blocks(section: Config, size: list[int], found: Quantization) -> Quantization:
    if len(size) != 2 or min(size) < 1:
        raise section.error("the weight block size", size, "two sizes, such as [128, 128]")
    found = replace(found, description=f"FP8 in blocks of {size[0]} x {size[1]}")
    return replace(found, block=size[0]) if size in ([128, 128], [32, 32]) else replace(found, block=0, others=_ALL)


def _compressed_tensors(section: Config, ignored: Names) -> Quantization:
    groups: Any = section.get("config_groups", {})
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise section.error("config_groups", groups, "an object of objects")
    size, description = [], "compressed-tensors without block FP8"
    names: dict[bool, list[str]] = {True: [], False: []}
    for group in groups.values():
        weights, in_blocks = group.get("weights"), False
        if isinstance(weights, dict) and (weights.get("type"), weights.get("num_bits")) == ("float", 8):
            description = f"per-{str(weights.get('strategy'))[:20]} FP8"
            if in_blocks := weights.get("strategy") == "block":
                structure = weights.get("block_structure")
                if isinstance(structure, str) and re.fullmatch(r"[0-9]{1,5}x[0-9]{1,5}", structure):
                    structure = [int(side) for side in structure.split("x")]
                size = Config({"block_structure": structure}, section.origin).items("block_structure", int)
        names[in_blocks] += Config(group, section.origin).items("targets", str) or ["Linear"]
    targets, others = (Names(names[in_blocks], section.origin) for in_blocks in (True, False))
    found = Quantization("compressed-tensors", 0, description, ignored, targets, others)
    return _in_blocks(section, size, found) if size else found


def _modelopt(section: Config) -> Quantization:
    algorithm = str(section.get("quant_algo")).upper()[:40]
    ignored = Names(section.items("exclude_modules", str) or section.items("ignore", str), section.origin, True)
    if algorithm in _MODELOPT_BLOCKS:
        return replace(BLOCK_FP8, method="modelopt_fp8", ignored=ignored)
    if algorithm != "MIXED_PRECISION":
        method = "modelopt_fp4" if "FP4" in algorithm else "mxfp8" if algorithm == "MXFP8" else "modelopt"
        return Quantization(method, 0, f"quantized with ModelOpt's {algorithm}", ignored, others=_ALL)

    layers: Any = section.get("quantized_layers", {})
    if not isinstance(layers, dict) or not all(isinstance(layer, dict) for layer in layers.values()):
        raise section.error("quantized_layers", layers, "an object of objects")
    used = {name: str(layer.get("quant_algo")).upper()[:40] for name, layer in layers.items()}
    kinds = ", ".join(sorted(set(used.values()))[:8])
    if "NVFP4" not in kinds and (not used or "W4A8" in kinds):
        return _by_method("w4afp8", ignored)
    targets, others = (
        Names([name for name, kind in used.items() if (kind in _MODELOPT_BLOCKS) == in_blocks], section.origin, True)
        for in_blocks in (True, False)
    )
    description = f"quantized with ModelOpt's {kinds}"
    return Quantization("modelopt_mixed", 128 if targets.names else 0, description, ignored, targets, others)
