"""Well-known block-FP8 models, so that naming one needs no network. An engine can build the model from each."""

from typing import Any

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_UE8M0: dict[str, Any] = {"quantization_config": {**_FP8, "scale_fmt": "ue8m0"}}


def _model(architecture: str, model_type: str, sizes: tuple[int, ...], **rest: Any) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    return {
        "architectures": [architecture],
        "model_type": model_type,
        **dict(zip((*names, "max_position_embeddings"), sizes, strict=True)),
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "quantization_config": _FP8,
        **rest,
    }


def _yarn(factor: int, context: int, **rest: float) -> dict[str, Any]:
    bounds = {"beta_fast": 32, "beta_slow": 1}
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": context, **bounds, **rest}


# ruff: noqa: C408
# fmt: off
_EXPERTS: dict[str, Any] = dict(
    n_routed_experts=256, n_shared_experts=1, moe_intermediate_size=2048, topk_method="noaux_tc", norm_topk_prob=True,
    qk_rope_head_dim=64, num_nextn_predict_layers=1,
)
_LATENT: dict[str, Any] = dict(
    _EXPERTS, num_experts_per_tok=8, scoring_func="sigmoid", routed_scaling_factor=2.5, first_k_dense_replace=3,
    moe_layer_freq=1, kv_lora_rank=512,
)
_DEEPSEEK: dict[str, Any] = dict(bos_token_id=0, eos_token_id=1, rope_theta=10000)
_V3: dict[str, Any] = dict(
    _LATENT, **_DEEPSEEK, intermediate_size=18432, q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128,
    n_group=8, topk_group=4, rope_scaling=_yarn(40, 4096, mscale=1.0, mscale_all_dim=1.0),
)
_V3_SIZES = (61, 7168, 128, 128, 129280, 163840)
_DEEPSEEK_V3 = _model("DeepseekV3ForCausalLM", "deepseek_v3", _V3_SIZES, **_V3)
_QWEN: dict[str, Any] = dict(head_dim=128, rope_theta=1000000, bos_token_id=151643, eos_token_id=151645)

BUILT_IN: dict[str, dict[str, Any]] = {
    "deepseek-ai/DeepSeek-V3": _DEEPSEEK_V3,
    "deepseek-ai/DeepSeek-V3.1": _DEEPSEEK_V3 | _UE8M0,
    "deepseek-ai/DeepSeek-R1": _DEEPSEEK_V3,
    "deepseek-ai/DeepSeek-V3.2": _model(
        "DeepseekV32ForCausalLM", "deepseek_v32", _V3_SIZES, **_V3, **_UE8M0,
        index_n_heads=64, index_head_dim=128, index_topk=2048,
    ),
    "deepseek-ai/DeepSeek-V4-Flash": _model(
        "DeepseekV4ForCausalLM", "deepseek_v4", (43, 4096, 64, 1, 129280, 1048576), **_EXPERTS, **_DEEPSEEK, **_UE8M0,
        num_experts_per_tok=6, scoring_func="sqrtsoftplus", routed_scaling_factor=1.5, num_hash_layers=3,
        expert_dtype="fp4", swiglu_limit=10.0, head_dim=512, q_lora_rank=1024, o_groups=8, o_lora_rank=1024,
        hc_mult=4, hc_eps=1e-6, hc_sinkhorn_iters=20, index_n_heads=64, index_head_dim=128, index_topk=512,
        sliding_window=128, compress_ratios=[0, 0, *[4, 128] * 20, 4, 0], compress_rope_theta=160000,
        rope_scaling=_yarn(16, 65536),
    ),
    "zai-org/GLM-5-FP8": _model(
        "GlmMoeDsaForCausalLM", "glm_moe_dsa", (78, 6144, 64, 64, 154880, 202752), **_LATENT,
        intermediate_size=12288, q_lora_rank=2048, head_dim=64, qk_head_dim=256, qk_nope_head_dim=192, v_head_dim=256,
        n_group=1, topk_group=1, index_n_heads=32, index_head_dim=128, index_topk=2048, indexer_rope_interleave=True,
        rope_interleave=True, rope_parameters={"rope_theta": 1000000, "rope_type": "default"}, rms_norm_eps=1e-5,
        eos_token_id=[154820, 154827, 154829], pad_token_id=154820,
    ),
    "MiniMaxAI/MiniMax-M2.7": _model(
        "MiniMaxM2ForCausalLM", "minimax_m2", (62, 3072, 48, 8, 200064, 204800),
        head_dim=128, rotary_dim=64, rope_theta=5000000, use_qk_norm=True, qk_norm_type="per_layer",
        attn_type_list=[1] * 62, intermediate_size=1536, shared_intermediate_size=0, num_local_experts=256,
        num_experts_per_tok=8, scoring_func="sigmoid", use_routing_bias=True,
        use_mtp=True, num_mtp_modules=3, mtp_transformer_layers=1,
    ),
    "Qwen/Qwen3-235B-A22B-FP8": _model(
        "Qwen3MoeForCausalLM", "qwen3_moe", (94, 4096, 64, 4, 151936, 40960), **_QWEN,
        intermediate_size=12288, moe_intermediate_size=1536, num_experts=128, num_experts_per_tok=8,
        norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[],
        quantization_config={**_FP8, "modules_to_not_convert": [f"model.layers.{i}.mlp.gate" for i in range(94)]},
    ),
    "Qwen/Qwen3-32B-FP8": _model(
        "Qwen3ForCausalLM", "qwen3", (64, 5120, 64, 8, 151936, 40960), **_QWEN, intermediate_size=25600,
    ),
}
# fmt: on
