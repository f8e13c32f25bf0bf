"""vLLM's plugin: bakes while the weights load, loads the kernels after, and replaces vLLM's sweeps.

vLLM's warm-ups of its einsum and MegaMoE kernels are left in place.
"""

import os
from collections.abc import Iterator
from functools import partial, reduce, wraps
from typing import Any

from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.engine import Launcher, Patch
from dgprecompile.engines.vllm.flags import VllmFlags
from dgprecompile.host.gpu import current_gpu

_WARMUP = "vllm.model_executor.warmup.deep_gemm_warmup"
_SWEEPS = ("deepgemm_fp8_gemm_nt_warmup", "deepgemm_grouped_fp8_gemm_nt_contiguous_warmup")
_INDEXER_OPTIONS = ("indexer_logits_dtype", "indexer_kv_dtype", "use_fp4_indexer_cache")
_READERS = (
    "_deep_gemm_linear_data",
    "_fused_moe_grouped_gemm_may_use_deep_gemm",
    "_extract_data_from_fused_moe_module",
)


def patches(launcher: Launcher) -> list[Patch]:
    plugin = _Plugin(launcher)
    return [
        Patch(_WARMUP, (*_SWEEPS, *_READERS), plugin.patch_sweeps),
        Patch("vllm.v1.worker.gpu_worker", ("Worker.load_model",), plugin.patch_worker),
    ]


class _Plugin:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.warmup: Any = None
        self.met = False

    def patch_sweeps(self, module: Any) -> None:
        def sweep(model: Any, max_tokens: int, *args: Any, **kwargs: Any) -> None:
            """What is left by now is a draft model's."""
            self.launcher.configure(VllmFlags(tokens=max_tokens))
            self.launcher.finish(self._shapes_of(model))

        self.warmup = module
        for name in _SWEEPS:
            setattr(module, name, sweep)

    def patch_worker(self, module: Any) -> None:
        own_load = module.Worker.load_model

        @wraps(own_load)
        def load_model(worker: Any, *args: Any, **kwargs: Any) -> Any:
            variables = Variables(os.environ)
            # The switch does not reach sparse attention's indexer.
            sparse = _read(worker, "vllm_config.model_config.hf_text_config.index_topk")
            if not (current_gpu().supported and (sparse or variables.switch("VLLM_USE_DEEP_GEMM", True))):
                return own_load(worker, *args, **kwargs)
            joining = kwargs.get("load_dummy_weights") or variables.get("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH") == "1"
            self.launcher.configure(flags_of(worker.vllm_config))
            self.launcher.start(meet=not (self.met or joining))
            self.met = True
            result = own_load(worker, *args, **kwargs)
            self.launcher.finish(self._shapes_of(worker.get_model()))
            return result

        module.Worker.load_model = load_model

    def _shapes_of(self, model: Any) -> Iterator[Shape]:
        """vLLM's own tests say which modules call DeepGEMM."""
        if self.warmup is None:
            return
        linear_data, has_experts, expert_data = (getattr(self.warmup, name) for name in _READERS)
        for module in model.modules():
            if (data := linear_data(module)) is not None:
                yield Shape("normal", *data[0].shape)
            elif has_experts(module):
                gate_up, _, down, *_ = expert_data(module)
                yield from (Shape("contiguous", n, k, groups) for groups, n, k in (gate_up.shape, down.shape))


def _read(root: Any, path: str) -> Any:
    """None for what this release lacks."""
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


def flags_of(config: Any) -> VllmFlags:
    read = partial(_read, config)
    overrides, drafts = read("model_config.hf_overrides"), read("speculative_config.num_speculative_tokens")
    by_scheme = read("kernel_config.linear_backend_per_quant")
    return VllmFlags(
        model=read("model_config.model"),
        revision=read("model_config.revision"),
        dtype=str(read("model_config.dtype") or "auto").removeprefix("torch."),
        overrides=overrides if overrides and isinstance(overrides, dict) else None,
        tp=read("parallel_config.tensor_parallel_size") or 1,
        dp=read("parallel_config.data_parallel_size") or 1,
        pcp=read("parallel_config.prefill_context_parallel_size") or 1,
        expert_parallel=bool(read("parallel_config.enable_expert_parallel")),
        a2a=read("parallel_config.all2all_backend"),
        dual_batch=bool(read("parallel_config.enable_dbo")),
        micro_batches=read("parallel_config.ubatch_size") or 0,
        dcp=read("parallel_config.decode_context_parallel_size") or 1,
        quantization=read("model_config.quantization"),
        kernel_config={"linear_backend_per_quant": by_scheme} if by_scheme else None,
        redundant=read("parallel_config.eplb_config.num_redundant_experts") or 0,
        moe_backend=read("kernel_config.moe_backend"),
        dense_backend=read("kernel_config.linear_backend"),
        tokens=read("scheduler_config.max_num_batched_tokens"),
        requests=read("scheduler_config.max_num_seqs"),
        page=read("cache_config.block_size"),
        speculative={"num_speculative_tokens": drafts} if drafts else None,
        attention={name: value for name in _INDEXER_OPTIONS if (value := read(f"attention_config.{name}"))} or None,
    )
