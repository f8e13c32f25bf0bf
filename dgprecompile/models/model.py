"""A model, as the engines' rules see it."""

from typing import NamedTuple

from dgprecompile.models.config import Config
from dgprecompile.models.layers import Layers
from dgprecompile.models.quantization import Quantization


class Model(NamedTuple):
    config: Config
    layers: Layers
    quantization: Quantization

    def not_covered(self) -> list[str]:
        """What no engine's rules describe."""
        found, quantization = list(self.layers.not_covered), self.quantization
        kept_apart = any(word in name for name in quantization.ignored.names for word in ("visual", "vision"))
        if self.config.data.get("vision_config") and quantization.block and not kept_apart:
            found.append("the vision tower, if its weights are block FP8 too; record it")
        if "mxfp8" in quantization.description.lower():
            found.append("MXFP8 GEMMs, where the engine gives them to DeepGEMM; record them")
        return found

    def computes_in_bf16(self, dtype_flag: str) -> bool:
        """DeepGEMM's FP8 GEMMs write nothing else."""
        own = self.config.get("torch_dtype") or self.config.get("dtype")
        return own != "float16" if dtype_flag == "auto" else dtype_flag == "bfloat16"
