"""Bakes DeepGEMM's kernel cache from a model's config, with no GPU, and loads it at launch.

Importing this package changes no environment variable, touches no GPU and does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dgprecompile.core import __version__ as __version__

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
    from dgprecompile.core.errors import BakeError as BakeError
    from dgprecompile.core.errors import DgprecompileError as DgprecompileError
    from dgprecompile.core.errors import InputError as InputError
    from dgprecompile.core.errors import SetupError as SetupError
    from dgprecompile.core.plan import Plan as Plan
    from dgprecompile.launch.first_use import DeepGemmKernelType as DeepGemmKernelType
    from dgprecompile.launch.first_use import deep_gemm_execution_hook as deep_gemm_execution_hook
    from dgprecompile.launch.first_use import update_deep_gemm_config as update_deep_gemm_config
    from dgprecompile.launch.hook import Launch as Launch
    from dgprecompile.launch.hook import warm_up as warm_up
    from dgprecompile.launch.loader import LoadResult as LoadResult
    from dgprecompile.pipeline.bake import BakeResult as BakeResult
    from dgprecompile.pipeline.bake import bake as bake
    from dgprecompile.pipeline.plan import plan as plan
    from dgprecompile.pipeline.verify import VerifyResult as VerifyResult
    from dgprecompile.pipeline.verify import verify as verify
    from dgprecompile.tracing.recorder import record as record
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"dgprecompile.{home}"), name)
                return value
        raise AttributeError(f"module 'dgprecompile' has no attribute {name!r}")
