"""The part of each engine that its plugin hooks, run for real on the dry device. Only the weights are not read."""

import argparse
import asyncio
import importlib
import os
import sys
from types import SimpleNamespace

import torch

from tests.programs.in_sglang import SWEEPS, product

TOP = 16  # the largest M of an engine's own sweep here


def fp8_weight(n, k):
    return torch.empty(n, k, dtype=torch.float8_e4m3fn, device="cuda")


class Sglang:
    hook_point = (SWEEPS, "_maybe_compile_deep_gemm_one_type_all")

    def __init__(self, model):
        from sglang.srt import runtime_context
        from sglang.srt.layers import deep_gemm_wrapper
        from sglang.srt.managers import scheduler
        from sglang.srt.model_executor.model_runner import ModelRunner
        from sglang.srt.server_args import ServerArgs

        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        flags = "--attention-backend=triton --sampling-backend=pytorch --skip-tokenizer-init --disable-cuda-graph"
        self.args = ServerArgs.from_cli_args(parser.parse_args([f"--model-path={model}", *flags.split()]))
        self.recent = hasattr(self.args, "resolved_dict")
        if self.recent:
            runtime_context.publish(self.args, role="scheduler")
        self.wrapper, self.runner, self.scheduler = deep_gemm_wrapper, ModelRunner, scheduler.Scheduler
        self.runner.load_model = lambda runner: self.read_weights()
        self.scheduler.run_event_loop = lambda scheduler: None

    def read_weights(self):
        return "weights"

    def load_plugins(self):
        from sglang.srt.plugins import load_plugins

        load_plugins()

    def set_up_logging(self):
        from sglang.srt.utils import configure_logger

        configure_logger(self.args, prefix=" TP")

    def load(self, k):
        from sglang.srt.layers.quantization.fp8_utils import deepgemm_w8a8_block_fp8_linear_with_fallback as gemm

        layer = torch.nn.Module()
        layer.weight, layer.quant_method = fp8_weight(256, k), SimpleNamespace(w8a8_block_fp8_linear=gemm)
        self.wrapper.update_deep_gemm_config(*([0] if self.recent else [0, self.args]))
        del sys.modules[SWEEPS]._BUILTIN_M_LIST[TOP:]
        return self.runner.load_model(SimpleNamespace(model=layer))

    def warm_up(self, n, k):
        """Its sweep runs at a shape's first call."""
        product(self.wrapper, n, k)

    def serve(self):
        self.scheduler.run_event_loop(None)

    def turn_metrics_on(self):
        from sglang.srt.utils import set_prometheus_multiproc_dir

        set_prometheus_multiproc_dir()

    def metrics(self):
        from sglang.srt.utils import add_prometheus_middleware

        add_prometheus_middleware(app := SimpleNamespace(routes=[]))
        body = []

        async def receive():
            return {"type": "http.request"}

        async def send(message):
            body.append(message.get("body", b""))

        asyncio.run(app.routes[0].app({"type": "http", "headers": []}, receive, send))
        return b"".join(body).decode()

    def deep_gemm(self):
        return importlib.import_module("deep_gemm")


class Vllm:
    hook_point = ("vllm.model_executor.warmup.deep_gemm_warmup", "_extract_data_from_fused_moe_module")

    def __init__(self, model):
        import vllm.v1.metrics.prometheus
        from vllm.config import ParallelConfig, SchedulerConfig
        from vllm.model_executor.warmup import deep_gemm_warmup
        from vllm.v1.worker.gpu_worker import Worker

        os.environ["VLLM_DEEP_GEMM_WARMUP"] = "full"
        # vLLM finds no platform without a driver, and would say that there is no DeepGEMM to ask.
        deep_gemm_warmup.get_mk_alignment_for_contiguous_layout = lambda: [128, 128]
        deep_gemm_warmup.is_global_first_rank = lambda: False
        self.warmup, self.worker, self.prometheus = deep_gemm_warmup, Worker, vllm.v1.metrics.prometheus
        self.worker.load_model = lambda worker: self.read_weights()
        self.worker.compile_or_warm_up_model = lambda worker: None
        self.config = SimpleNamespace(
            model_config=SimpleNamespace(model=model, dtype=torch.bfloat16),
            parallel_config=ParallelConfig(),
            scheduler_config=SchedulerConfig.default_factory(),
        )

    def read_weights(self):
        return "weights"

    def load_plugins(self):
        from vllm import plugins

        plugins.plugins_loaded = False
        plugins.load_general_plugins()

    def set_up_logging(self):
        from vllm import logger

        logger._configure_vllm_root_logger()

    def layer(self, n, k):
        weight, scales = fp8_weight(n, k), torch.empty(n // 128, k // 128, device="cuda")
        if hasattr(self.warmup, "_deep_gemm_linear_data"):
            kernel = object.__new__(self.warmup.DeepGemmFp8BlockLinearKernel)
            module, kernel.get_deep_gemm_warmup_weights = torch.nn.Module(), lambda module: (weight, scales)
            module.deep_gemm_warmup_provider, module.weight_block_size = kernel, [128, 128]
            return module
        module, method = object.__new__(self.warmup.LinearBase), object.__new__(self.warmup.Fp8LinearMethod)
        torch.nn.Module.__init__(module)
        kernel = object.__new__(self.warmup.DeepGemmFp8BlockScaledMMKernel)
        vars(method).update(block_quant=True, use_marlin=False, fp8_linear=kernel)
        method.quant_config = SimpleNamespace(weight_block_size=[128, 128])
        module.quant_method, module.weight, module.weight_scale_inv = method, weight, scales
        return module

    def load(self, k):
        return self.worker.load_model(SimpleNamespace(vllm_config=self.config, get_model=lambda: self.layer(256, k)))

    def warm_up(self, n, k):
        self.warmup.deep_gemm_warmup(self.layer(n, k), TOP)

    def serve(self):
        self.worker.compile_or_warm_up_model(None)

    def turn_metrics_on(self):
        """As with several API servers. With one they are always on."""
        self.prometheus.setup_multiprocess_prometheus()

    def metrics(self):
        from prometheus_client import generate_latest

        return generate_latest(self.prometheus.get_prometheus_registry()).decode()

    def deep_gemm(self):
        return importlib.import_module("vllm.third_party.deep_gemm")


ENGINES = {"sglang": Sglang, "vllm": Vllm}
