"""The model families. Adding one takes a short function and a line in the table at the end."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dgprecompile.core.errors import InputError
from dgprecompile.models import blocks
from dgprecompile.models.config import Config
from dgprecompile.models.layers import Experts, GroupedOutput, Layers, Linear, Part


def _plain(family: str, config: Config, experts: Experts | None = None, shared: str = "mlp.shared_experts") -> Layers:
    linears = blocks.attention(config, blocks.all_layers(config)) + blocks.mlp(config, experts, shared)
    return Layers(family, config.size("hidden_size"), linears, experts)


def _qwen_hybrid(family: str, sparse: bool, config: Config) -> Layers:
    layers, hidden = blocks.all_layers(config), config.size("hidden_size")
    if types := config.items("layer_types", str):
        full = [layer for layer, kind in zip(layers, types, strict=False) if kind == "full_attention"]
    else:
        every = config.size("full_attention_interval", 4)
        full = [layer for layer in layers if (layer + 1) % every == 0]
    experts = blocks.qwen_experts(config) if sparse else None
    linears = [
        *blocks.linear_attention(config, sorted(set(layers) - set(full)), separate=family == "qwen3_5"),
        *blocks.attention(config, full, gated=config.switch("attn_output_gate", True)),
        *blocks.mlp(config, experts, "mlp.shared_expert"),
    ]
    draft = [blocks.single("mtp.fc", hidden, 2 * hidden, "n", ())]
    return Layers(family, hidden, linears, experts, draft_linears=draft)


def _qwen3_moe(config: Config) -> Layers:
    return _plain("qwen3_moe", config, blocks.qwen_experts(config), "mlp.shared_expert")


def _minimax_m2(config: Config) -> Layers:
    layers = blocks.all_layers(config)
    experts = blocks.routed_experts(
        config, "block_sparse_moe.experts", "num_local_experts", "intermediate_size", layers
    )
    return Layers("minimax_m2", config.size("hidden_size"), blocks.attention(config, layers), experts)


def _deepseek_v3(config: Config) -> Layers:
    latent, linears = blocks.latent_attention(config)
    experts = blocks.deepseek_experts(config)
    return Layers("deepseek_v3", config.size("hidden_size"), linears + blocks.mlp(config, experts), experts, latent)


def _with_indexer(family: str, config: Config) -> Layers:
    base = _deepseek_v3(config)
    indexer, queries = blocks.indexer(config)
    keys = blocks.single("self_attn.indexer.wk", indexer.head_dim, base.hidden, None, queries.layers)
    return replace(base, family=family, indexer=indexer, linears=[*base.linears, queries, keys])


def _deepseek_v4(config: Config) -> Layers:
    hidden, heads, dim, q_rank = map(config.size, ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank"))
    groups, rank, layers = config.size("o_groups"), config.size("o_lora_rank"), blocks.all_layers(config)
    experts = blocks.deepseek_experts(config)
    indexer, queries = blocks.indexer(config)
    linears = [
        Linear("self_attn.wqkv_a", (Part("wq_a", q_rank), Part("wkv", dim)), hidden, "attention", None, layers),
        blocks.single("self_attn.wq_b", heads * dim, q_rank, "n", layers, heads),
        blocks.single("self_attn.wo_b", hidden, groups * rank, "k", layers),
        queries,
        *blocks.mlp(config, experts),
    ]
    streams = config.size("hc_mult", most=64)
    draft = [
        blocks.single("mtp.e_proj", hidden, hidden, None, ()),
        replace(blocks.single("mtp.h_proj", hidden, hidden, None, ()), rows_per_token=streams),
    ]
    return Layers(
        "deepseek_v4",
        hidden,
        linears,
        experts,
        indexer=indexer,
        grouped_output=GroupedOutput(groups, rank, heads * dim // groups),
        hyper_streams=streams,
        draft_linears=draft,
        not_covered=["DeepSeek-V4's mega gate, mega hyper-connection, FP4 indexer and sparse logits kernels"],
    )


FAMILIES: dict[str, Callable[[Config], Layers]] = {
    "DeepseekV2ForCausalLM": lambda config: replace(_deepseek_v3(config), family="deepseek_v2"),
    "DeepseekV3ForCausalLM": _deepseek_v3,  # also R1, V3.1 and Kimi-K2
    "DeepseekV32ForCausalLM": partial(_with_indexer, "deepseek_v32"),
    "DeepseekV4ForCausalLM": _deepseek_v4,
    "Glm4MoeForCausalLM": lambda config: _plain("glm4_moe", config, blocks.deepseek_experts(config)),
    "GlmMoeDsaForCausalLM": partial(_with_indexer, "glm_moe_dsa"),
    "KimiK25ForConditionalGeneration": _deepseek_v3,
    "LlamaForCausalLM": partial(_plain, "llama"),
    "MiniMaxM2ForCausalLM": _minimax_m2,
    "MistralForCausalLM": partial(_plain, "llama"),
    "Qwen2ForCausalLM": partial(_plain, "llama"),
    "Qwen3ForCausalLM": partial(_plain, "qwen3"),
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "Qwen3NextForCausalLM": partial(_qwen_hybrid, "qwen3_next", True),
    "Qwen3VLForConditionalGeneration": partial(_plain, "qwen3"),
    "Qwen3VLMoeForConditionalGeneration": _qwen3_moe,
    "Qwen3_5ForCausalLM": partial(_qwen_hybrid, "qwen3_5", False),
    "Qwen3_5ForConditionalGeneration": partial(_qwen_hybrid, "qwen3_5", False),
    "Qwen3_5MoeForCausalLM": partial(_qwen_hybrid, "qwen3_5", True),
    "Qwen3_5MoeForConditionalGeneration": partial(_qwen_hybrid, "qwen3_5", True),
}


class UnknownArchitectureError(InputError):
    """No family describes the model."""


def describe(config: Config) -> Layers:
    outer = Config({"architectures": config.data.get("architectures")}, config.origin)
    names = outer.items("architectures", str) + config.items("architectures", str)
    if not names:
        raise config.error("architectures", None, 'a list such as ["DeepseekV3ForCausalLM"]')
    for name in names:
        if name in FAMILIES:
            return FAMILIES[name](config)
    raise UnknownArchitectureError(
        f"{config.origin}: the architecture {names[0][:80]!r} is unknown; expected one of {', '.join(FAMILIES)}. "
        "Add --from-engine, with the server's own Python, to ask the engine itself. Or give its shapes with --shape, "
        "or record a run with `dgprecompile run --record FILE` and bake with --replay."
    )
