"""vLLM 0.35: how its flags shard a model, and which GEMMs go to DeepGEMM."""

from dgprecompile.core.calls import CallSet
from dgprecompile.core.warmup import Shape
from dgprecompile.engines import sharding
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flags import count_in
from dgprecompile.engines.vllm.flags import VllmFlags
from dgprecompile.models.layers import Experts

_NO_SEQUENCE_PARALLEL = ("alltoall_batched", "moonep", "flashinfer_all2allv", "flashinfer_nvlink_two_sided")
_PREFIX_WORKSPACE = 64 * 1024
_FINEST_BLOCK = 32


def calls_of(deployment: Deployment[VllmFlags]) -> CallSet:
    return _Rules(deployment).calls()


class _Rules:
    def __init__(self, deployment: Deployment[VllmFlags]) -> None:
        model, flags, gpu = deployment.model, deployment.flags, deployment.gpu
        self.model, self.flags, self.gpu, self.env = model, flags, gpu, deployment.variables
        self.family = model.layers.family
        self.found = CallSet(gpu, not_covered=list(model.layers.not_covered))
        self.tp = flags.tp
        self.replicas = flags.dp * flags.pcp
        self.a2a, self.batched = flags.all_to_all(self.env), flags.batched(self.env)
        self.tokens = flags.chunk_size(self.env, gpu)
        if not flags.chunked and not flags.tokens:
            self.tokens = max(self.tokens, model.config.size("max_position_embeddings", 1, most=1 << 31))
        sharding.check_pipeline(model, flags.pp)

    def calls(self) -> CallSet:
        self._linears()
        if experts := self.model.layers.experts:
            self._experts(experts)
        sharding.add_einsum(self.found, self.model, self.tp, self.tokens, used=True)
        # The first layer reads the embedding, before it is spread over the streams.
        for inputs in (self.model.layers.hyper_streams, 1):
            sharding.add_prenorm(self.found, self.model, inputs, self.tokens, "vllm")
        self._indexer()
        # DeepEP's low-latency kernels take no SMs from the GEMMs.
        if self.flags.dual_batch and not self.batched:
            left = self.gpu.num_sms - self.env.number("VLLM_DBO_COMM_SMS", 20)
            self.found.again_with_sms(left, "dual-batch overlap", lambda call: True)
        if (self.flags.speculative or {}).get("model"):
            self.found.not_covered.append("a separate draft model; bake it too, as a model of its own")
        if not self.env.switch("VLLM_USE_DEEP_GEMM", True):
            return CallSet(self.gpu, elsewhere=["every GEMM: VLLM_USE_DEEP_GEMM is off"])
        return self.found

    def _backend(self, given: str | None, key: str) -> str:
        chosen = given or (self.flags.kernel_config or {}).get(key) or "auto"
        return str(chosen).lower().replace("-", "_")

    def _off_by_default(self) -> bool:
        return self.family == "qwen3_5" and self.gpu.blackwell and not self.env.switch("VLLM_USE_DEEP_GEMM", False)

    def _linears(self) -> None:
        layers, experts = self.model.layers, self.model.layers.experts
        spread = self.flags.expert_parallel
        by_token = spread and self.tp > 1 and self.flags.dp > 1 and self.a2a not in _NO_SEQUENCE_PARALLEL
        block = self.model.quantization.block or 1
        cuts_block = self.family in ("qwen3_next", "qwen3_5") and experts and experts.shared_width % (self.tp * block)
        ranks = {
            "attention": self.tp,
            "mlp": 1 if by_token and self.family in ("deepseek_v32", "glm_moe_dsa") else self.tp,
            "shared": 1 if (by_token and self.family != "glm4_moe") or (spread and cuts_block) else self.tp,
        }
        for linear in (*layers.linears, *(layers.draft_linears if self.flags.speculative else ())):
            if linear.name != "wk":  # always bf16
                max_m = max(self.tokens, _PREFIX_WORKSPACE) if linear.name == "kv_b_proj" else self.tokens
                sharding.add_linear(self.found, self.model, linear, ranks[linear.role], max_m, swept=False)

        backend, reason = self._backend(self.flags.dense_backend, "linear_backend"), None
        if backend not in ("auto", "deep_gemm"):
            reason = f"--linear-backend is {backend}"
        elif not self.model.computes_in_bf16(self.flags.dtype):
            reason = "the model does not compute in bfloat16"
        elif block == 32:
            reason = "vLLM does not give DeepGEMM 32-wide blocks"
        elif backend == "auto" and self._off_by_default():
            reason = "vLLM turns DeepGEMM off for Qwen3.5 on Blackwell, unless VLLM_USE_DEEP_GEMM=1"
        if reason and self.found.calls:
            self.found.calls.clear()
            self.found.elsewhere.append(f"the dense GEMMs: {reason}")

    def _uses_deep_gemm(self, precision: str) -> bool:
        backend = self._backend(self.flags.moe_backend, "moe_backend")
        if backend != "auto":
            return backend in ("deep_gemm", "batched_deep_gemm")
        if not self.env.switch("VLLM_MOE_USE_DEEP_GEMM", True) or self._off_by_default():
            return False
        # Both variables are on by default, but only setting one puts DeepGEMM first.
        asked = precision == "fp8" and (
            self.env.switch("VLLM_USE_DEEP_GEMM", False) or self.env.switch("VLLM_MOE_USE_DEEP_GEMM", False)
        )
        dispatched = self.flags.expert_parallel and self.flags.dp > 1
        return bool(
            asked or self.batched or (dispatched and self.a2a == "deepep_high_throughput" and self.gpu.blackwell)
        )

    def _expert_width(self, experts: Experts, ranks: int) -> int:
        """Where a split cuts a block, vLLM pads for a backend that was named, or else gives Triton finer blocks."""
        quantization, remedy = self.model.quantization, "Add --enable-expert-parallel."
        if quantization.method != "fp8" or quantization.block != 128 or experts.fp4:
            return sharding.expert_width(self.model, experts, ranks, remedy, quantization.block)
        if self._backend(self.flags.moe_backend, "moe_backend") == "auto":
            return sharding.expert_width(self.model, experts, ranks, remedy, _FINEST_BLOCK)
        return -(-sharding.expert_width(self.model, experts, ranks, remedy, 1) // 128) * 128

    def _experts(self, experts: Experts) -> None:
        ranks = self.tp * self.replicas
        ep = ranks if self.flags.expert_parallel else 1
        slots = experts.count + count_in(
            self.flags.eplb, "num_redundant_experts", self.flags.redundant, "--eplb-config"
        )
        width = self._expert_width(experts, ranks // ep)
        weights = sharding.expert_weights(self.model, experts, width)
        if "mega_moe" in self._backend(self.flags.moe_backend, "moe_backend"):
            self.found.not_covered.append("the MegaMoE kernel")
            return
        for precision in self.model.quantization.expert_precisions(experts):
            if precision == "bf16" or self.model.quantization.block != 128 or not self._uses_deep_gemm(precision):
                self.found.elsewhere.append("the routed experts: they need 128-wide blocks and --moe-backend deep_gemm")
            elif precision == "fp8" and width % 128:
                self.found.elsewhere.append(
                    "the routed experts: split inside a block, they need --moe-backend deep_gemm"
                )
            elif precision == "fp4" and self.gpu.hopper:
                self.found.not_covered.append("the routed experts: FP4 on Hopper")
            else:
                # Where the ranks do not divide the experts, the first few hold one more.
                for groups in sorted({max(1, slots // ep), -(-slots // ep)}):
                    for layer, (n, k) in weights.items():
                        self._grouped_calls(layer, precision, n, k, groups, experts.top_k, ep)

    def _grouped_calls(self, layer: str, precision: str, n: int, k: int, groups: int, top_k: int, ep: int) -> None:
        if self.batched:
            shape = Shape(sharding.grouped_kind(precision, "masked"), n, k, groups)
            self.found.add(layer, shape, self.tokens * ep, role="experts")
            return
        # The workspace has room for every token's whole choice, wherever those experts live.
        max_m = sharding.contiguous_max_m(self.tokens * self.replicas * top_k, 1, groups)
        for psum in (False, True):  # its warm-up passes an index for each row; serving, each group's end
            shape = Shape(
                sharding.grouped_kind(precision, "contiguous"), n, k, groups, psum=psum, fitted=self.gpu.blackwell
            )
            self.found.add(layer, shape, max_m, role="experts")

    def _indexer(self) -> None:
        indexer = self.model.layers.indexer
        if indexer is None:
            return
        dtype = (self.flags.attention or {}).get("indexer_logits_dtype", "auto")
        bf16 = dtype == "bfloat16" or (dtype == "auto" and self.gpu.blackwell and self.family != "glm_moe_dsa")
        style, layer = "vllm-bf16" if bf16 else "vllm", "self_attn.indexer"
        self.found.add(layer, Shape("logits", indexer.heads, indexer.head_dim, style=style), self.tokens)
        together = 1 + count_in(self.flags.speculative, "num_speculative_tokens", 0, "--speculative-config")
        requests = self.flags.requests or (1024 if self.gpu.memory_gib >= 70 else 256)
        page = 32 if self.flags.page == 32 else 64
        # Hopper takes 1, 2 or 4 tokens a request; anything else, and all on Blackwell, goes token by token.
        for tokens in [count for count in (1, 2, 4) if count <= together] if self.gpu.hopper else [1]:
            rows = min(self.tokens, requests * (together if tokens == 1 else 1))
            for kind in ("paged_logits", "paged_metadata"):
                shape = Shape(kind, indexer.heads, indexer.head_dim, tokens, page=page, style=style)
                self.found.add(layer, shape, rows)
