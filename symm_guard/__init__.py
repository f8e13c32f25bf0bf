"""Lets one rank on each node do GPU work that the others do not, without hanging NCCL's symmetric memory.

It also has a symmetric pool, and an all-reduce that is tuned once. Importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

# Each is imported at first use, so that a program that only reads tuning tables starts quickly.
_HOMES = {
    "TunedAllReduce": "all_reduce",
    **dict.fromkeys(("CaptureError", "PeerError", "SymmGuardError"), "errors"),
    "suspend_pools": "guard",
    **dict.fromkeys(("NodeJob", "run_once_per_node"), "meeting"),
    "SymmetricPool": "pool",
    "is_first_rank_on_node": "ranks",
}

if TYPE_CHECKING:
    from symm_guard.all_reduce import TunedAllReduce as TunedAllReduce
    from symm_guard.errors import CaptureError as CaptureError
    from symm_guard.errors import PeerError as PeerError
    from symm_guard.errors import SymmGuardError as SymmGuardError
    from symm_guard.guard import suspend_pools as suspend_pools
    from symm_guard.meeting import NodeJob as NodeJob
    from symm_guard.meeting import run_once_per_node as run_once_per_node
    from symm_guard.pool import SymmetricPool as SymmetricPool
    from symm_guard.ranks import is_first_rank_on_node as is_first_rank_on_node
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'symm_guard' has no attribute {name!r}")
        return getattr(importlib.import_module(f"symm_guard.{_HOMES[name]}"), name)
