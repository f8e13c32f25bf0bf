"""Inspects the TCP connections to the store, which are all that shows of a rank before its first call."""

import ctypes
import os
import socket
import struct
from contextlib import suppress
from typing import Any

import psutil

_getsockname = ctypes.CDLL(None).getsockname


def hosted_port() -> int | None:
    """The store's port, if torch made this rank host it. Then every rank had connected before the group was made."""
    import torch.distributed as dist

    group: Any = dist.distributed_c10d
    if dist.get_rank() != 0 or not group._default_pg_init_method or os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    store = group._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "port", None)


def serving_sockets(port: int) -> list[int]:
    """The descriptors through which this process serves the store. A fork has no thread to answer on them."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # Not `socket.socket`, which under a default time-out would make the parent's socket non-blocking too.
        address, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
        if _getsockname(descriptor, address, ctypes.byref(size)) == 0:
            family, own_port = struct.unpack("=H2s", address.raw[:4])
            if family in (socket.AF_INET, socket.AF_INET6) and own_port == port.to_bytes(2, "big"):
                found.append(descriptor)
    return found


def most_connected(port: int) -> int | None:
    """An upper bound on the processes connected to the store, or None if the connections cannot be seen.

    A connection counts as a process unless it is known to share one.
    """
    try:
        connections = [each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_ESTABLISHED]
    except (OSError, psutil.Error):
        return None
    served = {_plain(each.raddr) for each in connections if each.laddr and each.laddr.port == port}
    owners = {_plain(each.laddr): each.pid for each in connections if each.raddr and each.raddr.port == port}
    if not owners or not owners.keys() <= served:
        return None
    # A proxy is one process that stands for many.
    ranks = {address: pid for address, pid in owners.items() if _same_program(pid)}
    return len({ranks.get(address, address) for address in served})


def _plain(address: Any) -> tuple[str, int]:
    return address.ip.removeprefix("::ffff:"), address.port


def _same_program(pid: int | None) -> bool:
    with suppress(OSError):
        return os.path.samefile(f"/proc/{pid}/exe", "/proc/self/exe")
    return False
