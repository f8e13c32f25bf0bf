"""Keeps one rank's allocations out of whatever memory pool is active."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from symm_guard.errors import CaptureError, SymmGuardError


@contextmanager
def suspend_pools() -> Iterator[None]:
    """Allocate and free on the current device, in this thread, as if no pool were active.

    Growing a symmetric pool is a collective, so a rank that does it alone waits for ever. This makes no
    collective call and asks nothing of the pool's owner. It nests, and the pool is back in force afterwards,
    also after an error. What was freed inside goes back to the driver at the end.
    """
    import torch

    if not torch.cuda.is_available():
        yield
        return
    if torch.cuda.is_current_stream_capturing():
        raise CaptureError("a CUDA graph is being captured, and would record this work. Do it before the capture.")
    if torch.__version__ < "2.10":
        raise SymmGuardError(
            f"found torch {torch.__version__}, in which the outermost pool wins; expected 2.10 or later."
        )
    # The innermost pool wins, and `use_mem_pool` reads nothing but an id. A real MemPool will not do:
    # deleting one while an outer pool is active aborts the process.
    throwaway: Any = SimpleNamespace(id=torch.cuda.graph_pool_handle())
    try:
        with torch.cuda.use_mem_pool(throwaway):
            yield
    finally:
        torch.cuda.empty_cache()
