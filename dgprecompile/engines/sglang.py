"""SGLang 0.5.x and 1.0: how its flags shard a model, and which products go to DeepGEMM."""

from __future__ import annotations

import os

from dgprecompile._warmup import Shape
from dgprecompile.engines import sharding
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.needs import Model, Need, Needs, number, setting, switch
from dgprecompile.errors import InputError
from dgprecompile.gpus import Gpu
from dgprecompile.models.layers import Experts

_DEEPSEEK = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa")
_QWEN = ("qwen3_moe", "qwen3_next", "qwen3_5")
_LOCAL = ("none", "ascend_tp", "customized")  # these do not spread the experts over all ranks
_DEEPEP_LIKE = ("deepep", "deepep_v2", "mooncake", "mori", "pplx")
_CHOOSE_DEEP_GEMM = ("deepep", "deepep_v2", "mooncake", "nixl", "pplx")
_NEVER_FUSING = ("flashinfer_trtllm", "flashinfer_cutedsl", "experimental_sgl_trtllm", "lora_")
_MOST_REQUESTS = 4096  # the most that SGLang chooses by itself


def _attention_dp(flags: Flags) -> int:
    return int(flags.get("attn_dp", flags.get("dp", 1) if flags.get("dp_attention") else 1))


def _whole_chunk(flags: Flags, gpu: Gpu) -> int:
    defaults = ((20, 2048), (60, 4096), (160, 8192))
    return int(flags.get("chunk", next((chunk for gib, chunk in defaults if gpu.memory_gib < gib), 16384)))


def chunk_size(flags: Flags, gpu: Gpu) -> int:
    """What SGLang's M-lists go by: data-parallel attention divides it."""
    return _whole_chunk(flags, gpu) // _attention_dp(flags)


def needs(model: Model, flags: Flags, gpu: Gpu) -> Needs:
    return _Deployment(model, flags, gpu).plan()


class _Deployment:
    def __init__(self, model: Model, flags: Flags, gpu: Gpu) -> None:
        self.model, self.flags, self.gpu = model, flags, gpu
        self.family = model.layers.family
        self.needs = Needs(gpu, not_covered=list(model.layers.not_covered))
        self.tp: int = flags.get("tp", 1)
        self.attn_dp = _attention_dp(flags)
        remedy = "Make --tp a multiple of the data- and context-parallel sizes."
        self.attn_tp = sharding.divide(self.tp, self.attn_dp * flags.get("attn_cp", 1), "--tp", remedy)
        self.a2a: str = flags.get("a2a", "deepep" if flags.get("deepep_moe") else "none")
        self.ep: int = flags.get("ep", 1) if self.a2a in _LOCAL else self.tp
        remedy = "Make --tp a multiple of --ep times --moe-dp-size."
        self.moe_tp = sharding.divide(self.tp, self.ep * flags.get("moe_dp", 1), "--tp", remedy)
        if flags.get("dense_tp", 1) not in (1, self.tp):
            raise InputError(f"--moe-dense-tp-size is {flags.get('dense_tp')}; SGLang takes only 1, or --tp.")
        if flags.get("two_batch") and self.a2a == "none" and self.attn_dp == 1:
            raise InputError("SGLang refuses --enable-two-batch-overlap without --moe-a2a-backend. Add one.")
        sharding.check_pipeline(model, flags.get("pp", 1))

        self.draft_tokens = (
            flags.get("draft_tokens", flags.get("draft_steps", 3) + 1) if flags.get("speculative") else 1
        )
        self.requests = -(-flags.get("requests") // self.attn_dp) if flags.get("requests") else _MOST_REQUESTS
        prefill = chunk_size(flags, gpu)
        if prefill < 1:  # without chunks, a whole prompt is one batch
            context = flags.get("context") or model.config.size("max_position_embeddings", 1, most=1 << 31)
            prefill = max(context, flags.get("max_prefill", 16384))
        # Layers that stay sharded over all ranks see the tokens of every attention replica.
        self.tokens = max(prefill, self.requests * self.draft_tokens if flags.get("requests") else 1)
        self.gathered = self.tokens * self.attn_dp

    def plan(self) -> Needs:
        experts = self.model.layers.experts
        fused = experts is not None and self._fuses_shared_expert(experts)
        self._linears(fused)
        if experts:
            self._experts(experts, fused, self.a2a, self.flags.get("runner", "auto"))
            if self.flags.get("speculative") and (self.flags.get("draft_a2a") or self.flags.get("draft_runner")):
                runner = self.flags.get("draft_runner", self.flags.get("runner", "auto"))
                self._experts(experts, fused, self.flags.get("draft_a2a", self.a2a), runner)
        self._latent_products()
        self._router()
        self._indexer()
        einsum = switch("SGLANG_OPT_FP8_WO_A_GEMM", self.gpu.major == 10)
        prenorm = switch("SGLANG_OPT_DEEPGEMM_HC_PRENORM", True)
        sharding.add_v4_products(self.needs, self.model, self.attn_tp, self.gathered, einsum, prenorm, "")
        self._overlap()
        if self.flags.get("deterministic"):
            self.needs.not_covered.append("the BF16 products of --enable-deterministic-inference; record them")
        if self.flags.get("draft_model"):
            self.needs.not_covered.append("a separate draft model; bake it too, as a model of its own")
        if not switch("SGLANG_ENABLE_JIT_DEEPGEMM", True):
            return Needs(self.gpu, elsewhere=["every product: SGLANG_ENABLE_JIT_DEEPGEMM is off"])
        return self.needs

    def _fuses_shared_expert(self, experts: Experts) -> bool:
        """A fused shared expert is one more group of the routed experts, and makes no dense call."""
        flags, quantization = self.flags, self.model.quantization
        runner = flags.get("runner", "auto")
        if runner == "auto" and self.a2a == "none" and self.gpu.major == 10 and self.family in (*_DEEPSEEK, *_QWEN):
            runner = "flashinfer_trtllm"
        shared = [linear for linear in self.model.layers.linears if linear.role == "shared"]
        if experts.shared_width != experts.width or (quantization.block and not all(map(quantization.covers, shared))):
            return False
        waterfill = flags.get("waterfill") and self.a2a in ("deepep", "megamoe")
        if not waterfill and (
            flags.get("no_fusion") or runner.startswith(_NEVER_FUSING) or self.a2a.startswith("flashinfer")
        ):
            return False
        if (waterfill or flags.get("force_fusion")) and self.family in (*_DEEPSEEK, "deepseek_v4"):
            return self.family != "deepseek_v4" or self.ep == 1 or self.a2a not in _LOCAL
        if self.family == "qwen3_next":
            return self.a2a in _LOCAL or self.a2a == "nixl"
        plain = self.ep == 1 and self.a2a not in _DEEPEP_LIKE
        if self.family in ("deepseek_v3", "glm_moe_dsa"):
            return plain and experts.count == 256 and not (flags.get("two_batch") or flags.get("single_batch"))
        return plain and self.family == "glm4_moe"

    def _shared_expert_ranks(self) -> int:
        if self.family in _QWEN:
            whole = self.a2a not in (*_LOCAL, "mooncake", "nixl", "pplx")
        elif self.family == "glm4_moe":
            whole = self.a2a not in (*_LOCAL, "deepep_v2", "megamoe", "pplx")
        else:
            whole = self.a2a not in _LOCAL or switch("SGLANG_SHARED_EXPERT_TP1", False)
        return 1 if whole else self.tp

    def _linears(self, fused: bool) -> None:
        layers, backend = self.model.layers, self.flags.get("dense_backend", "auto")
        whole_mlp = self.flags.get("dense_tp") == 1 and self.family in (*_DEEPSEEK, "glm4_moe")
        ranks = {
            "attention": self.tp if self.family == "llama" else self.attn_tp,
            "mlp": 1 if whole_mlp else self.tp,
            "shared": self._shared_expert_ranks(),
        }
        local = {"attention": self.family != "llama", "mlp": whole_mlp, "shared": self.a2a not in _LOCAL}
        merged_keys = (
            layers.indexer
            and layers.indexer.rope_interleaved
            and not switch("SGLANG_DISABLE_DSA_INDEXER_FUSION", False)
        )
        for linear in (*layers.linears, *(layers.draft_linears if self.flags.get("speculative") else ())):
            if (linear.role == "shared" and fused) or (linear.name == "wk" and merged_keys):
                continue
            reach = self.tokens if local[linear.role] else self.gathered
            if linear.name == "kv_b_proj":  # it also expands the cached prefix
                reach = max(reach, number("SGLANG_MAX_KV_CHUNK_CAPACITY", 128 * 1024))
            sharding.add_linear(self.needs, self.model, linear, ranks[linear.role], reach, swept=True)

        reason = None
        if backend not in ("auto", "deep_gemm"):
            reason = f"--fp8-gemm-backend is {backend}"
        elif not self.model.computes_in_bf16(self.flags.get("dtype", "auto")):
            reason = "the model does not compute in bfloat16"
        elif self.model.quantization.block == 32 and self.gpu.major == 10 and backend == "auto":
            reason = "on Blackwell, 32-wide blocks need --fp8-gemm-backend deep_gemm"
        if reason and self.needs.calls:
            self.needs.calls.clear()
            self.needs.elsewhere.append(f"the dense products: {reason}")

    def _experts(self, experts: Experts, fused: bool, a2a: str, runner: str) -> None:
        if self.tp > experts.count:
            raise InputError(f"--tp {self.tp} is more than the model's {experts.count} experts. Choose a smaller one.")
        slots = experts.count + self.flags.get("redundant", 0)
        remedy = "Change --ep, or add --ep-num-redundant-experts."
        groups = sharding.divide(slots, self.ep, "the experts, redundant ones included", remedy) + fused
        quantization = self.model.quantization
        cuts_block = quantization.block and experts.width % (self.moe_tp * quantization.block)
        if cuts_block and runner == "deep_gemm" and self.gpu.major == 10:
            self.needs.not_covered.append("experts split inside a block, which only SGLang 1.0 accepts")
            return
        weights = sharding.expert_weights(self.model, experts, self.moe_tp, "Add --ep, or choose a smaller --tp.")
        if "megamoe" in a2a:
            self.needs.not_covered.append("the MegaMoE kernel")
            return

        top_k, tokens = experts.top_k + fused, self.gathered
        reaches = {
            "contiguous": sharding.contiguous_reach(tokens, top_k, groups),
            "masked": -(-tokens * top_k // slots),
        }
        if a2a not in _LOCAL and a2a != "flashinfer":
            capacity = number("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", 128)
            reaches["masked"] = capacity * self.ep * top_k // slots + 1
            mode = "low_latency" if a2a == "pplx" else "auto" if a2a == "deepep_v2" else self.flags.get("deepep_mode")
            reaches.pop({"normal": "masked", "low_latency": "contiguous"}.get(mode, ""), None)
        elif (layout := _standard_layout()) != "auto":
            del reaches["masked" if layout == "compact" else "contiguous"]

        for precision in quantization.expert_precisions(experts):
            chosen = runner == "deep_gemm" or (runner == "auto" and a2a in _CHOOSE_DEEP_GEMM and precision != "bf16")
            if not chosen or (precision != "bf16" and quantization.method != "fp8"):
                why = "need --moe-runner-backend deep_gemm or DeepEP" if not chosen else "are compressed-tensors"
                self.needs.elsewhere.append(f"the routed experts: they {why}")
            elif precision != "bf16" and (quantization.block != 128 or (precision == "fp4" and self.gpu.major == 9)):
                self.needs.not_covered.append("the routed experts: FP4 on Hopper, or 32-wide blocks")
            else:
                self._grouped_calls(precision, weights, groups, reaches, fitted=self.gpu.major == 10 and a2a in _LOCAL)

    def _grouped_calls(
        self, precision: str, weights: dict[str, tuple[int, int]], groups: int, reaches: dict[str, int], fitted: bool
    ) -> None:
        for layout, reach in reaches.items():
            for layer, (n, k) in weights.items():
                # The sweep calls FP4 experts as if they were FP8.
                for called in (precision, "fp8") if precision == "fp4" else (precision,):
                    kind = sharding.grouped_kind(called, layout)
                    shape = Shape(kind, n, k, groups, fitted=fitted and layout == "contiguous")
                    self.needs.calls.append(Need(layer, shape, reach if called == precision else 1, True, "experts"))

    def _latent_products(self) -> None:
        latent, quantization = self.model.layers.latent, self.model.quantization
        if latent and self.gpu.major == 9 and quantization.block == 128 and switch("SGLANG_USE_DEEPGEMM_BMM", False):
            heads = latent.heads // self.attn_tp
            for name, n, k in (("w_kc", latent.kv_rank, latent.nope_dim), ("w_vc", latent.v_dim, latent.kv_rank)):
                self.needs.calls.append(Need(f"self_attn.{name}", Shape("mla_bmm", n, k, heads), self.tokens, True))

    def _router(self) -> None:
        experts = self.model.layers.experts
        if experts and os.environ.get("SGLANG_OPT_BF16_FP32_GEMM_ALGO") == "deep_gemm":
            if self.family in (*_DEEPSEEK, "deepseek_v4"):
                shape = Shape("bf16_normal", experts.count, self.model.layers.hidden)
                self.needs.calls.append(Need("mlp.gate", shape, self.gathered, True))
            if self.family == "deepseek_v4":
                self.needs.not_covered.append("the KV compressor's BF16 products; record them")

    def _indexer(self) -> None:
        indexer = self.model.layers.indexer
        if indexer is None:
            return
        heads, dim, layer = max(32, indexer.heads), indexer.head_dim, "self_attn.indexer"
        self.needs.calls.append(Need(layer, Shape("logits", heads, dim), self.tokens))
        # Hopper verifies each speculative token as a request of its own; Blackwell takes them together too.
        for together in sorted({1, self.draft_tokens if self.gpu.major == 10 else 1}):
            rows = self.requests * self.draft_tokens // together
            for kind in ("paged_logits", "paged_metadata"):
                self.needs.calls.append(Need(layer, Shape(kind, heads, dim, together, page=64), rows))
        if self.flags.get("pp", 1) > 1:
            self.needs.again_with_sms(self.gpu.num_sms - 1, "--pp", lambda need: need.shape.kind == "logits")
        if self.family != "deepseek_v4" and (
            not indexer.rope_interleaved or switch("SGLANG_DISABLE_DSA_INDEXER_FUSION", False)
        ):
            # Under graph capture the queries and keys are made side by side.
            half = min(-(-(self.gpu.num_sms // 2) // 8) * 8, self.gpu.num_sms)
            self.needs.again_with_sms(half, "the indexer", lambda need: need.layer.endswith("indexer.wq_b"))

    def _overlap(self) -> None:
        total, blackwell = self.gpu.num_sms, self.gpu.major == 10
        if self.flags.get("two_batch"):
            # DeepEP takes 20 SMs; SGLang 1.0 gives it 64 on a single Blackwell host.
            usual = (20, 64) if blackwell and self.flags.get("nodes", 1) == 1 else (20,)
            dispatch = self.flags.get("deepep_config", {}).get("normal_dispatch")

            def in_prefill(need: Need) -> bool:
                return need.role != "mlp" and not need.shape.kind.endswith(("masked", "paged_logits", "paged_metadata"))

            for taken in sorted({setting(dispatch, "num_sms", count, "--deepep-config") for count in usual}):
                self.needs.again_with_sms(total - taken, "two-batch overlap", in_prefill)
        if self.flags.get("single_batch"):
            taken = number("SGLANG_DEEPEP_LL_COMBINE_SEND_NUM_SMS", 32 if blackwell else 3)

            def beside_combine(need: Need) -> bool:
                return (
                    need.role == "shared" if blackwell else need.shape.kind == "masked" and need.layer.endswith("down")
                )

            self.needs.again_with_sms(total - taken, "single-batch overlap", beside_combine)
            if not blackwell:
                self.needs.not_covered.append(
                    "single-batch overlap's signalling masked product, which no sgl-deep-gemm up to 0.2.5 has"
                )


def _standard_layout() -> str:
    layout = os.environ.get("SGLANG_DEEPGEMM_STANDARD_LAYOUT", "").lower() or "auto"
    if layout not in ("auto", "masked", "compact"):
        raise InputError(f"SGLANG_DEEPGEMM_STANDARD_LAYOUT is {layout!r}; expected auto, masked or compact.")
    return layout
