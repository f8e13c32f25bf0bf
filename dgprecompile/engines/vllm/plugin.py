"""vLLM's plugin: bakes while the weights load, loads the kernels after, and replaces vLLM's sweeps.

vLLM's warm-ups of its einsum and MegaMoE kernels are left in place.
"""

import os
from collections.abc import Iterator
from functools import partial, reduce, wraps
from typing import Any

from dgprecompile.core.switches import parse_switch
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.engine import Launcher, Patch, run_inside
from dgprecompile.engines.vllm.flags import VllmFlags
from dgprecompile.host.gpu import current_gpu

ENTRY_POINTS = "vllm.general_plugins"

_WARMUP = "vllm.model_executor.warmup.deep_gemm_warmup"
_WORKER = "vllm.v1.worker.gpu_worker"
_METRICS = "vllm.v1.metrics.prometheus"
_SWEEPS = ("deepgemm_fp8_gemm_nt_warmup", "deepgemm_grouped_fp8_gemm_nt_contiguous_warmup")
_INDEXER_OPTIONS = ("indexer_logits_dtype", "indexer_kv_dtype", "use_fp4_indexer_cache")
_READERS = (
    "_deep_gemm_linear_data|_fp8_linear_may_use_deep_gemm",
    "_fused_moe_grouped_gemm_may_use_deep_gemm",
    "_extract_data_from_fused_moe_module",
)


def left_out(version: str | None, variables: Variables) -> str | None:
    """Why this vLLM will not load the plugin, with the remedy."""
    if "dgprecompile" not in variables.get("VLLM_PLUGINS", "dgprecompile").split(","):
        return "VLLM_PLUGINS leaves the plugin out. Add dgprecompile to that list, with no spaces."
    return None


def patches(launcher: Launcher) -> list[Patch]:
    plugin = _Plugin(launcher)
    return [
        Patch(_WARMUP, (*_SWEEPS, *_READERS), plugin.patch_sweeps),
        Patch(_WORKER, ("Worker.load_model",), plugin.patch_worker),
        Patch(_WORKER, ("Worker.compile_or_warm_up_model",), plugin.patch_end_of_start, optional=True),
        Patch(_METRICS, ("REGISTRY",), plugin.patch_metrics, optional=True),
    ]


class _Plugin:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.warmup: Any = None
        self.met = False

    def patch_sweeps(self, module: Any) -> None:
        def sweep(own_sweep: Any, model: Any, max_tokens: int, *args: Any, **kwargs: Any) -> None:
            """Replace vLLM's sweep: load the kernels that are still left, which are a draft model's."""
            with self.launcher.guarded():
                self.launcher.configure(VllmFlags(tokens=max_tokens))
                self.launcher.finish(self._shapes_of(model))
            if not self.launcher.active:
                own_sweep(model, max_tokens, *args, **kwargs)

        self.warmup = module
        for name in _SWEEPS:
            setattr(module, name, partial(sweep, getattr(module, name)))

    def patch_worker(self, module: Any) -> None:
        own_load = module.Worker.load_model

        @wraps(own_load)
        def load_model(worker: Any, *args: Any, **kwargs: Any) -> Any:
            wanted = False
            with self.launcher.guarded():
                if wanted := _may_call_deep_gemm(worker):
                    joining = kwargs.get("load_dummy_weights") or os.getenv("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH") == "1"
                    self.launcher.configure(flags_of(worker.vllm_config))
                    self.launcher.start(meet=not (self.met or joining))
                    self.met = True
            with self.launcher.loading():
                result = own_load(worker, *args, **kwargs)
            with self.launcher.guarded():
                if wanted:
                    self.launcher.finish(self._shapes_of(worker.get_model()))
            return result

        module.Worker.load_model = load_model

    def patch_end_of_start(self, module: Any) -> None:
        own_warm_up = module.Worker.compile_or_warm_up_model

        @wraps(own_warm_up)
        def warm_up(worker: Any, *args: Any, **kwargs: Any) -> Any:
            if hasattr(runner := _read(worker, "model_runner"), "capture_model"):  # vLLM has several kinds of runner
                run_inside(runner, "capture_model", self.launcher.capturing)
            result = own_warm_up(worker, *args, **kwargs)
            self.launcher.serving(_uncounted(_read(worker, "vllm_config.parallel_config")))
            return result

        module.Worker.compile_or_warm_up_model = warm_up

    def patch_metrics(self, module: Any) -> None:
        """Add our count to this process's Prometheus registry, the only one that a single API server serves."""
        self.launcher.expose(module.REGISTRY)

    def _shapes_of(self, model: Any) -> Iterator[Shape]:
        """The shapes of the modules that call DeepGEMM, going by vLLM's own checks."""
        if self.warmup is None:
            return
        for module in model.modules():
            if (weight := self._dense_weight(module)) is not None:
                yield Shape("normal", *weight.shape)
            elif self.warmup._fused_moe_grouped_gemm_may_use_deep_gemm(module):
                gate_up, _, down, *_ = self.warmup._extract_data_from_fused_moe_module(module)
                yield from (Shape("contiguous", n, k, groups) for groups, n, k in (gate_up.shape, down.shape))

    def _dense_weight(self, module: Any) -> Any:
        if hasattr(self.warmup, "_deep_gemm_linear_data"):
            data = self.warmup._deep_gemm_linear_data(module)
            return None if data is None else data[0]
        return module.weight if self.warmup._fp8_linear_may_use_deep_gemm(module) else None  # vLLM 0.26


def _uncounted(parallel: Any) -> str | None:
    if parse_switch(os.environ.get("VLLM_USE_RUST_FRONTEND", "")):
        return "is not served by vLLM's Rust front end"
    read = partial(_read, parallel)
    has_ray = "ray" in (read("distributed_executor_backend"), read("data_parallel_backend"))
    is_spread = (read("nnodes") or 1) > 1 or read("data_parallel_size") != read("data_parallel_size_local")
    return "counts only the ranks that its API server has started itself" if has_ray or is_spread else None


def _may_call_deep_gemm(worker: Any) -> bool:
    # The switch does not reach sparse attention's indexer.
    sparse = _read(worker, "vllm_config.model_config.hf_text_config.index_topk")
    return bool(sparse or Variables(os.environ).switch("VLLM_USE_DEEP_GEMM", True)) and current_gpu().runs_deep_gemm


def _read(root: Any, path: str) -> Any:
    """The attribute at a dotted path, or None if this release lacks it."""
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
