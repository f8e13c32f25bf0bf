"""The flags of vLLM that change DeepGEMM's calls, in all their spellings."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from dgprecompile.core.gpus import Gpu
from dgprecompile.engines.engine import before
from dgprecompile.engines.flags import Flags, flag
from dgprecompile.models.config import Config

_ALL_TO_ALL = (
    "auto naive pplx allgather_reducescatter alltoall_batched deepep_high_throughput deepep_low_latency deepep_v2 "
    "mori mori_high_throughput mori_low_latency moonep nixl_ep mooncake_ep passthrough flashinfer_all2allv "
    "flashinfer_nvlink_one_sided flashinfer_nvlink_two_sided"
)
_UNITS = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}
_NOT_PLAIN = r"mamba|linear_|ssm|hybrid|conv_|vision|audio|encoder|is_causal|--runner|--convert"
_BATCHED = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")


@dataclass(frozen=True, eq=False, repr=False)
class VllmFlags(Flags):
    memory_thresholds: ClassVar[tuple[int, ...]] = (70, 160)

    expert_parallel: bool = flag("--enable-expert-parallel -ep", False)
    pcp: int = flag("--prefill-context-parallel-size -pcp", 1)
    a2a: str | None = flag("--all2all-backend", choices=_ALL_TO_ALL)
    moe_backend: str | None = flag("--moe-backend")
    dense_backend: str | None = flag("--linear-backend")
    kernel_config: dict[str, Any] | None = flag("--kernel-config")
    eplb: dict[str, Any] | None = flag("--eplb-config")
    redundant: int = flag("--num-redundant-experts", 0, least=0)
    tokens: int | None = flag("--max-num-batched-tokens")
    requests: int | None = flag("--max-num-seqs")
    chunked: bool = flag("--enable-chunked-prefill", True)
    page: int | None = flag("--block-size")
    context: str | None = flag("--max-model-len")  # a count, or a word for the model's own
    performance_mode: str | None = flag("--performance-mode")
    dcp: int = flag("--decode-context-parallel-size -dcp", 1)
    quantization: str | None = flag("--quantization -q")
    quantization_config: dict[str, Any] | None = flag("--quantization-config")
    micro_batches: int = flag("--ubatch-size", 0, least=0)
    draft_method: str | None = flag("--spec-method")
    draft_model: str | None = flag("--spec-model")
    draft_tokens: int = flag("--spec-tokens", 0, least=0)
    dual_batch: bool = flag("--enable-dbo", False)
    speculative: dict[str, Any] | None = flag("--speculative-config -sc")
    attention: dict[str, Any] | None = flag("--attention-config -ac")
    overrides: dict[str, Any] | None = flag("--hf-overrides")

    @property
    def batched(self) -> bool:
        return self.expert_parallel and self.dp > 1 and self.a2a in _BATCHED

    @property
    def context_length(self) -> int | None:
        found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,3})?)([kKmM]?)", self.context or "")
        return round(float(found[1]) * _UNITS[found[2]]) if found else None

    @property
    def gpus(self) -> int:
        return super().gpus * self.pcp

    def most_requests(self, gpu: Gpu) -> int:
        return self.requests or self._scaled(1024 if _large(gpu) else 256)

    def chunk_size(self, gpu: Gpu) -> int:
        """`vllm serve`'s default for the tokens of one step."""
        usual = 16384 if gpu.memory_gib >= 160 else 8192 if _large(gpu) else 2048
        return self.tokens or self._scaled(256 if self.batched else usual)

    def chosen_defaults(self, gpu: Gpu, config: Config, version: str | None) -> dict[str, Any]:
        """Only for a decoder of text with ordinary attention. Other models have defaults of their own."""
        chosen = super().chosen_defaults(gpu, config, version)
        is_decoder = str(config.get("architectures")).endswith("ForCausalLM']")
        if not is_decoder or config.text or re.search(_NOT_PLAIN, " ".join([*config.data, *self.ignored])):
            return chosen
        chosen |= {"--enable-chunked-prefill": True, "--enable-prefix-caching": True}
        if self.batched or not self.chunked or (gpu.memory_gib >= 160 and before(version, 0, 35)):
            return chosen
        usual = replace(self, tokens=None, requests=None)
        context = self.context_length or config.get("max_position_embeddings")
        if type(context) is int and self.most_requests(gpu) * context >= usual.chunk_size(gpu):
            chosen["--max-num-batched-tokens"] = usual.chunk_size(gpu)
        if usual.most_requests(gpu) <= min(self.chunk_size(gpu), usual.chunk_size(gpu)):
            chosen["--max-num-seqs"] = usual.most_requests(gpu)
        return chosen

    def _scaled(self, default: int) -> int:
        return default * (2 if self.performance_mode == "throughput" else 1)


def _large(gpu: Gpu) -> bool:
    """Whether vLLM uses its defaults for large GPUs. It exempts the A100 by name, and the GB10."""
    return gpu.memory_gib >= 70 and "A100" not in gpu.cuda_name and (gpu.major, gpu.minor) != (12, 1)
