"""The attention and MLP blocks that model families are made of."""

from collections.abc import Sequence

from dgprecompile.models.config import Config
from dgprecompile.models.layers import Experts, Indexer, Latent, Linear, Part, Role


def all_layers(config: Config) -> range:
    return range(config.size("num_hidden_layers", most=2048))


def single(path: str, n: int, k: int, split: str | None, layers: Sequence[int], heads: int = 0) -> Linear:
    """An attention weight that is fused with no other."""
    part = Part(path.rpartition(".")[2], n, heads)
    return Linear(path, (part,), k, "attention", "n" if split == "n" else "k" if split else None, layers)


def attention(config: Config, layers: Sequence[int], gated: bool = False) -> list[Linear]:
    """Grouped-query attention. A gate doubles the query's rows."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, dim = config.size("num_key_value_heads", heads), config.size("head_dim", hidden // heads)
    parts = (
        Part("q_proj", heads * dim * (1 + gated), heads),
        *(Part(name, kv_heads * dim, kv_heads, replicable=True) for name in ("k_proj", "v_proj")),
    )
    qkv = Linear("self_attn.qkv_proj", parts, hidden, "attention", "n", layers)
    return [qkv, single("self_attn.o_proj", hidden, heads * dim, "k", layers)] if layers else []


def latent_attention(config: Config) -> tuple[Latent, list[Linear]]:
    hidden, heads, layers = config.size("hidden_size"), config.size("num_attention_heads"), all_layers(config)
    latent = Latent(heads, *map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")))
    rope, q_rank = config.size("qk_rope_head_dim", least=0), config.optional_size("q_lora_rank")
    queries, kv_a = heads * (latent.nope_dim + rope), Part("kv_a_proj_with_mqa", latent.kv_rank + rope)
    if q_rank:
        fused = (Part("q_a_proj", q_rank), kv_a)
        inputs = [
            Linear("self_attn.fused_qkv_a_proj", fused, hidden, "attention", None, layers),
            single("self_attn.q_b_proj", queries, q_rank, "n", layers, heads),
        ]
    else:
        inputs = [
            single("self_attn.q_proj", queries, hidden, "n", layers, heads),
            single(f"self_attn.{kv_a.name}", kv_a.rows, hidden, None, layers),
        ]
    return latent, [
        *inputs,
        single("self_attn.kv_b_proj", heads * (latent.nope_dim + latent.v_dim), latent.kv_rank, "n", layers, heads),
        single("self_attn.o_proj", hidden, heads * latent.v_dim, "k", layers),
    ]


def linear_attention(config: Config, layers: Sequence[int], separate: bool) -> list[Linear]:
    """Gated delta attention. Engines fuse its inputs even where the checkpoint keeps them `separate`."""
    hidden = config.size("hidden_size")
    key_heads, value_heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    keys, values = key_heads * config.size("linear_key_head_dim"), value_heads * config.size("linear_value_head_dim")
    qkv, z, b, a = (
        f"in_proj_{name}" for name in (("qkv", "z", "b", "a") if separate else ("qkvz", "qkvz", "ba", "ba"))
    )
    inputs = (*[Part(qkv, keys, key_heads)] * 2, Part(qkv, values, value_heads), Part(z, values, value_heads))
    rates = (Part(b, value_heads, value_heads), Part(a, value_heads, value_heads))
    linears = [
        Linear("linear_attn.in_proj_qkvz", inputs, hidden, "attention", "n", layers),
        Linear("linear_attn.in_proj_ba", rates, hidden, "attention", "n", layers),
        single("linear_attn.out_proj", hidden, values, "k", layers),
    ]
    return linears if layers else []


def indexer(config: Config) -> tuple[Indexer, Linear]:
    found = Indexer(
        config.size("index_n_heads"), config.size("index_head_dim"), config.switch("indexer_rope_interleave", False)
    )
    rows = found.heads * found.head_dim
    return found, single("self_attn.indexer.wq_b", rows, config.size("q_lora_rank"), None, all_layers(config))


def _gated_mlp(path: str, hidden: int, width: int, role: Role, layers: Sequence[int]) -> list[Linear]:
    return [
        Linear(f"{path}.gate_up_proj", (Part("gate_proj", width), Part("up_proj", width)), hidden, role, "n", layers),
        Linear(f"{path}.down_proj", (Part("down_proj", hidden),), width, role, "k", layers),
    ]


def mlp(config: Config, experts: Experts | None = None, shared_path: str = "mlp.shared_experts") -> list[Linear]:
    """The dense MLP of the layers that have no experts, and the shared expert of those that have."""
    hidden = config.size("hidden_size")
    sparse = set(experts.layers if experts else ())
    dense = [layer for layer in all_layers(config) if layer not in sparse]
    linears = _gated_mlp("mlp", hidden, config.size("intermediate_size"), "mlp", dense) if dense else []
    if experts and experts.shared_width:
        linears += _gated_mlp(shared_path, hidden, experts.shared_width, "shared", experts.layers)
    return linears


def routed_experts(
    config: Config, path: str, count_key: str, width_key: str, layers: Sequence[int], shared_width: int = 0
) -> Experts | None:
    if not layers:
        return None
    count = config.size(count_key, most=8192)
    top_k = config.size("num_experts_per_tok", most=count)
    return Experts(
        path, count, top_k, config.size(width_key), layers, shared_width, config.get("expert_dtype") == "fp4"
    )


def deepseek_experts(config: Config) -> Experts | None:
    first, every = config.optional_size("first_k_dense_replace"), config.size("moe_layer_freq", 1)
    layers = [layer for layer in all_layers(config)[first:] if layer % every == 0]
    shared = config.optional_size("n_shared_experts") * config.size("moe_intermediate_size") if layers else 0
    return routed_experts(config, "mlp.experts", "n_routed_experts", "moe_intermediate_size", layers, shared)


def qwen_experts(config: Config) -> Experts | None:
    every, dense = config.size("decoder_sparse_step", 1), set(config.items("mlp_only_layers", int))
    layers = [layer for layer in all_layers(config) if layer not in dense and (layer + 1) % every == 0]
    shared = config.optional_size("shared_expert_intermediate_size")
    # Newer releases of transformers save the count under another name.
    count_key = (
        "num_local_experts" if config.get("num_local_experts") and not config.get("num_experts") else "num_experts"
    )
    return routed_experts(config, "mlp.experts", count_key, "moe_intermediate_size", layers, shared)
