"""Lets one rank on each node do GPU work that the others do not, without hanging NCCL's symmetric memory.

It also has a symmetric pool, and an all-reduce that is tuned once. Importing this package does not import torch.
"""

from symm_guard.all_reduce import TunedAllReduce
from symm_guard.errors import CaptureError, PeerError, SymmGuardError
from symm_guard.guard import suspend_pools
from symm_guard.meeting import NodeJob, run_once_per_node
from symm_guard.pool import SymmetricPool
from symm_guard.ranks import is_first_rank_on_node

__all__ = [
    "CaptureError",
    "NodeJob",
    "PeerError",
    "SymmGuardError",
    "SymmetricPool",
    "TunedAllReduce",
    "is_first_rank_on_node",
    "run_once_per_node",
    "suspend_pools",
]
