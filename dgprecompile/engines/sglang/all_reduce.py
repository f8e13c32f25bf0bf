"""Lets SGLang set up its all-reduces with no other GPU, so that it asks for their modules and takes their paths."""

import importlib
import sys
from functools import partial
from typing import Any

from dgprecompile.core.stubs import Stub, returning
from dgprecompile.engines.rank import on_one_node
from dgprecompile.jits.protocol import Builds

_COMMUNICATORS = "sglang.srt.distributed.device_communicators"
_V2 = f"{_COMMUNICATORS}.custom_all_reduce_v2:CustomAllReduceV2"
_SYMMETRIC = "torch.distributed._symmetric_memory"


class _SymmetricMemory:
    """torch's class, in terms of its two functions, which a rehearsal replaces already."""

    @staticmethod
    def empty_strided_p2p(size: Any, stride: Any, dtype: Any, device: Any, group_name: str | None = None) -> Any:
        tensor = sys.modules["torch"].empty_strided(size, stride, dtype=dtype, device=device)
        tensor.group_name = group_name
        return tensor

    @staticmethod
    def rendezvous(tensor: Any, group_name: str | None = None) -> Any:
        return sys.modules[_SYMMETRIC].rendezvous(tensor, group_name or tensor.group_name)

    @staticmethod
    def has_multicast_support(*args: Any) -> bool:
        return True

    @staticmethod
    def get_backend(device: Any) -> str:
        return "CUDA"


def _has_nvlink(group: Any, device: Any, supported_world_size: list[int], cls_name: str) -> bool | None:
    """Only the second of SGLang's own all-reduces is compiled. The first is built into its wheel, and stays off."""
    importlib.import_module(_SYMMETRIC)  # which applies the stub of its class
    fits = group.size() > 1 and group.size() in supported_world_size and all(on_one_node(group))
    return (cls_name == "CustomAllReduceV2" and fits) or None


def _noting_failure(builds: Builds, set_up: Any) -> Any:
    """Wrap the set-up so that a failure, which SGLang only logs, leaves its modules to the server."""

    def noted(*args: Any, **kwargs: Any) -> None:
        try:
            set_up(*args, **kwargs)
        except Exception as error:
            builds.leave("sglang", f"its own all-reduce, whose set-up failed ({type(error).__name__}: {error})")
            raise

    return noted


def stubs(builds: Builds, thorough: bool) -> list[Stub]:
    fusion, mapped = "sglang.srt.layers.flashinfer_comm_fusion", "it maps the memory of other GPUs"
    if not thorough:  # no call of DeepGEMM's depends on the all-reduce, and SGLang falls back to a plain one
        return [Stub(f"{fusion}:ensure_workspace_initialized", returning(False), mapped)]
    asks = "it asks the other ranks"
    return [
        Stub(f"{fusion}:_preflight_check_workspace_memory", returning(True), mapped),
        Stub("sglang.srt.distributed.parallel_state:in_the_same_node_as", lambda _: on_one_node, asks),
        Stub(
            f"{_COMMUNICATORS}.custom_all_reduce_utils:can_use_custom_all_reduce_with_nvlink",
            lambda _: _has_nvlink,
            asks,
        ),
        Stub(f"{_SYMMETRIC}:_SymmetricMemory", lambda _: _SymmetricMemory, mapped),
        Stub(f"{_V2}.__init__", partial(_noting_failure, builds), "a failure would leave its modules out"),
        Stub(f"{_V2}._register_graph_inputs", lambda _: lambda own: own._graph_inputs.clear(), mapped),
    ]
