"""SGLang's plugin: bakes while the weights load, loads the kernels after, and replaces SGLang's sweep."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.switches import parse_switch
from dgprecompile.core.text_files import parse_json_or_file
from dgprecompile.core.variables import Variables
from dgprecompile.core.warmup import Shape
from dgprecompile.engines.engine import Launcher, Patch, before, run_inside
from dgprecompile.engines.sglang import mscclpp
from dgprecompile.engines.sglang.flags import SglangFlags

log = logging.getLogger(__name__)

ENTRY_POINTS = "sglang.srt.plugins"

_RUNNER = "sglang.srt.model_executor.model_runner"
_SWEEP = "_maybe_compile_deep_gemm_one_type_all"  # the function below it runs on the first rank only

# By name, since SGLang's own enumeration is numbered differently from release to release.
KIND_OF = {
    "GROUPED_GEMM_NT_F8F8BF16_MASKED": "masked",
    "GROUPED_GEMM_NT_F8F8BF16_CONTIG": "contiguous",
    "GROUPED_GEMM_NT_BF16_MASKED": "bf16_masked",
    "GROUPED_GEMM_NT_BF16_CONTIG": "bf16_contiguous",
    "GEMM_NT_F8F8BF16": "normal",
    "GEMM_NT_F8F8BF16_BLOCK32": "block32",
    "GEMM_NT_BF16BF16F32": "bf16_normal",
}


def left_out(version: str | None, variables: Variables) -> str | None:
    """Why this SGLang will not load the plugin, with the remedy."""
    if before(version, 0, 5, 11):
        return (
            f"SGLang {version} loads no plugins. Upgrade to 0.5.11 or later, "
            "or turn its sweep off with SGLANG_JIT_DEEPGEMM_PRECOMPILE=0."
        )
    allowed = variables.get("SGLANG_PLUGINS")
    if allowed and "dgprecompile" not in map(str.strip, allowed.split(",")):
        return "SGLANG_PLUGINS leaves the plugin out. Add dgprecompile to that list."
    return None


def patches(launcher: Launcher) -> list[Patch]:
    plugin = _Plugin(launcher)
    return [
        Patch(
            "sglang.srt.layers.deep_gemm_wrapper.compile_utils", (_SWEEP, "update_deep_gemm_config"), plugin.patch_sweep
        ),
        Patch(_RUNNER, ("ModelRunner.load_model",), plugin.patch_runner),
        Patch("sglang.srt.managers.scheduler", ("Scheduler.run_event_loop",), plugin.patch_scheduler, optional=True),
        Patch(_RUNNER, ("ModelRunner.init_cuda_graphs",), plugin.patch_capture, optional=True),
        Patch("sglang.srt.entrypoints.http_server", ("_wait_and_warmup",), plugin.patch_front_end, optional=True),
        Patch(mscclpp.MODULE, (), partial(mscclpp.patch, launcher), optional=True),
    ]


class _Plugin:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.can_finish = self.configured = False

    def patch_sweep(self, module: Any) -> None:
        own_sweep, own_configure = getattr(module, _SWEEP), module.update_deep_gemm_config
        known = {member for member in getattr(module, "DeepGemmKernelType", ()) if member.name in KIND_OF}

        def sweep(kernel_type: Any, n: int, k: int, num_groups: int, *args: Any, **kwargs: Any) -> None:
            strange = kernel_type not in known or args or kwargs  # a later release's
            if strange or not self.launcher.first_use(kernel_type, n, k, num_groups):
                own_sweep(kernel_type, n, k, num_groups, *args, **kwargs)

        @wraps(own_configure)
        def configure(*args: Any, **kwargs: Any) -> Any:
            result = own_configure(*args, **kwargs)
            # SGLang configures DeepGEMM again for a draft model, sometimes on one pipeline stage alone.
            if not self.configured:
                self.configured = True
                with self.launcher.guarded():
                    values = _resolved(kwargs.get("server_args", args[1] if len(args) > 1 else None))
                    self.launcher.configure(flags_of(values))
                    if self.can_finish:
                        self.launcher.start(meet=not (values.get("ep_join_mode") or values.get("elastic_ep_rejoin")))
            return result

        setattr(module, _SWEEP, sweep)
        module.update_deep_gemm_config = configure

    def patch_runner(self, module: Any) -> None:
        own_load = module.ModelRunner.load_model

        @wraps(own_load)
        def load_model(runner: Any, *args: Any, **kwargs: Any) -> Any:
            with self.launcher.loading():
                result = own_load(runner, *args, **kwargs)
            with self.launcher.guarded():
                if self.configured:  # or else DeepGEMM is off, or the sweep is SGLang's own
                    self.launcher.finish(_shapes_of(getattr(runner, "model", None)))
            return result

        module.ModelRunner.load_model = load_model
        self.can_finish = True

    def patch_scheduler(self, module: Any) -> None:
        own_loop = module.Scheduler.run_event_loop

        @wraps(own_loop)
        def run_event_loop(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            self.launcher.serving(_uncounted(getattr(scheduler, "server_args", None)))
            return own_loop(scheduler, *args, **kwargs)

        module.Scheduler.run_event_loop = run_event_loop

    def patch_capture(self, module: Any) -> None:
        run_inside(module.ModelRunner, "init_cuda_graphs", self.launcher.capturing)

    def patch_front_end(self, module: Any) -> None:
        @contextmanager
        def warming_up() -> Iterator[None]:
            self.launcher.front_end("warming up")
            try:
                yield
            finally:
                self.launcher.front_end("ready")

        run_inside(module, "_wait_and_warmup", warming_up)
        self.launcher.front_end("starting")


def _uncounted(server_args: Any) -> str | None:
    if parse_switch(os.environ.get("SGLANG_RUST_SERVER", "")):
        return "is not served by SGLang's Rust server"
    is_spread = getattr(server_args, "nnodes", 1) > 1 or getattr(server_args, "use_ray", False)
    return "counts only the node that serves it" if is_spread else None


def _resolved(server_args: Any) -> dict[str, Any]:
    """The server's arguments once SGLang has filled in its defaults."""
    if server_args is None:  # from 0.5.21 they are not passed
        from sglang.srt.runtime_context import get_server_args

        server_args = get_server_args()
    return dict(server_args.resolved_dict() if hasattr(server_args, "resolved_dict") else vars(server_args))


def flags_of(values: dict[str, Any]) -> SglangFlags:
    """Read the flags from SGLang's resolved arguments, which have one spelling each, and JSON as text."""
    found: dict[str, Any] = {}
    for name, flag in SglangFlags.table().items():
        given = (values.get(spelling.lstrip("-").replace("-", "_")) for spelling in flag.spellings)
        if (
            name != "config"
            and (value := next((value for value in given if value not in (None, "")), None)) is not None
        ):
            try:
                found[name] = parse_json_or_file(value, name) if (flag.kind, type(value)) == ("dict", str) else value
            except InputError as error:
                log.warning("%s", error)
    flags = SglangFlags(**found)
    replicas = max(flags.dp if flags.dp_attention else 1, flags.attn_dp or 1)
    # The chunk has been divided already.
    return replace(flags, attn_dp=replicas, chunk=flags.chunk and flags.chunk * (replicas if flags.chunk > 0 else 1))


def _shapes_of(model: Any) -> Iterator[Shape]:
    """The block-FP8 weights that SGLang has given to DeepGEMM."""
    for module in model.modules() if model is not None else ():
        method = getattr(module, "quant_method", None)
        gemm = getattr(getattr(module, "scheme", None) or method, "w8a8_block_fp8_linear", None)
        name = getattr(getattr(gemm, "func", gemm), "__name__", "")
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
