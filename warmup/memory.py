"""A large range of GPU addresses that reads as zeros, and costs little memory.

Loading a kernel needs a call, not its result. So one small block, mapped again and again over an
address range, stands for gigabytes of expert weights. Every address in the range is mapped.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .calls import align

if TYPE_CHECKING:
    import torch

_PAGE = 2 << 20
_BLOCK = 64 << 20

_PINNED, _DEVICE, _READ_WRITE = 1, 1, 3
_U64 = ctypes.c_uint64


class MirrorUnavailableError(RuntimeError):
    """The driver cannot map one block many times."""


class _Properties(ctypes.Structure):
    """The driver's CUmemAllocationProp."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("device", ctypes.c_int),
        ("unused", _U64 * 2),
    )


def backing_bytes(span: int, mirrored: bool = True) -> int:
    """The memory behind a range of `span` bytes."""
    return _BLOCK if mirrored and span > _BLOCK else align(max(span, 1), _PAGE)


@contextmanager
def zeros(span: int, mirrored: bool) -> Iterator[torch.Tensor]:
    """At least `span` zero bytes on the current device, released once the GPU is done with them.

    A mirrored range is outside torch's allocator. Asking for one raises MirrorUnavailableError, before
    anything is allocated, where the driver has no virtual memory management.
    """
    import torch

    with ExitStack() as undo:
        if mirrored and span > _BLOCK:
            size = align(span, _BLOCK)
            interface = {"shape": (size,), "typestr": "|u1", "version": 2}
            interface["data"] = (_mirror(size, torch.cuda.current_device(), undo), False)
            buffer = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
            buffer[:_BLOCK].zero_()
        else:
            buffer = torch.zeros(backing_bytes(span, mirrored), dtype=torch.uint8, device="cuda")
            undo.callback(buffer.untyped_storage().resize_, 0)  # even if a traceback still holds a view
        undo.callback(torch.cuda.current_stream().synchronize)
        yield buffer


def _mirror(size: int, device: int, undo: ExitStack) -> int:
    import torch

    torch.cuda.current_stream().synchronize()  # gives this thread a context
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *args: Any) -> None:
        status = getattr(driver, name)(*args) if hasattr(driver, name) else "missing"
        if status != 0:
            raise MirrorUnavailableError(f"{name} failed ({status})")

    block, start = _U64(), _U64()
    properties = _Properties(type=_PINNED, location_type=_DEVICE, device=device)
    call("cuMemCreate", ctypes.byref(block), _U64(_BLOCK), ctypes.byref(properties), _U64(0))
    undo.callback(driver.cuMemRelease, block)
    call("cuMemAddressReserve", ctypes.byref(start), _U64(size), _U64(0), _U64(0), _U64(0))
    undo.callback(driver.cuMemAddressFree, start, _U64(size))
    for address in range(start.value, start.value + size, _BLOCK):
        call("cuMemMap", _U64(address), _U64(_BLOCK), _U64(0), block, _U64(0))
        undo.callback(driver.cuMemUnmap, _U64(address), _U64(_BLOCK))
    call("cuMemSetAccess", start, _U64(size), (ctypes.c_int * 3)(_DEVICE, device, _READ_WRITE), _U64(1))
    return start.value
