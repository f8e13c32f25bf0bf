"""A model, as the engines' rules see it."""

from typing import NamedTuple

from dgprecompile.models.config import Config
from dgprecompile.models.layers import Layers
from dgprecompile.models.quantization import Quantization, read_quantization

_ENCODERS = {"vision": ("visual", "vision"), "audio": ("audio",)}


def fp8_encoders(config: Config) -> list[str]:
    """The model's encoders that may be in block FP8. The rules do not describe them."""
    present = {kind: names for kind, names in _ENCODERS.items() if config.data.get(f"{kind}_config")}
    if not present or not (quantization := read_quantization(config)).block:
        return []
    ignored = " ".join(quantization.ignored.names)
    return [kind for kind, names in present.items() if not any(name in ignored for name in names)]


class Model(NamedTuple):
    config: Config
    layers: Layers
    quantization: Quantization

    def not_covered(self) -> list[str]:
        """The model's DeepGEMM calls that no engine's rules describe."""
        found, quantization = list(self.layers.not_covered), self.quantization
        if "mxfp8" in quantization.description.lower():
            found.append("MXFP8 GEMMs, where the engine gives them to DeepGEMM")
        return found

    def computes_in_bf16(self, dtype_flag: str) -> bool:
        """Whether the model runs in BF16, the only type that DeepGEMM's FP8 GEMMs write."""
        own = self.config.get("torch_dtype") or self.config.get("dtype")
        return own != "float16" if dtype_flag == "auto" else dtype_flag == "bfloat16"
