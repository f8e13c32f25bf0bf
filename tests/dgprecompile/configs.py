"""Model configs for tests."""

import json

from dgprecompile.models.builtin import BUILT_IN

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
V3 = BUILT_IN["deepseek-ai/DeepSeek-V3"]
DEEPEP = "--tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep"

# All its products have K = 512, and few kernels between them.
TOY = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "quantization_config": {**BLOCK_FP8, "activation_scheme": "dynamic"},
}


def write(folder, config, **changes):
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model" / "config.json").write_text(json.dumps({**config, **changes}))
    return folder / "model"


def found(plan, *kinds):
    """A plan's shapes, as --shape spells them."""
    return {str(shape) for shape in plan.requests if not kinds or shape.kind in kinds}
