"""vLLM 0.35: how its flags shard a model, and which products go to DeepGEMM."""

from __future__ import annotations

import os

from dgprecompile._warmup import Shape
from dgprecompile.engines import sharding
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.needs import Model, Need, Needs, number, setting, switch
from dgprecompile.gpus import Gpu
from dgprecompile.models.layers import Experts

_BATCHED = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")
_NO_SEQUENCE_PARALLEL = ("alltoall_batched", "moonep", "flashinfer_all2allv", "flashinfer_nvlink_two_sided")
_PREFIX_WORKSPACE = 64 * 1024


def _all_to_all(flags: Flags) -> str:
    return str(flags.get("a2a") or os.environ.get("VLLM_ALL2ALL_BACKEND") or "auto")


def _batched(flags: Flags) -> bool:
    return bool(flags.get("expert_parallel") and flags.get("dp", 1) > 1 and _all_to_all(flags) in _BATCHED)


def chunk_size(flags: Flags, gpu: Gpu) -> int:
    """`vllm serve`'s default for the tokens of one step."""
    usual = 16384 if gpu.memory_gib >= 160 else 8192 if gpu.memory_gib >= 70 else 2048
    return int(flags.get("tokens", 256 if _batched(flags) else usual))


def needs(model: Model, flags: Flags, gpu: Gpu) -> Needs:
    return _Deployment(model, flags, gpu).plan()


class _Deployment:
    def __init__(self, model: Model, flags: Flags, gpu: Gpu) -> None:
        self.model, self.flags, self.gpu = model, flags, gpu
        self.family = model.layers.family
        self.needs = Needs(gpu, not_covered=list(model.layers.not_covered))
        self.tp: int = flags.get("tp", 1)
        self.replicas: int = flags.get("dp", 1) * flags.get("pcp", 1)
        self.a2a = _all_to_all(flags)
        self.tokens = chunk_size(flags, gpu)
        if flags.get("chunked") is False and not flags.get("tokens"):
            self.tokens = max(self.tokens, model.config.size("max_position_embeddings", 1, most=1 << 31))
        sharding.check_pipeline(model, flags.get("pp", 1))

    def plan(self) -> Needs:
        self._linears()
        if experts := self.model.layers.experts:
            self._experts(experts)
        sharding.add_v4_products(self.needs, self.model, self.tp, self.tokens, True, True, "vllm")
        self._indexer()
        # DeepEP's low-latency kernels take no SMs from the products.
        if self.flags.get("dual_batch") and not _batched(self.flags):
            left = self.gpu.num_sms - number("VLLM_DBO_COMM_SMS", 20)
            self.needs.again_with_sms(left, "dual-batch overlap", lambda need: True)
        if self.flags.get("speculative", {}).get("model"):
            self.needs.not_covered.append("a separate draft model; bake it too, as a model of its own")
        if not switch("VLLM_USE_DEEP_GEMM", True):
            return Needs(self.gpu, elsewhere=["every product: VLLM_USE_DEEP_GEMM is off"])
        return self.needs

    def _backend(self, flag: str, key: str) -> str:
        chosen = self.flags.get(flag) or self.flags.get("kernel_config", {}).get(key) or "auto"
        return str(chosen).lower().replace("-", "_")

    def _off_by_default(self) -> bool:
        return self.family == "qwen3_5" and self.gpu.major == 10 and not switch("VLLM_USE_DEEP_GEMM", False)

    def _linears(self) -> None:
        layers, experts = self.model.layers, self.model.layers.experts
        spread = bool(self.flags.get("expert_parallel"))
        by_token = spread and self.tp > 1 and self.flags.get("dp", 1) > 1 and self.a2a not in _NO_SEQUENCE_PARALLEL
        block = self.model.quantization.block or 1
        cuts_block = self.family in ("qwen3_next", "qwen3_5") and experts and experts.shared_width % (self.tp * block)
        ranks = {
            "attention": self.tp,
            "mlp": 1 if by_token and self.family in ("deepseek_v32", "glm_moe_dsa") else self.tp,
            "shared": 1 if (by_token and self.family != "glm4_moe") or (spread and cuts_block) else self.tp,
        }
        for linear in (*layers.linears, *(layers.draft_linears if self.flags.get("speculative") else ())):
            if linear.name != "wk":  # always bf16
                reach = max(self.tokens, _PREFIX_WORKSPACE) if linear.name == "kv_b_proj" else self.tokens
                sharding.add_linear(self.needs, self.model, linear, ranks[linear.role], reach, swept=False)

        backend, reason = self._backend("dense_backend", "linear_backend"), None
        if backend not in ("auto", "deep_gemm"):
            reason = f"--linear-backend is {backend}"
        elif not self.model.computes_in_bf16(self.flags.get("dtype", "auto")):
            reason = "the model does not compute in bfloat16"
        elif block == 32:
            reason = "vLLM does not give DeepGEMM 32-wide blocks"
        elif backend == "auto" and self._off_by_default():
            reason = "vLLM turns DeepGEMM off for Qwen3.5 on Blackwell, unless VLLM_USE_DEEP_GEMM=1"
        if reason and self.needs.calls:
            self.needs.calls.clear()
            self.needs.elsewhere.append(f"the dense products: {reason}")

    def _uses_deep_gemm(self, precision: str) -> bool:
        backend = self._backend("moe_backend", "moe_backend")
        if backend != "auto":
            return backend in ("deep_gemm", "batched_deep_gemm")
        if not switch("VLLM_MOE_USE_DEEP_GEMM", True) or self._off_by_default():
            return False
        # Both variables are on by default, but only setting one puts DeepGEMM first.
        asked = precision == "fp8" and (switch("VLLM_USE_DEEP_GEMM", False) or switch("VLLM_MOE_USE_DEEP_GEMM", False))
        dispatched = self.flags.get("expert_parallel") and self.flags.get("dp", 1) > 1
        return bool(
            asked
            or _batched(self.flags)
            or (dispatched and self.a2a == "deepep_high_throughput" and self.gpu.major == 10)
        )

    def _experts(self, experts: Experts) -> None:
        ranks = self.tp * self.replicas
        ep = ranks if self.flags.get("expert_parallel") else 1
        slots = experts.count + setting(
            self.flags.get("eplb"), "num_redundant_experts", self.flags.get("redundant", 0), "--eplb-config"
        )
        weights = sharding.expert_weights(self.model, experts, ranks // ep, "Add --enable-expert-parallel.")
        if "mega_moe" in self._backend("moe_backend", "moe_backend"):
            self.needs.not_covered.append("the MegaMoE kernel")
            return
        for precision in self.model.quantization.expert_precisions(experts):
            if precision == "bf16" or self.model.quantization.block != 128 or not self._uses_deep_gemm(precision):
                self.needs.elsewhere.append("the routed experts: they need 128-wide blocks and --moe-backend deep_gemm")
            elif precision == "fp4" and self.gpu.major == 9:
                self.needs.not_covered.append("the routed experts: FP4 on Hopper")
            else:
                # Where the ranks do not divide the experts, the first few hold one more.
                for groups in sorted({max(1, slots // ep), -(-slots // ep)}):
                    for layer, (n, k) in weights.items():
                        self._grouped_calls(layer, precision, n, k, groups, experts.top_k, ep)

    def _grouped_calls(self, layer: str, precision: str, n: int, k: int, groups: int, top_k: int, ep: int) -> None:
        if _batched(self.flags):
            shape = Shape(sharding.grouped_kind(precision, "masked"), n, k, groups)
            self.needs.calls.append(Need(layer, shape, self.tokens * ep, role="experts"))
            return
        # The workspace has room for every token's whole choice, wherever those experts live.
        reach = sharding.contiguous_reach(self.tokens * self.replicas * top_k, 1, groups)
        for psum in (False, True):  # its warm-up passes an index for each row; serving, each group's end
            shape = Shape(
                sharding.grouped_kind(precision, "contiguous"), n, k, groups, psum=psum, fitted=self.gpu.major == 10
            )
            self.needs.calls.append(Need(layer, shape, reach, role="experts"))

    def _indexer(self) -> None:
        indexer = self.model.layers.indexer
        if indexer is None:
            return
        bf16 = self.flags.get("attention", {}).get("indexer_logits_dtype") == "bfloat16"
        style, layer = "vllm-bf16" if bf16 else "vllm", "self_attn.indexer"
        self.needs.calls.append(Need(layer, Shape("logits", indexer.heads, indexer.head_dim, style=style), self.tokens))
        together = 1 + setting(self.flags.get("speculative"), "num_speculative_tokens", 0, "--speculative-config")
        requests = self.flags.get("requests", 1024 if self.gpu.memory_gib >= 70 else 256)
        page = 32 if self.flags.get("page") == 32 else 64
        # Hopper takes 1, 2 or 4 tokens a request; anything else, and all on Blackwell, goes token by token.
        for tokens in [count for count in (1, 2, 4) if count <= together] if self.gpu.major == 9 else [1]:
            rows = min(self.tokens, requests * (together if tokens == 1 else 1))
            for kind in ("paged_logits", "paged_metadata"):
                shape = Shape(kind, indexer.heads, indexer.head_dim, tokens, page=page, style=style)
                self.needs.calls.append(Need(layer, shape, rows))
