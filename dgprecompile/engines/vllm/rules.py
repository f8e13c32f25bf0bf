"""vLLM 0.35 and 0.36: how their flags shard a model, and which GEMMs go to DeepGEMM."""

import json
import logging
import re
from dataclasses import replace
from typing import Any

from dgprecompile.core.calls import CallSet
from dgprecompile.core.warmup import Shape
from dgprecompile.engines import sharding
from dgprecompile.engines.engine import Deployment, before
from dgprecompile.engines.flags import count_in
from dgprecompile.engines.vllm.flags import VllmFlags
from dgprecompile.models.blocks import single
from dgprecompile.models.layers import Experts
from dgprecompile.models.model import Model

log = logging.getLogger(__name__)

_NO_SEQUENCE_PARALLEL = ("alltoall_batched", "moonep", "flashinfer_all2allv", "flashinfer_nvlink_two_sided")
_PREFIX_WORKSPACE = 64 * 1024
_FINEST_BLOCK = 32
# Any other backend has no kernel for block FP8, or one that calls DeepGEMM, and so leaves the choice as it was.
_OWN_BLOCK_GEMM = ("b12x", "cutlass", "humming", "marlin", "torch", "triton")
_ALWAYS_CALLED = ("logits", "paged_logits", "paged_metadata", "einsum", "prenorm")  # whatever the master switch says


def calls_of(deployment: Deployment[VllmFlags]) -> CallSet:
    if deployment.flags.dp == 1:  # a batch job that starts its own replicas says so through a variable
        replicas = max(1, deployment.variables.number("VLLM_DP_SIZE", 1))
        deployment = replace(deployment, flags=replace(deployment.flags, dp=replicas))
    return _Rules(deployment).calls()


def _count(values: dict[str, Any] | None, name: str, default: int, spelling: str) -> int:
    """A count within a flag's JSON value. vLLM takes "32" and 32.0 for 32."""
    value = (values or {}).get(name)
    if isinstance(value, str | float) and (whole := re.fullmatch(r"\+?([0-9]{1,9})(\.0*)?", str(value).strip())):
        value = int(whole[1])
    return count_in({name: value}, name, default, spelling)


def _as_loaded(model: Model, flags: VllmFlags) -> Model:
    if "fp8_per_block" in f"{flags.quantization} {json.dumps(flags.quantization_config)}":
        return model._replace(quantization=model.quantization.in_blocks_at_load())
    return model._replace(quantization=model.quantization.or_as_asked(flags.quantization))


class _Rules:
    def __init__(self, deployment: Deployment[VllmFlags]) -> None:
        model, flags, gpu = _as_loaded(deployment.model, deployment.flags), deployment.flags, deployment.gpu
        self.model, self.flags, self.gpu, self.env = model, flags, gpu, deployment.variables
        self.older = before(deployment.version, 0, 27)
        self.family = model.layers.family
        self.found = CallSet(gpu, not_covered=model.not_covered())
        self.tp = flags.tp
        self.replicas = flags.dp * flags.pcp
        self.a2a, self.batched = flags.a2a, flags.batched
        if self.env.get("VLLM_ALL2ALL_BACKEND", flags.a2a) != flags.a2a:
            log.warning("vLLM does not read VLLM_ALL2ALL_BACKEND, so it is ignored; pass --all2all-backend instead")
        self.drafts = _count(flags.speculative, "num_speculative_tokens", flags.draft_tokens, "--speculative-config")
        self.tokens = self._step_tokens()
        sharding.check_pipeline(model, flags.pp)

    def _step_tokens(self) -> int:
        flags, tokens = self.flags, self.flags.chunk_size(self.gpu)
        if flags.tokens:
            return tokens
        context = flags.context_length
        if not flags.chunked:
            tokens = max(tokens, context or self.model.config.size("max_position_embeddings", 1, most=1 << 31))
        return min(tokens, flags.most_requests(self.gpu) * context) if context else tokens

    def calls(self) -> CallSet:
        flags = self.flags
        self._linears()
        if experts := self.model.layers.experts:
            self._experts(experts)
        sharding.add_einsum(self.found, self.model, self.tp, self.tokens, used=True)
        switched_on = self.env.switch("VLLM_USE_DEEP_GEMM", True)
        if switched_on:
            sharding.add_prenorm(self.found, self.model, self.model.layers.hyper_streams, self.tokens, "vllm")
        # The first layer reads the embedding, before it is spread over the streams. It has no other kernel.
        sharding.add_prenorm(self.found, self.model, 1, self.tokens, "vllm")
        self._indexer()
        # DeepEP's low-latency kernels take no SMs from the GEMMs.
        if (flags.dual_batch or flags.micro_batches > 1) and not self.batched:
            left = self.gpu.num_sms - self.env.number("VLLM_DBO_COMM_SMS", 20)
            self.found.again_with_sms(left, "dual-batch overlap", lambda call: True)
        if flags.dcp > 1 and self.model.layers.latent:
            self.found.not_covered.append("a query projection that decode context parallelism replicates")
        if not switched_on:
            self.found.switch_off("VLLM_USE_DEEP_GEMM", _ALWAYS_CALLED)
        return self.found

    def _backend(self, given: str | None, key: str) -> str:
        chosen = given or (self.flags.kernel_config or {}).get(key) or "auto"
        return str(chosen).lower().replace("-", "_")

    def _dense_backend(self) -> str:
        config = self.flags.kernel_config or {}
        by_scheme = config.get("linear_backend_per_quant")
        own = by_scheme.get("fp8_block_w8a8") if isinstance(by_scheme, dict) else None
        given = own or config.get("linear_backend_per_quant.fp8_block_w8a8") or self.flags.dense_backend
        return self._backend(given, "linear_backend")

    def _off_by_default(self) -> bool:
        return self.family == "qwen3_5" and not self.gpu.hopper and not self.env.switch("VLLM_USE_DEEP_GEMM", False)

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
        drafting = self.flags.speculative or self.flags.draft_method or self.drafts
        linears = [*layers.linears, *(layers.draft_linears if drafting else ())]
        if experts and self.family == "qwen3_moe":  # its router is quantized too, unless the config leaves it out
            linears.append(single("mlp.gate", experts.count, layers.hidden, None, experts.layers))
        for linear in linears:
            if linear.name != "wk":  # always bf16
                max_m = max(self.tokens, _PREFIX_WORKSPACE) if linear.name == "kv_b_proj" else self.tokens
                sharding.add_linear(self.found, self.model, linear, ranks[linear.role], max_m, swept=False)

        sharding.explain_no_linears(self.found, self.model)
        backend, reason = self._dense_backend(), None
        if backend in _OWN_BLOCK_GEMM:
            reason = f"--linear-backend is {backend}"
        elif not self.model.computes_in_bf16(self.flags.dtype):
            reason = "the model does not compute in bfloat16"
        elif block == 32:
            reason = "vLLM does not give DeepGEMM 32-wide blocks"
        elif backend != "deep_gemm" and self._off_by_default():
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
        # The backends that come before it do not run on capability 12, nor with DeepEP on Blackwell.
        unopposed = self.gpu.major == 12 or (dispatched and self.a2a == "deepep_high_throughput" and self.gpu.blackwell)
        return asked or self.batched or unopposed

    def _expert_width(self, experts: Experts, ranks: int) -> int:
        """An expert's width on one rank.

        Where a split cuts a block, vLLM pads for a backend that was named, or else gives Triton finer blocks.
        """
        quantization, remedy = self.model.quantization, "Add --enable-expert-parallel."
        if quantization.method not in ("fp8", "online") or quantization.block != 128 or experts.fp4:
            return sharding.expert_width(self.model, experts, ranks, remedy, quantization.block)
        if quantization.method == "fp8" and self._backend(self.flags.moe_backend, "moe_backend") == "auto":
            return sharding.expert_width(self.model, experts, ranks, remedy, _FINEST_BLOCK)
        return -(-sharding.expert_width(self.model, experts, ranks, remedy, 1) // 128) * 128

    def _experts(self, experts: Experts) -> None:
        ranks = self.tp * self.replicas
        ep = ranks if self.flags.expert_parallel else 1
        slots = experts.count + _count(self.flags.eplb, "num_redundant_experts", self.flags.redundant, "--eplb-config")
        width = self._expert_width(experts, ranks // ep)
        weights = sharding.expert_weights(self.model, experts, width)
        if "mega_moe" in self._backend(self.flags.moe_backend, "moe_backend"):
            self.found.not_covered.append("the MegaMoE kernel")
            return
        for precision in self.model.quantization.expert_precisions(experts):
            if precision == "other" and "deep_gemm" in self._backend(self.flags.moe_backend, "moe_backend"):
                description = self.model.quantization.description
                self.found.not_covered.append(f"the routed experts of a model that is {description}")
            elif (
                precision in ("bf16", "other")
                or self.model.quantization.block != 128
                or not self._uses_deep_gemm(precision)
            ):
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
                sharding.grouped_kind(precision, "contiguous"), n, k, groups, psum=psum, fitted=not self.gpu.hopper
            )
            self.found.add(layer, shape, max_m, role="experts")

    def _indexer(self) -> None:
        indexer = self.model.layers.indexer
        if indexer is None:
            return
        options = self.flags.attention or {}
        if "fp4" in str(options.get("indexer_kv_dtype")) or str(options.get("use_fp4_indexer_cache")) in ("True", "1"):
            self.found.not_covered.append("the FP4 indexer's kernels")
        dtype = options.get("indexer_logits_dtype", "auto")
        bf16 = dtype == "bfloat16" or (dtype == "auto" and self.gpu.blackwell and self.family != "glm_moe_dsa")
        style, layer = "vllm-older" if self.older else "vllm-bf16" if bf16 else "vllm", "self_attn.indexer"
        self.found.add(layer, Shape("logits", indexer.heads, indexer.head_dim, style=style), self.tokens)
        together, requests = 1 + self.drafts, self.flags.most_requests(self.gpu)
        page = 32 if self.flags.page == 32 and self.gpu.major != 12 else 64
        # The tokens of a request that a kernel takes together. Any other count goes token by token.
        native: tuple[int, ...] = (1, 2, 4) if self.gpu.hopper else (1,) if self.gpu.blackwell else (1, 2)
        if self.older:
            native = tuple(range(1, together + 1)) if self.gpu.blackwell else (1, 2)
        for tokens in [count for count in native if count <= together]:
            rows = min(self.tokens, requests * (together if tokens == 1 else 1))
            for kind in ("paged_logits", "paged_metadata"):
                shape = Shape(kind, indexer.heads, indexer.head_dim, tokens, page=page, style=style)
                self.found.add(layer, shape, rows)
