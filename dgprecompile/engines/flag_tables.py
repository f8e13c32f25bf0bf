"""The flags of each engine that change DeepGEMM's calls, in all their spellings."""

from dgprecompile.engines.flags import Flag

_COMMON = {
    "model": Flag("--model --model-path", str),
    "revision": Flag("--revision", str),
    "config": Flag("--config", str),
    "tp": Flag("--tp --tp-size --tensor-parallel-size -tp"),
    "dp": Flag("--dp --dp-size --data-parallel-size -dp"),
    "pp": Flag("--pp --pp-size --pipeline-parallel-size -pp"),
    "dtype": Flag("--dtype", str),
}

_SGLANG_ALL_TO_ALL = (
    "none deepep deepep_v2 mooncake nixl pplx mori flashinfer megamoe flashinfer_megamoe "
    "ascend_fuseep ascend_tp customized"
)
_RUNNERS = (
    "auto deep_gemm triton triton_kernel cutlass marlin humming aiter ascend hpc_ops intel_xpu flashinfer_trtllm "
    "flashinfer_trtllm_routed flashinfer_cutlass flashinfer_cutedsl flashinfer_mxfp4 flashinfer_megamoe "
    "experimental_sgl_trtllm experimental_sgl_marlin lora_triton lora_cutedsl lora_marlin"
)
_DENSE_BACKENDS = (
    "auto deep_gemm triton cutlass aiter flashinfer_trtllm flashinfer_cutlass flashinfer_deepgemm flashinfer_cutedsl"
)

SGLANG = {
    **_COMMON,
    "ep": Flag("--ep --ep-size --expert-parallel-size"),
    "attn_dp": Flag("--attn-dp-size --attention-data-parallel-size"),
    "attn_cp": Flag("--attn-cp-size --attention-context-parallel-size"),
    "dp_attention": Flag("--enable-dp-attention", bool),
    "moe_dp": Flag("--moe-dp-size --moe-data-parallel-size"),
    "dense_tp": Flag("--moe-dense-tp-size"),
    "nodes": Flag("--nnodes"),
    "redundant": Flag("--ep-num-redundant-experts", least=0),
    "no_fusion": Flag("--disable-shared-experts-fusion", bool),
    "force_fusion": Flag("--enforce-shared-experts-fusion", bool),
    "waterfill": Flag("--enable-waterfill", bool),
    "a2a": Flag("--moe-a2a-backend", str, choices=_SGLANG_ALL_TO_ALL),
    "deepep_moe": Flag("--enable-deepep-moe", bool),
    "runner": Flag("--moe-runner-backend", str, choices=_RUNNERS),
    "deepep_mode": Flag("--deepep-mode", str, choices="auto normal low_latency"),
    "deepep_config": Flag("--deepep-config", dict),
    "dense_backend": Flag("--fp8-gemm-backend --fp8-gemm-runner-backend", str, choices=_DENSE_BACKENDS),
    "chunk": Flag("--chunked-prefill-size", least=-1),
    "max_prefill": Flag("--max-prefill-tokens"),
    "context": Flag("--context-length"),
    "requests": Flag("--max-running-requests"),
    "two_batch": Flag("--enable-two-batch-overlap", bool),
    "single_batch": Flag("--enable-single-batch-overlap", bool),
    "speculative": Flag("--speculative-algorithm", str),
    "draft_tokens": Flag("--speculative-num-draft-tokens"),
    "draft_steps": Flag("--speculative-num-steps"),
    "draft_model": Flag("--speculative-draft-model-path --speculative-draft-model", str),
    "draft_a2a": Flag("--speculative-moe-a2a-backend", str, choices=_SGLANG_ALL_TO_ALL),
    "draft_runner": Flag("--speculative-moe-runner-backend", str, choices=_RUNNERS),
    "deterministic": Flag("--enable-deterministic-inference", bool),
    "overrides": Flag("--json-model-override-args", dict),
}

_VLLM_ALL_TO_ALL = (
    "auto naive pplx allgather_reducescatter alltoall_batched deepep_high_throughput deepep_low_latency deepep_v2 "
    "mori mori_high_throughput mori_low_latency moonep nixl_ep mooncake_ep passthrough flashinfer_all2allv "
    "flashinfer_nvlink_one_sided flashinfer_nvlink_two_sided"
)

VLLM = {
    **_COMMON,
    "expert_parallel": Flag("--enable-expert-parallel -ep", bool),
    "pcp": Flag("--prefill-context-parallel-size -pcp"),
    "a2a": Flag("--all2all-backend", str, choices=_VLLM_ALL_TO_ALL),
    "moe_backend": Flag("--moe-backend", str),
    "dense_backend": Flag("--linear-backend", str),
    "kernel_config": Flag("--kernel-config", dict),
    "eplb": Flag("--eplb-config", dict),
    "redundant": Flag("--num-redundant-experts", least=0),
    "tokens": Flag("--max-num-batched-tokens"),
    "requests": Flag("--max-num-seqs"),
    "chunked": Flag("--enable-chunked-prefill", bool),
    "page": Flag("--block-size"),
    "dual_batch": Flag("--enable-dbo", bool),
    "speculative": Flag("--speculative-config -sc", dict),
    "attention": Flag("--attention-config -ac", dict),
    "overrides": Flag("--hf-overrides", dict),
}
