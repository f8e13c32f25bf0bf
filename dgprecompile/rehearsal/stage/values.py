"""Gives small integer tensors and scalars real values, for an engine that reads lengths and indices back.

Everything on the dry device reads as zero. Here torch's own operations on such tensors run on the CPU instead, on
a copy of each storage. What a custom kernel would have written is still zero.
"""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.utils._device
from torch.utils._python_dispatch import TorchDispatchMode

_HOST = torch.device("cpu")
_MAKERS = torch.tensor, torch.as_tensor
_SMALL = 1 << 18
_INTEGERS = (torch.bool, torch.int16, torch.int32, torch.int64)
_MAP_NORESERVE = 0x4000
_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)

# These touch only some elements of their first argument, which may then be a table of any size.
_LOOK_UPS = ("index", "index_put_", "_index_put_impl_", "index_select", "gather")
_WITHOUT_VALUES = ("empty", "record_stream", "pin", "uniform_", "normal_", "rand", "exponential_")
# Their schemas call these views, though they may copy.
_MAY_COPY = ("to", "contiguous")
_MAY_GATHER = ("reshape", "reshape_as", "flatten", "ravel")

# Engines assert such things of their weights, and they hold for zeros.
_TRUE_OF_ZEROS = ("eq", "equal", "isclose", "allclose", "isfinite", "all")


def _is_kept(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= (_SMALL if tensor.dtype in _INTEGERS else 1 if tensor.dtype == torch.float32 else -1)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cuda:
        return tensor
    storage: Any = tensor.untyped_storage()
    earlier, size = getattr(storage, "on_host", None), storage.nbytes() + 8
    if earlier is None or earlier.nbytes() < size:  # it is new, or has grown
        # Fresh pages are zero, and cost nothing until they are written.
        memory = bytearray(size) if size < _SMALL else mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        storage.on_host = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        if earlier is not None:
            storage.on_host[: earlier.nbytes()].copy_(earlier)
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(storage.on_host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _as_it_is(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _positions(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    """An index, with a mask turned into positions. On the device it would select nothing."""
    if index is None or index.dtype != torch.bool or not (index.is_cuda and index.dim() and _is_kept(index)):
        return [index]
    return [axis.to(index.device) for axis in _on_host(index).nonzero(as_tuple=True)]


def _on_device(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.overloadpacket.__name__ in ("index", "index_put_", "_index_put_impl_"):
        args = (args[0], [axis for index in args[1] for axis in _positions(index)], *args[2:])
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
    if not tensors or name.startswith("new_") or name in ("index", "repeat"):  # the result may be of any size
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


def _computed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    activations = isinstance(first, torch.Tensor) and first.dtype not in _INTEGERS and not _is_kept(first)
    return (_on_device if activations else _by_way_of_the_host)(op, args, kwargs)


def _reshaped(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    source, result = args[0], op(*args, **kwargs)
    if source.is_cuda and _is_kept(source) and result.untyped_storage() is not source.untyped_storage():
        _on_host(result).copy_(_on_host(source).reshape(result.shape))
    return result


def _written_out(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator that is given tensors for its results. Only the device can resize those, so it goes first."""
    outs = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out]
    if any(isinstance(out, torch.Tensor) and out.is_cuda and not out.numel() for out in outs):
        op(*args, **kwargs)
    return _computed(op, args, kwargs)


def _looked_into(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an engine's own operator with the mode still on. torch would turn it off for all that happens inside."""
    if not any(isinstance(value, torch.Tensor) and value.is_cuda for value in (*args, *kwargs.values())):
        return op(*args, **kwargs)
    torch._C._push_on_torch_dispatch_stack(_MODE)
    try:
        return op.redispatch(_KERNEL, *args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@cache
def _way_of(op: Any) -> Callable[[Any, Any, dict[str, Any]], Any]:
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        return _as_it_is if "c10d" in op.namespace or op.namespace in ("prim", "profiler") else _looked_into
    if name in _MAY_GATHER:
        return _reshaped
    # A view needs no values of its own, and neither does a change of shape in place, such as `unsqueeze_`.
    is_view = (op.is_view and name not in _MAY_COPY) or torch.Tag.inplace_view in op.tags
    if is_view or name in ("set_", "swapaxes_", "swapdims_") or any(part in name for part in _WITHOUT_VALUES):
        return _as_it_is
    return _written_out if any(argument.is_out for argument in op._schema.arguments) else _computed


class _SmallValues(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo runs only with this mode lifted, and hiding from it costs more than most operators do

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _way_of(op)(op, args, kwargs or {})


_MODE = _SmallValues()  # type: ignore[no-untyped-call]


def _made_on_the_host(make: Any) -> Any:
    """Wrap `torch.tensor` to build on the CPU and then copy, since no dispatch mode sees its own copy."""

    def made(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if isinstance(data, torch.Tensor):
            return make(data, *args, device=device, **kwargs)
        return make(data, *args, device="cpu", **kwargs).to(torch.empty(0, device=device).device)

    return made


def compute_small_tensors() -> None:
    torch.utils._device._device_constructors()  # it is cached, and must hold the originals
    torch.tensor, torch.as_tensor = map(_made_on_the_host, _MAKERS)
    _MODE.__enter__()  # type: ignore[no-untyped-call]


@contextmanager
def lifted() -> Iterator[None]:
    """Leave every operator to the dry device."""
    makers, (torch.tensor, torch.as_tensor) = (torch.tensor, torch.as_tensor), _MAKERS
    _MODE.__exit__(None, None, None)  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        torch.tensor, torch.as_tensor = makers
        _MODE.__enter__()  # type: ignore[no-untyped-call]
