"""FlashInfer's all-reduce. Only its workspace needs the other GPUs, and no module depends on that."""

import importlib
import sys
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub
from dgprecompile.jits.protocol import Builds

_MODULES = {"trtllm": "gen_trtllm_comm_module", "mnnvl": "gen_trtllm_mnnvl_comm_module"}


def stubs(builds: Builds) -> list[Stub]:
    mapped = "it maps the memory of other GPUs"
    multicast = "flashinfer.comm.mnnvl:is_multicast_supported"
    return [
        Stub(multicast, lambda _: partial(_has_multicast, builds), mapped, optional=True),
        Stub("flashinfer.comm.allreduce:create_allreduce_fusion_workspace", partial(_creating, builds), mapped),
        Stub("flashinfer.comm.allreduce:allreduce_fusion", _reducing, mapped),
    ]


def _has_multicast(builds: Builds, device: int) -> bool:
    """True for the all-reduce in CuTe DSL, whose buffers are torch's. Any other would go on to ask the driver."""
    caller = sys._getframe(1).f_globals["__name__"]
    if not (is_faked := caller.startswith("flashinfer.comm.mnnvl_cutedsl")):
        builds.leave("flashinfer", f"the kernels that {caller} uses where the GPUs have NVLink multicast")
    return bool(is_faked)


class _Workspace(SimpleNamespace):
    def is_buffer_size_sufficient(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(Nothing(), name)


def _creating(builds: Builds, create: Any) -> Any:
    @wraps(create)
    def created(backend: str = "auto", **options: Any) -> Any:
        if backend not in (*_MODULES, "auto"):
            return create(backend, **options)
        # The engines then fall back to NCCL, which needs no module. But a build must see what a server does.
        if not (builds.takes("flashinfer") or builds.building):
            raise RuntimeError("this rehearsal has no use for FlashInfer's all-reduce")
        generators = importlib.import_module("flashinfer.jit.comm")
        for name in _MODULES if backend == "auto" else [backend]:  # which one is chosen depends on the host's links
            getattr(generators, _MODULES[name])().build_and_load()
        sizes = {name: options.get(name) for name in ("world_size", "rank", "max_token_num", "hidden_dim")}
        metadata = {**sizes, "use_fp32_lamport": str(options.get("dtype")) == "torch.float32"}
        return _Workspace(backend=name, mc_ptr=1, metadata=metadata, **sizes)

    return created


def _reducing(reduce: Any) -> Any:
    @wraps(reduce)
    def reduced(input: Any, workspace: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(workspace, _Workspace):
            return reduce(input, workspace, *args, **options)
        given = (options.get(name) for name in ("norm_out", "quant_out", "output"))
        return next((tensor for tensor in given if tensor is not None), input.new_empty(input.shape))

    return reduced
