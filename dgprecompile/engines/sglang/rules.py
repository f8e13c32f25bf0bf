"""SGLang 0.5.x and 1.0: how its flags shard a model, and which GEMMs go to DeepGEMM."""

from collections.abc import Iterator
from dataclasses import replace

from dgprecompile.core.calls import CallSet, GemmCall
from dgprecompile.core.warmup import Shape
from dgprecompile.engines import sharding
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flags import count_in
from dgprecompile.engines.sglang import as_read
from dgprecompile.engines.sglang.experts import Mixture, add_experts, mixtures, shared_expert_ranks
from dgprecompile.engines.sglang.flags import SglangFlags
from dgprecompile.engines.sglang.layout import DEEPSEEK, LOCAL, Layout, layouts
from dgprecompile.models.layers import Linear
from dgprecompile.models.quantization import BLOCK_FP8

_SLICED_IN_DECODE = ("self_attn.q_b_proj", "self_attn.o_proj", "self_attn.wq_b", "self_attn.wo_b")
_ALWAYS_CALLED = ("logits", "paged_logits", "paged_metadata", "prenorm")  # whatever the master switch says
_DEEPEP_SMS = 20  # SGLang 1.0 gives it more on a single B200 host, but not under two-batch overlap
_MOST_SCHEDULED_ROWS = 11673  # above this, DeepSeek-V4's schedule is always SGLang's own kernel


def calls_of(deployment: Deployment[SglangFlags]) -> CallSet:
    model = deployment.model
    deployment = replace(
        deployment,
        model=model._replace(quantization=model.quantization.or_as_asked(deployment.flags.quantization)),
        variables=as_read(deployment.variables, deployment.version),
    )
    found, *others = (_Rules(deployment, layout).calls() for layout in layouts(deployment))
    for other in others:
        found.calls += other.calls
    return found


class _Rules:
    def __init__(self, deployment: Deployment[SglangFlags], layout: Layout) -> None:
        model, flags, gpu = deployment.model, deployment.flags, deployment.gpu
        self.model, self.flags, self.gpu, self.env = model, flags, gpu, deployment.variables
        self.deployment, self.family, self.layout = deployment, model.layers.family, layout
        self.found = CallSet(gpu, not_covered=model.not_covered())
        self.sm120 = gpu.major == 12
        # With --enable-cp-decode-attn-tp, decode splits the heads over the context-parallel ranks too.
        self.head_splits = sorted({layout.attn_tp, layout.attn_tp * (layout.attn_cp if flags.cp_decode_tp else 1)})

    def calls(self) -> CallSet:
        sparse = mixtures(self.deployment, self.layout)
        self._dense_gemms(sparse)
        for mixture in sparse:
            add_experts(self.found, self.deployment, self.layout, mixture)
        self._latent_gemms()
        self._router()
        self._indexer()
        einsum = self.env.switch("SGLANG_OPT_FP8_WO_A_GEMM", self.gpu.blackwell)
        for ranks in self.head_splits:
            sharding.add_einsum(self.found, self.model, ranks, self.layout.gathered, einsum)
        if self.env.switch("SGLANG_OPT_DEEPGEMM_HC_PRENORM", not self.sm120):
            sharding.add_prenorm(self.found, self.model, self.model.layers.hyper_streams, self.layout.gathered)
        self._overlap()
        self._unknowns()
        if not self.env.switch("SGLANG_ENABLE_JIT_DEEPGEMM", True):
            self.found.switch_off("SGLANG_ENABLE_JIT_DEEPGEMM", _ALWAYS_CALLED)
        return self.found

    def _unknowns(self) -> None:
        flags, layers, left = self.flags, self.model.layers, self.found.not_covered
        if flags.deterministic:
            left.append("the BF16 GEMMs of --enable-deterministic-inference")
        if flags.dcp > 1 and layers.latent:
            left.append("a query projection that --dcp-size replicates")
        if flags.fp4_indexer and layers.indexer:
            left.append("the FP4 indexer's kernels")
        if layers.indexer and self.env.switch("SGLANG_DSA_INDEXER_BF16_LOGITS", False):
            left.append("the indexer's BF16 logits, which SGLANG_DSA_INDEXER_BF16_LOGITS turns on")
        if flags.speculative and flags.adaptive and layers.indexer:
            left.append("the indexer's kernels for other draft lengths of --speculative-adaptive")

    def _linears(self) -> Iterator[Linear]:
        """The linear layers that SGLang builds, but for the shared expert's."""
        layers = self.model.layers
        for linear in layers.linears:
            if linear.name == "wqkv_a" and not self.env.switch("SGLANG_OPT_FUSE_WQA_WKV", True):
                yield from (replace(linear, path=f"self_attn.{part.name}", parts=(part,)) for part in linear.parts)
            elif linear.role != "shared" and not (linear.name == "wk" and self._merges_indexer_keys()):
                yield linear
        if self.flags.speculative and self.family != "qwen3_next":  # whose draft has no quantized input layer
            yield from (replace(linear, split=None) for linear in layers.draft_linears)

    def _merges_indexer_keys(self) -> bool:
        indexer = self.model.layers.indexer
        return bool(
            indexer and indexer.rope_interleaved and not self.env.switch("SGLANG_DISABLE_DSA_INDEXER_FUSION", False)
        )

    def _dense_gemms(self, sparse: list[Mixture]) -> None:
        layout, layers = self.layout, self.model.layers
        for linear in self._linears():
            if linear.role == "mlp":
                local, splits = layout.whole_mlp, [1 if layout.whole_mlp else self.flags.tp]
            elif self.family == "llama":
                local, splits = False, [self.flags.tp]
            else:
                sliced = layers.indexer and linear.path in _SLICED_IN_DECODE
                local, splits = True, self.head_splits if sliced else [layout.attn_tp]
            max_m, model = layout.tokens if local else layout.gathered, self.model
            if linear.name == "kv_b_proj":  # it also expands the cached prefix
                max_m = max(max_m, self.env.number("SGLANG_MAX_KV_CHUNK_CAPACITY", 128 * 1024))
            if linear.name == "q_b_proj" and self.env.switch("SGLANG_NVFP4_CKPT_FP8_GEMM_IN_ATTN", False):
                model = model._replace(quantization=BLOCK_FP8)
            for ranks in splits:
                sharding.add_linear(self.found, model, linear, ranks, max_m, swept=True)

        for mixture in (mixture for mixture in sparse if not mixture.fused):
            ranks = shared_expert_ranks(self.deployment, mixture.a2a)
            max_m = layout.gathered if mixture.a2a in LOCAL else layout.tokens
            for linear in (linear for linear in layers.linears if linear.role == "shared"):
                sharding.add_linear(self.found, mixture.model, linear, ranks, max_m, swept=True)

        sharding.explain_no_linears(self.found, self.model)
        if self.found.calls and (reason := self._why_not_dense()):
            self.found.calls.clear()
            self.found.elsewhere.append(f"the dense GEMMs: {reason}")

    def _why_not_dense(self) -> str | None:
        backend = self.flags.dense_backend
        if backend not in ("auto", "deep_gemm", "flashinfer_deepgemm"):  # the last keeps only M < 32 for itself
            return f"--fp8-gemm-backend is {backend}"
        if not self.model.computes_in_bf16(self.flags.dtype):
            return "the model does not compute in bfloat16"
        if backend == "auto" and self.sm120:
            return "on this GPU they need --fp8-gemm-backend deep_gemm"
        if backend == "auto" and self.gpu.blackwell and self.model.quantization.block == 32:
            return "on Blackwell, 32-wide blocks need --fp8-gemm-backend deep_gemm"
        return None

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
                self.found.not_covered.append("the KV compressor's BF16 GEMMs")

    def _indexer(self) -> None:
        indexer, layout, v4 = self.model.layers.indexer, self.layout, self.family == "deepseek_v4"
        if indexer is None:
            return
        for name in ("SGLANG_OPT_USE_TILELANG_INDEXER", "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH") if v4 else ():
            if self.env.switch(name, self.sm120):
                self.found.elsewhere.append(f"the indexer: {name} is on")
                return
        heads, dim, layer = max(32, indexer.heads), indexer.head_dim, "self_attn.indexer"
        self.found.add(layer, Shape("logits", heads, dim, style="bounded" if v4 else ""), layout.tokens)
        # Hopper verifies each speculative token as a request of its own; Blackwell takes them together too.
        for together in sorted({1, layout.draft_tokens if self.gpu.blackwell else 1}):
            rows = layout.requests * layout.draft_tokens // together
            self.found.add(layer, Shape("paged_logits", heads, dim, together, page=64), rows)
            schedule = Shape("paged_metadata", heads, dim, together, page=64)
            if not v4:
                self.found.add(layer, schedule, rows)
            elif not self.env.switch("SGLANG_OPT_USE_JIT_INDEXER_METADATA", True):  # V4 schedules its prompts too
                self.found.add(layer, schedule, min(max(rows, layout.tokens), _MOST_SCHEDULED_ROWS))
        if self.flags.pp > 1:
            self.found.again_with_sms(self.gpu.num_sms - 1, "--pp", lambda call: call.shape.kind == "logits")
        if not v4 and not self._merges_indexer_keys():
            # Under graph capture the queries and keys are made side by side.
            half = min(-(-(self.gpu.num_sms // 2) // 8) * 8, self.gpu.num_sms)
            self.found.again_with_sms(half, "the indexer", lambda call: call.layer.endswith("indexer.wq_b"))

    def _overlap(self) -> None:
        total, blackwell = self.gpu.num_sms, not self.gpu.hopper  # SGLang counts capability 12 in
        if self.flags.two_batch:
            dispatch = (self.flags.deepep_config or {}).get("normal_dispatch")
            taken = count_in(dispatch, "num_sms", _DEEPEP_SMS, "--deepep-config")

            def in_prefill(call: GemmCall) -> bool:
                return call.role != "mlp" and not call.shape.kind.endswith(("masked", "paged_logits", "paged_metadata"))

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
