"""Bakes DeepGEMM's kernel cache from a model's config, with no GPU, and loads it at launch.

Importing this package changes no environment variable, touches no GPU and does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dgprecompile.core import __version__ as __version__

__all__ = [
    "BakeError",
    "BakeResult",
    "DeepGemmKernelType",
    "DgprecompileError",
    "InputError",
    "Launch",
    "LoadResult",
    "Plan",
    "SetupError",
    "VerifyResult",
    "bake",
    "deep_gemm_execution_hook",
    "plan",
    "record",
    "update_deep_gemm_config",
    "verify",
    "warm_up",
]

# Each is imported at first use, which keeps the command line and the inert plugins quick to start.
_HOMES = {
    "pipeline.bake": ("BakeResult", "bake"),
    "core.errors": ("BakeError", "DgprecompileError", "InputError", "SetupError"),
    "launch.first_use": ("DeepGemmKernelType", "deep_gemm_execution_hook", "update_deep_gemm_config"),
    "launch.hook": ("Launch", "warm_up"),
    "launch.loader": ("LoadResult",),
    "core.plan": ("Plan",),
    "pipeline.plan": ("plan",),
    "tracing.recorder": ("record",),
    "pipeline.verify": ("VerifyResult", "verify"),
}

if TYPE_CHECKING:
    from dgprecompile.core.errors import BakeError, DgprecompileError, InputError, SetupError
    from dgprecompile.core.plan import Plan
    from dgprecompile.launch.first_use import DeepGemmKernelType, deep_gemm_execution_hook, update_deep_gemm_config
    from dgprecompile.launch.hook import Launch, warm_up
    from dgprecompile.launch.loader import LoadResult
    from dgprecompile.pipeline.bake import BakeResult, bake
    from dgprecompile.pipeline.plan import plan
    from dgprecompile.pipeline.verify import VerifyResult, verify
    from dgprecompile.tracing.recorder import record
else:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"dgprecompile.{home}"), name)
                return value
        raise AttributeError(f"module 'dgprecompile' has no attribute {name!r}")
