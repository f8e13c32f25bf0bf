"""An NCCL symmetric memory pool, for servers that have none."""

from __future__ import annotations

import atexit
import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from symm_guard import nccl
from symm_guard.errors import SymmGuardError

if TYPE_CHECKING:
    import torch

_RELAXED = 2

_active = threading.local()


@contextmanager
def capture_relaxed() -> Iterator[None]:
    """Relax the stream capture mode, since registering memory makes CUDA calls that would spoil a capture."""
    exchange, mode = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


class Window(NamedTuple):
    """A registered segment, and a tensor's place in it."""

    address: int
    size: int
    offset: int


class Usage(NamedTuple):
    windows: int
    reserved_bytes: int
    buffers_in_use: int
    bytes_in_use: int


class SymmetricPool:
    """`ncclMemAlloc` memory on the current device, registered as windows of `group`'s communicator.

    Every rank must allocate the same sizes in the same order, since growing the pool is a collective.
    Freed buffers are reused. With one rank the pool does nothing. Close it, or leave its `with` block,
    before the group is destroyed.
    """

    def __init__(self, group: torch.distributed.ProcessGroup | None = None) -> None:
        import torch
        import torch.distributed as dist

        self._pool: Any = None
        self._closed = False
        if not dist.is_initialized() or dist.get_world_size(group) == 1:
            return
        self._group = group or dist.distributed_c10d._get_default_group()
        if "nccl" not in dist.get_backend(self._group):
            raise SymmGuardError(f"found a {dist.get_backend(self._group)} group; a symmetric pool needs an nccl one.")
        pool = torch.cuda.MemPool(nccl.allocator())
        device = torch.device("cuda", torch.cuda.current_device())
        backend = cast(Any, self._group._get_backend(device))
        if not backend._is_initialized():
            backend.eager_connect_single_device(device)
        backend.register_mem_pool(pool, symm=True)
        self._backend, self._pool = backend, pool
        atexit.register(self.close)

    @contextmanager
    def use(self) -> Iterator[None]:
        """Allocate from the pool in this thread. It nests, and works while a graph is captured."""
        import torch

        if self._closed:
            raise SymmGuardError("the pool is closed. Make a new one.")
        stack: list[SymmetricPool] = _active.__dict__.setdefault("stack", [])
        if self._pool is None or stack[-1:] == [self]:
            yield
            return
        stack.append(self)
        try:
            with torch.cuda.use_mem_pool(self._pool), capture_relaxed():
                yield
        finally:
            stack.pop()

    def empty(self, *size: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        import torch

        with self.use():
            return torch.empty(size, dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")

    def _segments(self) -> list[dict[str, Any]]:
        return [] if self._pool is None else list(self._pool.snapshot())

    def find(self, tensor: torch.Tensor) -> Window | None:
        """The window that holds the tensor, or a view's first element."""
        for segment in self._segments():
            offset = tensor.data_ptr() - segment["address"]
            if 0 <= offset < segment["total_size"]:
                return Window(segment["address"], segment["total_size"], offset)
        return None

    def layout(self) -> list[list[tuple[int, bool]]]:
        """Each window's blocks, as size and whether in use. It is equal on all ranks, or they have drifted apart."""
        return sorted(
            [(block["size"], block["state"] != "inactive") for block in segment["blocks"]]
            for segment in self._segments()
        )

    def usage(self) -> Usage:
        layout = self.layout()
        blocks = [block for window in layout for block in window]
        used = [size for size, in_use in blocks if in_use]
        return Usage(len(layout), sum(size for size, _ in blocks), len(used), sum(used))

    def close(self) -> None:
        """Deregister the windows, and free all that no tensor still holds. No pool may be active meanwhile."""
        if self._pool is not None:
            import torch

            # torch aborts the process if a pool is deleted while any is active.
            if _active.__dict__.get("stack"):
                raise SymmGuardError("a pool cannot be closed while one is in use. Leave `use()` first.")
            atexit.unregister(self.close)
            torch.cuda.synchronize()
            if self._group in torch.distributed.distributed_c10d._world.pg_map:  # else its windows died with it
                self._backend.deregister_mem_pool(self._pool)
            self._pool = None
            torch.cuda.empty_cache()
        self._closed = True

    def __enter__(self) -> SymmetricPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
