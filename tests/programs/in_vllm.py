"""Real vLLM's plugin loader, GPU worker and warm-up module, on the dry device. Usage: in_vllm MODEL"""

import json
import logging
import sys
from types import SimpleNamespace

import torch

from dgprecompile.core.imports import AfterImport
from tests.programs.in_sglang import launches


def main():
    logging.basicConfig()

    def skip_weights(module):
        module.Worker.load_model = lambda worker: None

    AfterImport(["vllm.v1.worker.gpu_worker"], skip_weights)
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm.config import ParallelConfig, SchedulerConfig
    from vllm.model_executor.kernels.linear.scaled_mm.deep_gemm import DeepGemmFp8BlockScaledMMKernel
    from vllm.model_executor.warmup import deep_gemm_warmup
    from vllm.v1.worker.gpu_worker import Worker

    # vLLM finds no platform without a driver, and would say that there is no DeepGEMM to ask.
    deep_gemm_warmup.get_mk_alignment_for_contiguous_layout = lambda: [128, 128]

    def layer(n, k):
        module, provider = torch.nn.Module(), object.__new__(DeepGemmFp8BlockScaledMMKernel)
        weight = torch.empty(n, k, dtype=torch.float8_e4m3fn, device="cuda")
        provider.get_deep_gemm_warmup_weights = lambda module: (weight, None)
        module.deep_gemm_warmup_provider, module.weight_block_size = provider, [128, 128]
        return module

    config = SimpleNamespace(
        model_config=SimpleNamespace(model=sys.argv[1], dtype=torch.bfloat16),
        parallel_config=ParallelConfig(),
        scheduler_config=SchedulerConfig.default_factory(),
    )
    target = layer(256, 768)
    Worker.load_model(SimpleNamespace(vllm_config=config, get_model=lambda: target))
    seen = {"at_launch": sorted(set(launches()))}
    deep_gemm_warmup.deepgemm_fp8_gemm_nt_warmup(target, 2048, None)
    seen["target_sweep"] = len(launches())
    deep_gemm_warmup.deepgemm_fp8_gemm_nt_warmup(layer(256, 1024), 2048, None)
    print(json.dumps({**seen, "draft_sweep": len(launches())}))


if __name__ == "__main__":
    main()
