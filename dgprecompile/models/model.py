"""A model, as the engines' rules see it."""

from typing import NamedTuple

from dgprecompile.models.config import Config
from dgprecompile.models.layers import Layers
from dgprecompile.models.quantization import Quantization


class Model(NamedTuple):
    config: Config
    layers: Layers
    quantization: Quantization

    def computes_in_bf16(self, dtype_flag: str) -> bool:
        """DeepGEMM's FP8 GEMMs write nothing else."""
        own = self.config.get("torch_dtype") or self.config.get("dtype")
        return own != "float16" if dtype_flag == "auto" else dtype_flag == "bfloat16"
