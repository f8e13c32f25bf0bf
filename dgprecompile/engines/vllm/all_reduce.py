"""Lets vLLM set up its all-reduces with no other GPU, so that it asks for their modules and takes their paths."""

import importlib
import os
import sys
from contextlib import nullcontext
from typing import Any

from dgprecompile.core.stubs import Stub, returning
from dgprecompile.engines.rank import on_one_node

_COMMUNICATORS = "vllm.distributed.device_communicators"
_MODULE = f"{_COMMUNICATORS}.flashinfer_all_reduce"
_MAPPED = "it maps the memory of other GPUs"


def _linked(own: type) -> type:
    class Linked(own):  # type: ignore[misc]
        """vLLM's own all-reduce on a node with NVLink, which declines every tensor.

        Its kernels are built into the wheel, but some models choose kernels of their own by whether it is on.
        """

        def __init__(self, group: Any, *args: Any, **kwargs: Any) -> None:
            self.fully_connected = group.size() in self._SUPPORTED_WORLD_SIZES and all(on_one_node(group))
            self.disabled, self.mnnvl_lamport_ag_multicast_ptr = not self.fully_connected, int(self.fully_connected)

        def capture(self) -> Any:
            return nullcontext()

        should_custom_ar = custom_all_gather = custom_reduce_scatter = close = returning(None)(None)

    return Linked


def _with_fallback(create: Any) -> Any:
    """Wrap the making of a workspace so that it also makes the one that vLLM takes on a host with no NVSwitch."""

    def created(backend: str, world_size: int, rank: int, tokens: int, width: int, dtype: Any, group: Any) -> Any:
        one_node = all(on_one_node(group))
        if backend == "mnnvl" and one_node and os.environ.get("VLLM_FLASHINFER_ALLREDUCE_BACKEND", "auto") == "auto":
            create("trtllm", world_size, rank, tokens, width, dtype, group)
        return create(backend, world_size, rank, tokens, width, dtype, group)

    return created


def _only_its_module(set_up: Any) -> Any:
    def disabled(own: Any, *args: Any, **kwargs: Any) -> None:
        own.disabled, own.workspace = True, None
        if sys.modules[type(own).__module__]._pcie_ipc_available:
            importlib.import_module("flashinfer.jit.comm").gen_pcie_ipc_comm_module().build_and_load()

    return disabled


def stubs(recent: bool) -> list[Stub]:
    over_pcie = f"{_COMMUNICATORS}.flashinfer_pcie_ipc_all_reduce:FlashInferPcieIpcAllReduce"
    return [
        Stub(f"{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce", _linked, _MAPPED),
        Stub("torch.distributed._symmetric_memory:_SymmetricMemory.has_multicast_support", returning(True), _MAPPED),
        Stub(f"{_MODULE}:_create_workspace", _with_fallback, "its choice depends on the host's links"),
        *[Stub(f"{over_pcie}.__init__", _only_its_module, _MAPPED)] * recent,
    ]


def ask_as_compiled(config: Any) -> None:
    """Make the workspace that torch.compile's pass would, to fuse the all-reduce with the norm after it."""
    passes, group = config.compilation_config.pass_config, sys.modules["vllm.distributed"].get_tp_group()
    if group.world_size > 1 and passes.fuse_allreduce_rms and passes.flashinfer_max_size(group.world_size):
        model, tokens = config.model_config, config.scheduler_config.max_num_batched_tokens
        if (module := importlib.import_module(_MODULE)).fi_ar_available:
            sizes = group.world_size, group.rank_in_group, tokens, model.get_hidden_size()
            module.get_fi_ar_workspace(*sizes, model.dtype, group.cpu_group)
