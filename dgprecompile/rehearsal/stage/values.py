"""Gives small integer tensors and scalars real values, for an engine that reads lengths and indices back.

Everything on the dry device reads as zero. Here torch's own operations on such tensors run on the CPU instead, on
a copy of each storage. What a custom kernel would have written is still zero.
"""

import mmap
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.utils._device
from torch.utils._python_dispatch import TorchDispatchMode

_HOST = torch.device("cpu")
_SMALL = 1 << 18
_INTEGERS = (torch.bool, torch.int16, torch.int32, torch.int64)
_MAP_NORESERVE = 0x4000

# These touch only some elements of their first argument, which may then be a table of any size.
_LOOK_UPS = ("index", "index_put_", "_index_put_impl_", "index_select", "gather")
_WITHOUT_VALUES = ("empty", "record_stream", "resize_", "set_", "pin", "uniform_", "normal_", "rand", "exponential_")

# Engines assert such things of their weights, and they hold for zeros.
_TRUE_OF_ZEROS = ("eq", "equal", "isclose", "allclose", "isfinite", "all")


def _is_kept(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (_SMALL if tensor.dtype in _INTEGERS else 1 if tensor.dtype == torch.float32 else -1)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cuda:
        return tensor
    storage: Any = tensor.untyped_storage()
    if not hasattr(storage, "on_host"):  # fresh pages are zero, and cost nothing until they are written
        size = storage.nbytes() + 8
        memory = bytearray(size) if size < _SMALL else mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        storage.on_host = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(storage.on_host, tensor.storage_offset(), tensor.shape, tensor.stride())


@cache
def _computes(op: Any) -> bool:
    name = op.overloadpacket.__name__
    copies = name in ("to", "contiguous")  # their schemas call them views
    return op.namespace == "aten" and (copies or not op.is_view) and not any(part in name for part in _WITHOUT_VALUES)


def _on_device(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = op(*args, **kwargs)
    if op.overloadpacket.__name__ in _TRUE_OF_ZEROS and args[0].is_cuda and op != torch.ops.aten.eq.Scalar:
        if isinstance(result, bool):
            return True
        if _is_kept(result):
            _on_host(result).fill_(True)
    return result


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` throughout an operator's arguments. They nest only lists, so this beats torch's own walk."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_mapped(change, item) for item in value])
    return change(value)


def _by_way_of_the_host(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, leaves = op.overloadpacket.__name__, list[Any]()
    _mapped(leaves.append, (args, list(kwargs.values())))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    named = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
    devices = [*named, *(tensor.device for tensor in tensors if tensor.is_cuda)]
    if not any(device.type == "cuda" for device in devices) or not all(map(_is_kept, tensors[name in _LOOK_UPS :])):
        return _on_device(op, args, kwargs)
    if not tensors or name.startswith(("new_", "repeat")) or name == "index":  # the result may be of any size
        made = op(*args, **kwargs)
        if not (isinstance(made, torch.Tensor) and _is_kept(made)):
            return made

    copies = {id(tensor): _on_host(tensor) for tensor in tensors}

    def on_host(leaf: Any) -> Any:
        return _HOST if isinstance(leaf, torch.device) else copies.get(id(leaf), leaf)

    try:
        result = op(*_mapped(on_host, args), **{key: _mapped(on_host, value) for key, value in kwargs.items()})
    except (RuntimeError, IndexError):  # such as an index that a custom kernel should have written
        return op(*args, **kwargs)
    # An argument comes back as itself, unless that stands for a move between devices.
    own = {id(copies[id(tensor)]): tensor for tensor in tensors if not named or tensor.device.type == named[0].type}

    def back(value: Any) -> Any:
        if id(value) in own or not isinstance(value, torch.Tensor):
            return own.get(id(value), value)
        moved = torch.empty_like(value, device=devices[0])
        if _is_kept(moved) or not moved.is_cuda:
            _on_host(moved).copy_(value)
        return moved

    return _mapped(back, result)


class _SmallValues(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _computes(op):
            return op(*args, **(kwargs or {}))
        first = args[0] if args else None
        activations = isinstance(first, torch.Tensor) and first.dtype not in _INTEGERS and not _is_kept(first)
        return (_on_device if activations else _by_way_of_the_host)(op, args, kwargs or {})


def _made_on_the_host(make: Any) -> Any:
    """Wrap `torch.tensor` to build on the CPU and then copy, since no dispatch mode sees its own copy."""

    def made(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if isinstance(data, torch.Tensor):
            return make(data, *args, device=device, **kwargs)
        return make(data, *args, device="cpu", **kwargs).to(torch.empty(0, device=device).device)

    return made


def compute_small_tensors() -> None:
    torch.utils._device._device_constructors()  # it is cached, and must hold the originals
    torch.tensor, torch.as_tensor = map(_made_on_the_host, (torch.tensor, torch.as_tensor))
    _SmallValues().__enter__()  # type: ignore[no-untyped-call]
