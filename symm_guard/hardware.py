"""Describes a group's GPUs and the links between them, for the key of a tuning table."""

from __future__ import annotations

import ctypes
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from symm_guard import nccl
from symm_guard.peers import Peers
from symm_guard.ranks import machine_id

if TYPE_CHECKING:
    import torch

# NVML's levels of a PCIe path, by the names that `nvidia-smi topo -m` gives them.
_PCIE_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_MOST_NVLINKS = 36
_P2P_BY_NVLINK = 2


def survey(peers: Peers, device: torch.device) -> dict[str, Any]:
    """The part of a key that the machines decide. It is the same on every rank, and names no host."""
    import torch

    node = f"{machine_id()}/{os.environ.get('GROUP_RANK', '')}"
    nvml, uuid, model, versions = _Nvml(), None, "none", {"torch": str(torch.__version__)}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        uuid, model = f"GPU-{gpu.uuid}", f"{gpu.name} ({gpu.multi_processor_count} SMs)"
        library = ctypes.CDLL(nccl.loaded_library())
        versions = {"driver": nvml.driver(), "nccl": ".".join(map(str, nccl.version_of(library)))}
    places = peers.gather([node, uuid])
    links = [
        _network() if other != node else nvml.link(uuid, theirs) if uuid else "memory"
        for rank, (other, theirs) in enumerate(places)
        if rank != peers.rank
    ]
    models, everyones_links, everyones_versions = zip(*peers.gather([model, links, versions]), strict=True)
    uuids = [theirs for _, theirs in places if theirs]
    return {
        "gpu": _joined(models),
        "ranks": peers.size,
        "nodes": len({other for other, _ in places}),
        "links": dict(Counter(link for each in everyones_links for link in each)),  # from each rank to each other
        "shared_gpu": sorted(uuid for uuid, ranks in Counter(uuids).items() if ranks > 1),
        "versions": {name: _joined(each.get(name, "") for each in everyones_versions) for name in versions},
    }


def _joined(values: Any) -> str:
    return ", ".join(sorted(set(values)))


def _network() -> str:
    rates: Counter[str] = Counter()
    for file in Path("/sys/class/infiniband").glob("*/ports/*/rate"):
        with suppress(OSError):
            if "ACTIVE" in file.with_name("state").read_text():
                rates[file.read_text().strip()] += 1
    return _joined(f"{count} x {rate}" for rate, count in rates.items()) or "sockets"


class _Nvml:
    """Asks the driver's management library. What it does not tell is "unknown"."""

    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None

    def _ask(self, function: str, *arguments: object) -> bool:
        with suppress(OSError, AttributeError):
            if self._library is None:
                self._library = ctypes.CDLL("libnvidia-ml.so.1")
                self._library.nvmlInit_v2()
            return not getattr(self._library, f"nvml{function}")(*arguments)
        return False

    def _number(self, function: str, *arguments: object) -> int | None:
        answer = ctypes.c_int()
        return answer.value if self._ask(function, *arguments, ctypes.byref(answer)) else None

    def driver(self) -> str:
        text = ctypes.create_string_buffer(80)
        return text.value.decode() if self._ask("SystemGetDriverVersion", text, len(text)) else "unknown"

    def link(self, uuid: str, other: str) -> str:
        if uuid == other:
            return "same GPU"
        ours, theirs = ctypes.c_void_p(), ctypes.c_void_p()
        for name, handle in ((uuid, ours), (other, theirs)):
            if not self._ask("DeviceGetHandleByUUID", name.encode(), ctypes.byref(handle)):
                return "unknown"
        if self._number("DeviceGetP2PStatus", ours, theirs, _P2P_BY_NVLINK) == 0:
            return f"NV{sum(self._number('DeviceGetNvLinkState', ours, link) == 1 for link in range(_MOST_NVLINKS))}"
        level = self._number("DeviceGetTopologyCommonAncestor", ours, theirs)
        return "unknown" if level is None else _PCIE_PATHS.get(level, "unknown")
