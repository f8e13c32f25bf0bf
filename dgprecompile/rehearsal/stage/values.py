"""Gives small integer tensors and scalars real values, for an engine that reads lengths and indices back.

Everything on the dry device reads as zero. Here torch's own operations on such tensors run on the CPU instead, on
a copy of each storage. What a custom kernel would have written is still zero.
"""

import mmap
from typing import Any

import torch
import torch.utils._device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_SMALL = 1 << 18
_INTEGERS = (torch.bool, torch.int16, torch.int32, torch.int64)

# These touch only some elements of their first argument, which may then be a table of any size.
_LOOK_UPS = ("index", "index_put_", "_index_put_impl_", "index_select", "gather")
_NO_VALUES = ("empty", "record_stream", "resize_", "set_", "pin", "uniform_", "normal_", "rand", "exponential_")


def _is_kept(tensor: torch.Tensor, any_size: bool = False) -> bool:
    if tensor.dtype in _INTEGERS:
        return any_size or tensor.numel() <= _SMALL
    return tensor.dtype == torch.float32 and tensor.numel() == 1


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage: Any = value.untyped_storage()
    if not hasattr(storage, "on_host"):  # fresh pages are zero, and cost nothing until they are written
        size = storage.nbytes() + 8
        memory = bytearray(size) if size < _SMALL else mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        storage.on_host = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(storage.on_host, value.storage_offset(), value.shape, value.stride())


_NO_RESERVE = 0x4000


class _SmallValues(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._computes: dict[Any, bool] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in self._computes:
            name = op.overloadpacket.__name__
            copies = name in ("to", "contiguous")  # their schemas call them views
            self._computes[op] = op.namespace == "aten" and (copies or not op.is_view) and not any(map(name.__contains__, _NO_VALUES))
        if not self._computes[op] or (args and isinstance(args[0], torch.Tensor) and not _is_kept(args[0], any_size=True)):
            return op(*args, **kwargs)
        return self._compute(op, args, kwargs)

    def _compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, leaves = op.overloadpacket.__name__, tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        named = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        device = (named or [tensor.device for tensor in tensors if tensor.is_cuda] or [None])[0]
        sized = tensors[1:] if name in _LOOK_UPS else tensors
        on_gpu = device is not None and (device.type == "cuda" or any(tensor.is_cuda for tensor in tensors))
        if not on_gpu or not all(map(_is_kept, sized)):
            return op(*args, **kwargs)
        if not tensors or name.startswith(("new_", "repeat")) or name == "index":  # the result may be of any size
            made = op(*args, **kwargs)
            if not (isinstance(made, torch.Tensor) and _is_kept(made)):
                return made
        copies = {id(tensor): _on_host(tensor) for tensor in tensors}
        try:
            host_args, host_kwargs = tree_map(lambda leaf: copies.get(id(leaf), leaf) if isinstance(leaf, torch.Tensor) else _on_host(leaf), (args, kwargs))
            result = op(*host_args, **host_kwargs)
        except (RuntimeError, IndexError):  # such as an index that a custom kernel should have written
            return op(*args, **kwargs)
        # An argument comes back as itself only if that does not stand for a move between devices.
        own = {id(copies[id(t)]): t for t in tensors if not named or t.device.type == named[0].type}

        def back(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or id(value) in own:
                return own.get(id(value), value)
            assert device is not None
            if device.type != "cuda":
                return value.clone()
            moved = torch.empty_like(value, device=device)
            if _is_kept(moved):
                _on_host(moved).copy_(value)
            return moved

        return tree_map(back, result)


def _by_way_of_the_host(make: Any) -> Any:
    """These copy to the device where no dispatch mode sees it."""

    def made(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None or isinstance(data, torch.Tensor):
            return make(data, *args, device=device, **kwargs)
        return make(data, *args, device="cpu", **kwargs).to(device)

    return made


def compute_small_tensors() -> None:
    torch.utils._device._device_constructors()  # it is cached, and must hold the originals
    torch.tensor, torch.as_tensor = map(_by_way_of_the_host, (torch.tensor, torch.as_tensor))
    _SmallValues().__enter__()
