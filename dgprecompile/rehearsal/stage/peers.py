"""Fakes the other ranks. One process runs one rank, and every peer seems to hold what it holds."""

import sys
from typing import Any

from dgprecompile.core.stubs import Stub, returning


def _fake_world(init_process_group: Any) -> Any:
    def init(*args: Any, world_size: int, rank: int, **options: Any) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        init_process_group("fake", store=FakeStore(), world_size=world_size, rank=rank)

    return init


def _fake_group(new_group: Any) -> Any:
    return lambda ranks=None, *args, **options: new_group(ranks, backend="fake")


def _gather_copies(gathered: list[Any], value: Any, *args: Any, **options: Any) -> None:
    gathered[:] = [value] * len(gathered)


def _plain_tensor(*size: Any, **options: Any) -> Any:
    return sys.modules["torch"].empty(*size, **options)


class _Rendezvous:
    """Symmetric memory's view of the peers' buffers, all of which are ours."""

    def __init__(self, tensor: Any, group: Any, *args: Any, **options: Any) -> None:
        if isinstance(group, str):
            group = sys.modules["torch"].distributed.distributed_c10d._resolve_process_group(group)
        self._tensor, self.rank, self.world_size = tensor, group.rank(), group.size()
        self.multicast_ptr = self.buffer_ptrs_dev = self.signal_pad_ptrs_dev = tensor.data_ptr()
        self.buffer_size = tensor.nbytes
        self.buffer_ptrs = self.signal_pad_ptrs = [tensor.data_ptr()] * self.world_size

    def get_buffer(self, rank: int, sizes: Any, dtype: Any, *args: Any, **options: Any) -> Any:
        return self._tensor.new_empty(sizes, dtype=dtype)

    get_remote_tensor = get_buffer

    def barrier(self, *args: Any, **options: Any) -> None:
        """Do nothing, since there are no peers to wait for."""


_ALONE = "no other rank is there to answer"
_MAPPED = "it maps the memory of other GPUs"

STUBS = [
    Stub("torch.distributed:init_process_group", _fake_world, _ALONE),
    Stub("torch.distributed:new_group", _fake_group, _ALONE),
    Stub("torch.distributed:all_gather_object", lambda _: _gather_copies, _ALONE),
    Stub("torch.distributed:broadcast_object_list", returning(None), _ALONE),
    Stub("torch.distributed:monitored_barrier", returning(None), _ALONE),
    Stub("torch.distributed._symmetric_memory:empty", lambda _: _plain_tensor, _MAPPED),
    Stub("torch.distributed._symmetric_memory:rendezvous", lambda _: _Rendezvous, _MAPPED),
]
