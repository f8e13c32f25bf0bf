"""The dimensions of well-known block-FP8 models, so that naming one needs no network."""

from typing import Any


def _model(architecture: str, layers: int, hidden: int, heads: int, context: int, **rest: Any) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        **rest,
    }


_EXPERTS: dict[str, Any] = {
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
_LATENT: dict[str, Any] = {**_EXPERTS, "first_k_dense_replace": 3, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
_V3: dict[str, Any] = {
    **_LATENT,
    "intermediate_size": 18432,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_DEEPSEEK_V3 = _model("DeepseekV3ForCausalLM", 61, 7168, 128, 163840, **_V3)

# fmt: off
BUILT_IN: dict[str, dict[str, Any]] = {
    "deepseek-ai/DeepSeek-V3": _DEEPSEEK_V3,
    "deepseek-ai/DeepSeek-V3.1": _DEEPSEEK_V3,
    "deepseek-ai/DeepSeek-R1": _DEEPSEEK_V3,
    "deepseek-ai/DeepSeek-V3.2": _model(
        "DeepseekV32ForCausalLM", 61, 7168, 128, 163840, **_V3, index_n_heads=64, index_head_dim=128,
    ),
    "deepseek-ai/DeepSeek-V4-Flash": _model(
        "DeepseekV4ForCausalLM", 43, 4096, 64, 1048576, **{**_EXPERTS, "num_experts_per_tok": 6},
        head_dim=512, q_lora_rank=1024, o_groups=8, o_lora_rank=1024, hc_mult=4, expert_dtype="fp4",
        index_n_heads=64, index_head_dim=128,
    ),
    "zai-org/GLM-5-FP8": _model(
        "GlmMoeDsaForCausalLM", 78, 6144, 64, 202752, **_LATENT,
        intermediate_size=12288, q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256,
        index_n_heads=32, index_head_dim=128, indexer_rope_interleave=True,
    ),
    "MiniMaxAI/MiniMax-M2.7": _model(
        "MiniMaxM2ForCausalLM", 62, 3072, 48, 204800,
        num_key_value_heads=8, head_dim=128, intermediate_size=1536, num_local_experts=256, num_experts_per_tok=8,
    ),
    "Qwen/Qwen3-235B-A22B-FP8": _model(
        "Qwen3MoeForCausalLM", 94, 4096, 64, 40960,
        num_key_value_heads=4, head_dim=128, moe_intermediate_size=1536, num_experts=128, num_experts_per_tok=8,
    ),
    "Qwen/Qwen3-32B-FP8": _model(
        "Qwen3ForCausalLM", 64, 5120, 64, 40960, num_key_value_heads=8, head_dim=128, intermediate_size=25600,
    ),
}
# fmt: on
