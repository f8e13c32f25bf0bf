"""The flags of SGLang that change DeepGEMM's calls, in all their spellings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from dgprecompile.core.gpus import Gpu
from dgprecompile.engines.flags import Flags, flag
from dgprecompile.models.config import Config

_ALL_TO_ALL = (
    "none deepep deepep_v2 mooncake nixl pplx mori flashinfer megamoe flashinfer_megamoe "
    "flashinfer_nvlink_one_sided ascend_fuseep ascend_ops ascend_tp customized"
)
_RUNNERS = (
    "auto deep_gemm triton triton_kernel cutlass marlin humming aiter ascend hpc_ops intel_xpu flashinfer_trtllm "
    "flashinfer_trtllm_routed flashinfer_cutlass flashinfer_cutedsl flashinfer_mxfp4 flashinfer_megamoe "
    "experimental_sgl_trtllm experimental_sgl_marlin lora_triton lora_cutedsl lora_marlin gluon megamoe"
)
_CP_MODES = "in-seq-split round-robin-split"
_DENSE_BACKENDS = (
    "auto deep_gemm triton cutlass aiter flashinfer_trtllm flashinfer_cutlass flashinfer_deepgemm flashinfer_cutedsl "
    "halops xpu_scaled_mm"
)


@dataclass(frozen=True, eq=False, repr=False)
class SglangFlags(Flags):
    memory_thresholds: ClassVar[tuple[int, ...]] = (20, 35, 60, 90, 160)

    ep: int = flag("--ep --ep-size --expert-parallel-size", 1)
    attn_dp: int | None = flag("--attn-dp-size --attention-data-parallel-size")
    attn_cp: int = flag("--attn-cp-size --attention-context-parallel-size", 1)
    prefill_cp: bool = flag("--enable-prefill-cp", False)
    cp_strategy: str | None = flag("--cp-strategy", choices="zigzag interleave")
    cp_decode_tp: bool = flag("--enable-cp-decode-attn-tp", False)
    old_cp: bool = flag("--enable-prefill-context-parallel", False)
    old_cp_mode: str = flag("--prefill-cp-mode", "in-seq-split", choices=_CP_MODES)
    old_sparse_cp: bool = flag("--enable-dsa-prefill-context-parallel --enable-nsa-prefill-context-parallel", False)
    old_sparse_cp_mode: str = flag(
        "--dsa-prefill-cp-mode --nsa-prefill-cp-mode", "round-robin-split", choices=_CP_MODES
    )
    dp_attention: bool = flag("--enable-dp-attention", False)
    moe_dp: int = flag("--moe-dp-size --moe-data-parallel-size", 1)
    dense_tp: int | None = flag("--moe-dense-tp-size")
    redundant: int = flag("--ep-num-redundant-experts", 0, least=0)
    no_fusion: bool = flag("--disable-shared-experts-fusion", False)
    force_fusion: bool = flag("--enforce-shared-experts-fusion", False)
    waterfill: bool = flag("--enable-waterfill", False)
    a2a: str | None = flag("--moe-a2a-backend", choices=_ALL_TO_ALL)
    deepep_moe: bool = flag("--enable-deepep-moe", False)
    runner: str = flag("--moe-runner-backend", "auto", choices=_RUNNERS)
    deepep_mode: str = flag("--deepep-mode", "auto", choices="auto normal low_latency")
    deepep_config: dict[str, Any] | None = flag("--deepep-config")
    dense_backend: str = flag("--fp8-gemm-backend --fp8-gemm-runner-backend", "auto", choices=_DENSE_BACKENDS)
    chunk: int | None = flag("--chunked-prefill-size", least=-1)
    max_prefill: int = flag("--max-prefill-tokens", 16384)
    context: int | None = flag("--context-length")
    requests: int | None = flag("--max-running-requests")
    two_batch: bool = flag("--enable-two-batch-overlap", False)
    single_batch: bool = flag("--enable-single-batch-overlap", False)
    speculative: str | None = flag("--speculative-algorithm")
    draft_tokens: int | None = flag("--speculative-num-draft-tokens")
    draft_steps: int = flag("--speculative-num-steps", 3)
    draft_top_k: int | None = flag("--speculative-eagle-topk")
    adaptive: bool = flag("--speculative-adaptive", False)
    draft_model: str | None = flag("--speculative-draft-model-path --speculative-draft-model")
    draft_revision: str | None = flag("--speculative-draft-model-revision")
    draft_quantization: str | None = flag("--speculative-draft-model-quantization")
    draft_a2a: str | None = flag("--speculative-moe-a2a-backend", choices=_ALL_TO_ALL)
    draft_runner: str | None = flag("--speculative-moe-runner-backend", choices=_RUNNERS)
    quantization: str | None = flag("--quantization")
    dcp: int = flag("--dcp-size --decode-context-parallel-size", 1)
    fp4_indexer: bool = flag("--enable-dsa-fp4-indexer", False)
    deterministic: bool = flag("--enable-deterministic-inference", False)
    overrides: dict[str, Any] | None = flag("--json-model-override-args")

    @property
    def replicas(self) -> int:
        """The number of data-parallel attention replicas."""
        return self.attn_dp or (self.dp if self.dp_attention else 1)

    @property
    def all_to_all(self) -> str:
        """The all-to-all backend that SGLang ends up with."""
        named = "megamoe" if self.runner == "megamoe" else self.a2a or ("deepep" if self.deepep_moe else "none")
        return "deepep" if self.waterfill and named != "megamoe" else named

    @property
    def prefill_strategy(self) -> str | None:
        """How context parallelism splits a prompt between ranks, whichever release's flags ask for it."""
        if not (self.prefill_cp or self.old_cp or self.old_sparse_cp):
            return None
        mode = self.old_cp_mode if self.old_cp else self.old_sparse_cp_mode
        return self.cp_strategy or ("zigzag" if mode == "in-seq-split" else "interleave")

    @property
    def gpus(self) -> int:
        """Replicas of attention are among the tensor-parallel ranks."""
        return self.tp * self.pp if self.dp_attention else super().gpus

    def chunk_size(self, gpu: Gpu) -> int:
        """The prefill chunk of one attention replica, which SGLang's warm-up sweep goes by."""
        usual = next((chunk for gib, chunk in ((20, 2048), (60, 4096), (160, 8192)) if gpu.memory_gib < gib), 16384)
        return (usual if self.chunk is None else self.chunk) // self.replicas

    def chosen_defaults(self, gpu: Gpu, config: Config, version: str | None) -> dict[str, Any]:
        chunk = replace(self, chunk=None, attn_dp=1).chunk_size(gpu)
        return {**super().chosen_defaults(gpu, config, version), "--chunked-prefill-size": chunk}
