"""The flags of vLLM that change DeepGEMM's calls, in all their spellings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.variables import Variables
from dgprecompile.engines.flags import Flags, flag

_ALL_TO_ALL = (
    "auto naive pplx allgather_reducescatter alltoall_batched deepep_high_throughput deepep_low_latency deepep_v2 "
    "mori mori_high_throughput mori_low_latency moonep nixl_ep mooncake_ep passthrough flashinfer_all2allv "
    "flashinfer_nvlink_one_sided flashinfer_nvlink_two_sided"
)
_BATCHED = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")


@dataclass(frozen=True, eq=False, repr=False)
class VllmFlags(Flags):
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
    dual_batch: bool = flag("--enable-dbo", False)
    speculative: dict[str, Any] | None = flag("--speculative-config -sc")
    attention: dict[str, Any] | None = flag("--attention-config -ac")
    overrides: dict[str, Any] | None = flag("--hf-overrides")

    def all_to_all(self, variables: Variables) -> str:
        return self.a2a or variables.get("VLLM_ALL2ALL_BACKEND") or "auto"

    def batched(self, variables: Variables) -> bool:
        return self.expert_parallel and self.dp > 1 and self.all_to_all(variables) in _BATCHED

    def chunk_size(self, variables: Variables, gpu: Gpu) -> int:
        """`vllm serve`'s default for the tokens of one step."""
        usual = 16384 if gpu.memory_gib >= 160 else 8192 if gpu.memory_gib >= 70 else 2048
        return self.tokens or (256 if self.batched(variables) else usual)
