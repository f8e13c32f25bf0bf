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

# With a vision tower in FP8, whose products have K = 256 and 1024.
TOY_VISION = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "image_token_id": 1000,
    "video_token_id": 1001,
    "vision_start_token_id": 1002,
    "vision_end_token_id": 1003,
    "quantization_config": TOY["quantization_config"],
    "text_config": {
        **{name: value for name, value in TOY.items() if name not in ("architectures", "quantization_config")},
        "model_type": "qwen3_vl_text",
        "vocab_size": 1024,
        "max_position_embeddings": 2048,
        "rope_theta": 10000,
        "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True},
    },
    "vision_config": {
        "depth": 1,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_heads": 4,
        "out_hidden_size": 512,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "deepstack_visual_indexes": [0],
    },
}

# A family that the rules lack.
TOY_MIXTRAL = {
    **TOY,
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 2048,
}

# V3 with one dense layer, one of experts, and its draft layer.
SHORT_V3 = {**V3, "num_hidden_layers": 2, "first_k_dense_replace": 1, "max_position_embeddings": 4096}

# The dimensions of published BF16 models, with a made-up FP8 section.
_KEPT_IN_BF16 = ["in_proj_ba", "in_proj_a", "in_proj_b", "conv1d", "gate", "shared_expert_gate", "visual", "lm_head"]
_AS_FP8 = {"quantization_config": {**BLOCK_FP8, "modules_to_not_convert": _KEPT_IN_BF16}}
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
_HYBRID = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
TOY_HYBRID = {
    **TOY,
    **_HYBRID,
    "quantization_config": {**TOY["quantization_config"], "modules_to_not_convert": _KEPT_IN_BF16},
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "full_attention_interval": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 2048,
}
OTHER_MODELS = {
    "BF16 Llama-3.1-70B": _LLAMA,
    "Llama-3.1-70B": {**_LLAMA, **_AS_FP8},
    "Qwen3-Next-80B": {
        "architectures": ["Qwen3NextForCausalLM"],
        **_HYBRID,
        **_AS_FP8,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    },
    "Qwen3.5-35B": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {**_HYBRID, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8},
        **_AS_FP8,
    },
}


def write(folder, config, **changes):
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model" / "config.json").write_text(json.dumps({**config, **changes}))
    return folder / "model"


def found(plan, *kinds):
    """A plan's shapes, as --shape spells them."""
    return {str(shape) for shape in plan.requests if not kinds or shape.kind in kinds}
