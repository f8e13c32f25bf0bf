"""vLLM's plugin: bakes while the weights load, loads the kernels after, and replaces vLLM's sweeps.

vLLM's warm-ups of its einsum and MegaMoE kernels are left in place.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dgprecompile.launch import plugins

if TYPE_CHECKING:
    from dgprecompile._warmup import Shape
    from dgprecompile.planning.plan import Plan

_WARMUP = "vllm.model_executor.warmup.deep_gemm_warmup"
_SWEEPS = ("deepgemm_fp8_gemm_nt_warmup", "deepgemm_grouped_fp8_gemm_nt_contiguous_warmup")
_READERS = (
    "_deep_gemm_linear_data",
    "_fused_moe_grouped_gemm_may_use_deep_gemm",
    "_extract_data_from_fused_moe_module",
)


def register() -> None:
    plugin = _Plugin()
    plugins.install("vllm", {_WARMUP: plugin.patch_sweeps, "vllm.v1.worker.gpu_worker": plugin.patch_worker})


class _Plugin:
    def __init__(self) -> None:
        self.warmup: ModuleType | None = None
        self.plan: Plan | None = None
        self.met = False

    def patch_sweeps(self, module: ModuleType) -> None:
        if not plugins.has_all("vllm", module, (*_SWEEPS, *_READERS)):
            return
        self.warmup = module

        def sweep(model: Any, max_tokens: int, *args: Any, **kwargs: Any) -> None:
            """What is left by now is a draft model's."""
            from dgprecompile.launch.hook import warm_up

            if more := self.unplanned(model, max_tokens):
                warm_up(more, meet=False, **plugins.launch_options())

        for name in _SWEEPS:
            setattr(module, name, sweep)

    def patch_worker(self, module: ModuleType) -> None:
        if not plugins.has_all("vllm", module, ["Worker"]) or not plugins.has_all(
            "vllm", module.Worker, ["load_model"]
        ):
            return
        own_load = module.Worker.load_model

        @wraps(own_load)
        def load_model(worker: Any, *args: Any, **kwargs: Any) -> Any:
            from dgprecompile import gpus
            from dgprecompile.engines.needs import switch
            from dgprecompile.launch.hook import Launch

            if not (gpus.current().supported and switch("VLLM_USE_DEEP_GEMM", True)):
                return own_load(worker, *args, **kwargs)
            config = worker.vllm_config
            self.plan = plugins.plan_or_nothing("vllm", lambda: _plan(config))
            alone = (
                self.met or kwargs.get("load_dummy_weights") or os.environ.get("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH") == "1"
            )
            launch, self.met = Launch(self.plan, meet=not alone, **plugins.launch_options()), True
            result = own_load(worker, *args, **kwargs)
            launch.finish(self.unplanned(worker.get_model(), config.scheduler_config.max_num_batched_tokens))
            return result

        module.Worker.load_model = load_model

    def unplanned(self, model: Any, tokens: int) -> Plan | None:
        from dgprecompile import gpus
        from dgprecompile.launch import loader
        from dgprecompile.planning.planner import plan

        shapes = [
            shape
            for shape in plugins.unplanned(list(self._shapes_of(model)), self.plan)
            if not loader.is_covered(shape)
        ]
        if not shapes:
            return None
        return plan(
            None,
            [f"--max-num-batched-tokens={tokens}"],
            shapes=shapes,
            engine="vllm",
            gpu=gpus.current(),
            max_m=plugins.max_m(),
        )

    def _shapes_of(self, model: Any) -> Iterator[Shape]:
        """vLLM's own tests say which modules call DeepGEMM."""
        from dgprecompile._warmup import Shape

        if self.warmup is None:
            return
        linear_data, has_experts, expert_data = (getattr(self.warmup, name) for name in _READERS)
        for module in model.modules():
            if (data := linear_data(module)) is not None:
                yield Shape("normal", *data[0].shape)
            elif has_experts(module):
                gate_up, _, down, *_ = expert_data(module)
                yield from (Shape("contiguous", n, k, groups) for groups, n, k in (gate_up.shape, down.shape))


def _plan(config: Any) -> Plan:
    from dgprecompile import gpus
    from dgprecompile.planning.planner import plan

    def read(path: str) -> Any:
        value = config
        for name in path.split("."):
            value = getattr(value, name, None)
        return value

    overrides = read("model_config.hf_overrides")
    values = {
        "--revision": read("model_config.revision"),
        "--dtype": str(config.model_config.dtype).removeprefix("torch."),
        "--hf-overrides": json.dumps(overrides) if overrides and isinstance(overrides, dict) else None,
        "-tp": config.parallel_config.tensor_parallel_size,
        "-dp": read("parallel_config.data_parallel_size"),
        "-pcp": read("parallel_config.prefill_context_parallel_size"),
        "--enable-expert-parallel": read("parallel_config.enable_expert_parallel"),
        "--all2all-backend": read("parallel_config.all2all_backend"),
        "--enable-dbo": read("parallel_config.enable_dbo"),
        "--num-redundant-experts": read("parallel_config.eplb_config.num_redundant_experts"),
        "--moe-backend": read("kernel_config.moe_backend"),
        "--linear-backend": read("kernel_config.linear_backend"),
        "--max-num-batched-tokens": config.scheduler_config.max_num_batched_tokens,
        "--max-num-seqs": read("scheduler_config.max_num_seqs"),
        "--block-size": read("cache_config.block_size"),
        "--speculative-config.num_speculative_tokens": read("speculative_config.num_speculative_tokens"),
        "--attention-config.indexer_logits_dtype": read("attention_config.indexer_logits_dtype"),
    }
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    return plan(
        config.model_config.model, flags, engine="vllm", gpu=gpus.current(), max_m=plugins.max_m(), allow_empty=True
    )
