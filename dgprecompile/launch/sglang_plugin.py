"""SGLang's plugin: bakes while the weights load, loads the kernels after, and replaces SGLang's sweep."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dgprecompile.launch import plugins

if TYPE_CHECKING:
    from dgprecompile._warmup import Shape
    from dgprecompile.launch.hook import Launch
    from dgprecompile.planning.plan import Plan

log = logging.getLogger(__name__)

_SWEEP = "_maybe_compile_deep_gemm_one_type_all"  # the function below it runs on the first rank only
_RETRY_SECONDS = 60


def register() -> None:
    plugin = _Plugin()
    patches = {
        "sglang.srt.layers.deep_gemm_wrapper.compile_utils": plugin.patch_sweep,
        "sglang.srt.model_executor.model_runner": plugin.patch_runner,
    }
    plugins.install("sglang", patches)


class _Plugin:
    def __init__(self) -> None:
        self.can_finish = False
        self.configured = False
        self.plan: Plan | None = None
        self.launch: Launch | None = None
        self.retry_at = 0.0

    def patch_sweep(self, module: Any) -> None:
        if not plugins.has_all("sglang", module, (_SWEEP, "update_deep_gemm_config")):
            return
        from dgprecompile.errors import DgprecompileError
        from dgprecompile.launch import first_use

        own_sweep, own_configure = getattr(module, _SWEEP), module.update_deep_gemm_config
        known = {member for member in getattr(module, "DeepGemmKernelType", ()) if member.name in first_use.KIND_OF}

        def sweep(kernel_type: Any, n: int, k: int, num_groups: int, *args: Any, **kwargs: Any) -> None:
            if kernel_type not in known or args or kwargs:  # a later release's
                own_sweep(kernel_type, n, k, num_groups, *args, **kwargs)
            elif not self.retry_at or time.monotonic() > self.retry_at:
                try:
                    first_use.deep_gemm_execution_hook(1, n, k, num_groups, kernel_type)
                except DgprecompileError as error:  # in mid-serving, a slow call is better than a dead server
                    log.warning("dgprecompile: %s DeepGEMM compiles what it needs meanwhile.", error)
                    self.retry_at = time.monotonic() + _RETRY_SECONDS

        @wraps(own_configure)
        def configure(*args: Any, **kwargs: Any) -> Any:
            result = own_configure(*args, **kwargs)
            self.start(kwargs.get("server_args", args[1] if len(args) > 1 else None))
            return result

        setattr(module, _SWEEP, sweep)
        module.update_deep_gemm_config = configure

    def patch_runner(self, module: ModuleType) -> None:
        if not plugins.has_all("sglang", module, ["ModelRunner"]) or not plugins.has_all(
            "sglang", module.ModelRunner, ["load_model"]
        ):
            return
        own_load = module.ModelRunner.load_model

        @wraps(own_load)
        def load_model(runner: Any, *args: Any, **kwargs: Any) -> Any:
            result = own_load(runner, *args, **kwargs)
            self.finish(getattr(runner, "model", None))
            return result

        module.ModelRunner.load_model = load_model
        self.can_finish = True

    def start(self, server_args: Any) -> None:
        """SGLang configures DeepGEMM again for a draft model, sometimes on one pipeline stage alone."""
        if self.configured:
            return
        from dgprecompile.launch import first_use
        from dgprecompile.launch.hook import Launch

        self.configured = True
        values, options = _resolved(server_args), plugins.launch_options()
        first_use.update_deep_gemm_config(0, max_m=plugins.max_m(), memory_budget=options["memory_budget"])
        first_use.settings = replace(first_use.settings, chunk=values.get("chunked_prefill_size"))
        if self.can_finish:
            self.plan = plugins.plan_or_nothing("sglang", lambda: _plan(values, first_use.settings.mode))
            rejoining = bool(values.get("ep_join_mode") or values.get("elastic_ep_rejoin"))
            self.launch = Launch(self.plan, meet=not rejoining, **options)

    def finish(self, model: Any) -> None:
        if not self.configured:  # DeepGEMM is off, or the sweep is SGLang's own
            return
        from dgprecompile.launch import first_use
        from dgprecompile.launch.hook import warm_up

        shapes = plugins.unplanned(list(_shapes_of(model)), self.plan)
        more = first_use.settings.plan_for(shapes) if shapes else None
        launch, self.launch = self.launch, None
        if launch is not None:
            launch.finish(more)
        elif more is not None:
            warm_up(more, meet=False, **plugins.launch_options())


def _resolved(server_args: Any) -> dict[str, Any]:
    """The server's arguments once SGLang has filled in its defaults."""
    try:
        if server_args is None:  # from 0.5.21 they are not passed
            from sglang.srt.runtime_context import get_server_args

            server_args = get_server_args()
        return dict(server_args.resolved_dict() if hasattr(server_args, "resolved_dict") else vars(server_args))
    except (ImportError, ValueError, TypeError) as error:
        log.warning("dgprecompile: cannot read this SGLang's arguments (%s), so the default Ms are covered", error)
        return {}


def _plan(values: dict[str, Any], mode: str) -> Plan:
    import json

    from dgprecompile import gpus
    from dgprecompile.engines.flag_tables import SGLANG
    from dgprecompile.planning.planner import plan

    values = {name: value for name, value in values.items() if name != "config" and value is not None}
    replicas = values.get("dp_size", 1) if values.get("enable_dp_attention") else 1
    values["attn_dp_size"] = max(replicas, values.get("attn_dp_size", 1))
    if values.get("chunked_prefill_size", 0) > 0:  # it has been divided already
        values["chunked_prefill_size"] *= values["attn_dp_size"]
    flags = []
    for flag in SGLANG.values():
        given = (values.get(spelling.lstrip("-").replace("-", "_")) for spelling in flag.spellings.split())
        value = next((value for value in given if value not in (None, "")), None)
        if value is not None:
            flags.append(f"{flag.spelling}={json.dumps(value) if isinstance(value, dict) else value}")
    return plan(None, flags, engine="sglang", gpu=gpus.current(), mode=mode, max_m=plugins.max_m(), allow_empty=True)


def _shapes_of(model: Any) -> Iterator[Shape]:
    """The block-FP8 weights that SGLang has given to DeepGEMM."""
    from dgprecompile._warmup import Shape

    for module in model.modules() if model is not None else ():
        method = getattr(module, "quant_method", None)
        product = getattr(getattr(module, "scheme", None) or method, "w8a8_block_fp8_linear", None)
        name = getattr(getattr(product, "func", product), "__name__", "")
        runner = getattr(getattr(method, "runner", None), "runner_backend", None)
        if name.startswith("deepgemm") and _is_fp8(weight := getattr(module, "weight", None), dimensions=2):
            assert weight is not None
            if weight.shape[0] % 64 == 0 and weight.shape[1] % 128 == 0:
                yield Shape("normal", *weight.shape)
        elif getattr(runner, "value", None) == "deep_gemm":
            for weight in (getattr(module, name, None) for name in ("w13_weight", "w2_weight")):
                if weight is not None and _is_fp8(weight, dimensions=3):
                    groups, n, k = weight.shape
                    yield from (Shape(kind, n, k, groups) for kind in ("contiguous", "masked"))


def _is_fp8(weight: Any, dimensions: int) -> bool:
    return str(getattr(weight, "dtype", "")) == "torch.float8_e4m3fn" and weight.ndim == dimensions
