"""SGLang 0.5.x and 1.0: how its flags shard a model, and which GEMMs go to DeepGEMM."""

from dgprecompile.core.calls import CallSet, GemmCall
from dgprecompile.core.errors import InputError
from dgprecompile.core.warmup import Shape
from dgprecompile.engines import sharding
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flags import count_in
from dgprecompile.engines.sglang.flags import SglangFlags
from dgprecompile.engines.sglang.layout import DEEPSEEK, LOCAL, QWEN, Layout, layouts
from dgprecompile.models.layers import Experts

_DEEPEP_LIKE = ("deepep", "deepep_v2", "mooncake", "mori", "pplx")
_CHOOSE_DEEP_GEMM = ("deepep", "deepep_v2", "mooncake", "nixl", "pplx")
_NEVER_FUSING = ("flashinfer_trtllm", "flashinfer_cutedsl", "experimental_sgl_trtllm", "lora_")
_SLICED_IN_DECODE = ("self_attn.q_b_proj", "self_attn.o_proj", "self_attn.wq_b", "self_attn.wo_b")


def calls_of(deployment: Deployment[SglangFlags]) -> CallSet:
    found, *others = (_Rules(deployment, layout).calls() for layout in layouts(deployment))
    for other in others:
        found.calls += other.calls
    return found


class _Rules:
    def __init__(self, deployment: Deployment[SglangFlags], layout: Layout) -> None:
        model, flags, gpu = deployment.model, deployment.flags, deployment.gpu
        self.model, self.flags, self.gpu, self.env = model, flags, gpu, deployment.variables
        self.family, self.tp, self.layout = model.layers.family, flags.tp, layout
        self.found = CallSet(gpu, not_covered=list(model.layers.not_covered))
        # With --enable-cp-decode-attn-tp, decode splits the heads over the context-parallel ranks too.
        self.head_splits = sorted({layout.attn_tp, layout.attn_tp * (layout.attn_cp if flags.cp_decode_tp else 1)})

    def calls(self) -> CallSet:
        experts = self.model.layers.experts
        fused = experts is not None and self._fuses_shared_expert(experts)
        self._linears(fused)
        if experts:
            self._experts(experts, fused, self.layout.a2a, self.flags.runner)
            if self.flags.speculative and (self.flags.draft_a2a or self.flags.draft_runner):
                self._experts(
                    experts,
                    fused,
                    self.flags.draft_a2a or self.layout.a2a,
                    self.flags.draft_runner or self.flags.runner,
                )
        self._latent_gemms()
        self._router()
        self._indexer()
        einsum = self.env.switch("SGLANG_OPT_FP8_WO_A_GEMM", self.gpu.blackwell)
        for ranks in self.head_splits:
            sharding.add_einsum(self.found, self.model, ranks, self.layout.gathered, einsum)
        if self.env.switch("SGLANG_OPT_DEEPGEMM_HC_PRENORM", True):
            sharding.add_prenorm(self.found, self.model, self.model.layers.hyper_streams, self.layout.gathered)
        self._overlap()
        if self.flags.deterministic:
            self.found.not_covered.append("the BF16 GEMMs of --enable-deterministic-inference; record them")
        if self.flags.draft_model:
            self.found.not_covered.append("a separate draft model; bake it too, as a model of its own")
        if not self.env.switch("SGLANG_ENABLE_JIT_DEEPGEMM", True):
            return CallSet(self.gpu, elsewhere=["every GEMM: SGLANG_ENABLE_JIT_DEEPGEMM is off"])
        return self.found

    def _fuses_shared_expert(self, experts: Experts) -> bool:
        """A fused shared expert is one more group of the routed experts, and makes no dense call."""
        flags, quantization = self.flags, self.model.quantization
        runner = flags.runner
        if runner == "auto" and self.layout.a2a == "none" and self.gpu.blackwell and self.family in (*DEEPSEEK, *QWEN):
            runner = "flashinfer_trtllm"
        shared = [linear for linear in self.model.layers.linears if linear.role == "shared"]
        if experts.shared_width != experts.width or (quantization.block and not all(map(quantization.covers, shared))):
            return False
        waterfill = flags.waterfill and self.layout.a2a in ("deepep", "megamoe")
        if not waterfill and (
            flags.no_fusion or runner.startswith(_NEVER_FUSING) or self.layout.a2a.startswith("flashinfer")
        ):
            return False
        if (waterfill or flags.force_fusion) and self.family in (*DEEPSEEK, "deepseek_v4"):
            return self.family != "deepseek_v4" or self.layout.ep == 1 or self.layout.a2a not in LOCAL
        if self.family == "qwen3_next":
            return self.layout.a2a in LOCAL or self.layout.a2a == "nixl"
        plain = self.layout.ep == 1 and self.layout.a2a not in _DEEPEP_LIKE
        if self.family in ("deepseek_v3", "glm_moe_dsa"):
            return plain and experts.count == 256 and not (flags.two_batch or flags.single_batch)
        return plain and self.family == "glm4_moe"

    def _shared_expert_ranks(self) -> int:
        if self.family in QWEN:
            whole = self.layout.a2a not in (*LOCAL, "mooncake", "nixl", "pplx")
        elif self.family == "glm4_moe":
            whole = self.layout.a2a not in (*LOCAL, "deepep_v2", "megamoe", "pplx")
        else:
            whole = self.layout.a2a not in LOCAL or self.env.switch("SGLANG_SHARED_EXPERT_TP1", False)
        return 1 if whole else self.tp

    def _linears(self, fused: bool) -> None:
        layers, backend = self.model.layers, self.flags.dense_backend
        whole_mlp = self.layout.whole_mlp
        ranks = {
            "attention": self.tp if self.family == "llama" else self.layout.attn_tp,
            "mlp": 1 if whole_mlp else self.tp,
            "shared": self._shared_expert_ranks(),
        }
        local = {"attention": self.family != "llama", "mlp": whole_mlp, "shared": self.layout.a2a not in LOCAL}
        merged_keys = (
            layers.indexer
            and layers.indexer.rope_interleaved
            and not self.env.switch("SGLANG_DISABLE_DSA_INDEXER_FUSION", False)
        )
        for linear in (*layers.linears, *(layers.draft_linears if self.flags.speculative else ())):
            if (linear.role == "shared" and fused) or (linear.name == "wk" and merged_keys):
                continue
            max_m = self.layout.tokens if local[linear.role] else self.layout.gathered
            if linear.name == "kv_b_proj":  # it also expands the cached prefix
                max_m = max(max_m, self.env.number("SGLANG_MAX_KV_CHUNK_CAPACITY", 128 * 1024))
            sliced = linear.path in _SLICED_IN_DECODE and layers.indexer
            for count in self.head_splits if sliced else [ranks[linear.role]]:
                sharding.add_linear(self.found, self.model, linear, count, max_m, swept=True)

        reason = None
        if backend not in ("auto", "deep_gemm"):
            reason = f"--fp8-gemm-backend is {backend}"
        elif not self.model.computes_in_bf16(self.flags.dtype):
            reason = "the model does not compute in bfloat16"
        elif self.model.quantization.block == 32 and self.gpu.blackwell and backend == "auto":
            reason = "on Blackwell, 32-wide blocks need --fp8-gemm-backend deep_gemm"
        if reason and self.found.calls:
            self.found.calls.clear()
            self.found.elsewhere.append(f"the dense GEMMs: {reason}")

    def _experts(self, experts: Experts, fused: bool, a2a: str, runner: str) -> None:
        if self.tp > experts.count:
            raise InputError(f"--tp {self.tp} is more than the model's {experts.count} experts. Choose a smaller one.")
        slots = experts.count + self.flags.redundant
        remedy = "Change --ep, or add --ep-num-redundant-experts."
        groups = sharding.divide(slots, self.layout.ep, "the experts, redundant ones included", remedy) + fused
        quantization = self.model.quantization
        cuts_block = quantization.block and experts.width % (self.layout.moe_tp * quantization.block)
        if cuts_block and runner == "deep_gemm" and self.gpu.blackwell:
            self.found.not_covered.append("experts split inside a block, which only SGLang 1.0 accepts")
            return
        remedy = "Add --ep, or choose a smaller --tp."
        width = sharding.expert_width(self.model, experts, self.layout.moe_tp, remedy, quantization.block)
        weights = sharding.expert_weights(self.model, experts, width)
        if "megamoe" in a2a:
            self.found.not_covered.append("the MegaMoE kernel")
            return

        top_k, tokens = experts.top_k + fused, self.layout.gathered
        max_ms = {"contiguous": sharding.contiguous_max_m(tokens, top_k, groups), "masked": -(-tokens * top_k // slots)}
        if a2a not in LOCAL and a2a != "flashinfer":
            capacity = self.env.number("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", 128)
            max_ms["masked"] = capacity * self.layout.ep * top_k // slots + 1
            mode = "low_latency" if a2a == "pplx" else "auto" if a2a == "deepep_v2" else self.flags.deepep_mode
            max_ms.pop({"normal": "masked", "low_latency": "contiguous"}.get(mode, ""), None)
        elif (layout := self.env.choice("SGLANG_DEEPGEMM_STANDARD_LAYOUT", "auto", "masked", "compact")) != "auto":
            del max_ms["masked" if layout == "compact" else "contiguous"]

        for precision in quantization.expert_precisions(experts):
            chosen = runner == "deep_gemm" or (runner == "auto" and a2a in _CHOOSE_DEEP_GEMM and precision != "bf16")
            if not chosen or (precision != "bf16" and quantization.method != "fp8"):
                why = "need --moe-runner-backend deep_gemm or DeepEP" if not chosen else "are compressed-tensors"
                self.found.elsewhere.append(f"the routed experts: they {why}")
            elif precision != "bf16" and (quantization.block != 128 or (precision == "fp4" and self.gpu.hopper)):
                self.found.not_covered.append("the routed experts: FP4 on Hopper, or 32-wide blocks")
            else:
                self._grouped_calls(precision, weights, groups, max_ms, fitted=self.gpu.blackwell and a2a in LOCAL)

    def _grouped_calls(
        self, precision: str, weights: dict[str, tuple[int, int]], groups: int, max_ms: dict[str, int], fitted: bool
    ) -> None:
        for layout, max_m in max_ms.items():
            for layer, (n, k) in weights.items():
                # The sweep calls FP4 experts as if they were FP8.
                for called in (precision, "fp8") if precision == "fp4" else (precision,):
                    kind = sharding.grouped_kind(called, layout)
                    shape = Shape(kind, n, k, groups, fitted=fitted and layout == "contiguous")
                    self.found.add(layer, shape, max_m if called == precision else 1, True, "experts")

    def _latent_gemms(self) -> None:
        latent, quantization = self.model.layers.latent, self.model.quantization
        if (
            latent
            and self.gpu.hopper
            and quantization.block == 128
            and self.env.switch("SGLANG_USE_DEEPGEMM_BMM", False)
        ):
            heads = latent.heads // self.layout.attn_tp
            for name, n, k in (("w_kc", latent.kv_rank, latent.nope_dim), ("w_vc", latent.v_dim, latent.kv_rank)):
                self.found.add(f"self_attn.{name}", Shape("mla_bmm", n, k, heads), self.layout.tokens, True)

    def _router(self) -> None:
        experts = self.model.layers.experts
        if experts and self.env.get("SGLANG_OPT_BF16_FP32_GEMM_ALGO") == "deep_gemm":
            if self.family in (*DEEPSEEK, "deepseek_v4"):
                shape = Shape("bf16_normal", experts.count, self.model.layers.hidden)
                self.found.add("mlp.gate", shape, self.layout.gathered, True)
            if self.family == "deepseek_v4":
                self.found.not_covered.append("the KV compressor's BF16 GEMMs; record them")

    def _indexer(self) -> None:
        indexer = self.model.layers.indexer
        if indexer is None:
            return
        heads, dim, layer = max(32, indexer.heads), indexer.head_dim, "self_attn.indexer"
        style = "bounded" if self.family == "deepseek_v4" else ""
        self.found.add(layer, Shape("logits", heads, dim, style=style), self.layout.tokens)
        # Hopper verifies each speculative token as a request of its own; Blackwell takes them together too.
        for together in sorted({1, self.layout.draft_tokens if self.gpu.blackwell else 1}):
            rows = self.layout.requests * self.layout.draft_tokens // together
            for kind in ("paged_logits", "paged_metadata"):
                self.found.add(layer, Shape(kind, heads, dim, together, page=64), rows)
        if self.flags.pp > 1:
            self.found.again_with_sms(self.gpu.num_sms - 1, "--pp", lambda call: call.shape.kind == "logits")
        if self.family != "deepseek_v4" and (
            not indexer.rope_interleaved or self.env.switch("SGLANG_DISABLE_DSA_INDEXER_FUSION", False)
        ):
            # Under graph capture the queries and keys are made side by side.
            half = min(-(-(self.gpu.num_sms // 2) // 8) * 8, self.gpu.num_sms)
            self.found.again_with_sms(half, "the indexer", lambda call: call.layer.endswith("indexer.wq_b"))

    def _overlap(self) -> None:
        total, blackwell = self.gpu.num_sms, self.gpu.blackwell
        if self.flags.two_batch:
            # DeepEP takes 20 SMs; SGLang 1.0 gives it 64 on a single Blackwell host.
            usual = (20, 64) if blackwell and self.flags.nodes == 1 else (20,)
            dispatch = (self.flags.deepep_config or {}).get("normal_dispatch")

            def in_prefill(call: GemmCall) -> bool:
                return call.role != "mlp" and not call.shape.kind.endswith(("masked", "paged_logits", "paged_metadata"))

            for taken in sorted({count_in(dispatch, "num_sms", count, "--deepep-config") for count in usual}):
                self.found.again_with_sms(total - taken, "two-batch overlap", in_prefill)
        if self.flags.single_batch:
            taken = self.env.number("SGLANG_DEEPEP_LL_COMBINE_SEND_NUM_SMS", 32 if blackwell else 3)

            def beside_combine(call: GemmCall) -> bool:
                return (
                    call.role == "shared" if blackwell else call.shape.kind == "masked" and call.layer.endswith("down")
                )

            self.found.again_with_sms(total - taken, "single-batch overlap", beside_combine)
            if not blackwell:
                self.found.not_covered.append(
                    "single-batch overlap's signalling masked GEMM, which no sgl-deep-gemm up to 0.2.5 has"
                )
