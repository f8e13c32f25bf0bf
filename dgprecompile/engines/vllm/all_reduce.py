"""Has vLLM ask for the modules of FlashInfer's all-reduces. Its own all-reduce is built into its wheel."""

import importlib
import os
import sys
from typing import Any

from dgprecompile.core.stubs import Stub

_MODULE = "vllm.distributed.device_communicators.flashinfer_all_reduce"


def _with_fallback(create: Any) -> Any:
    """Wrap the making of a workspace so that it also makes the one that vLLM takes on a host with no NVSwitch."""

    def created(backend: str, world_size: int, rank: int, tokens: int, width: int, dtype: Any, group: Any) -> Any:
        one_node = all(sys.modules["vllm.distributed.parallel_state"].in_the_same_node_as(group))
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
    over_pcie = "vllm.distributed.device_communicators.flashinfer_pcie_ipc_all_reduce:FlashInferPcieIpcAllReduce"
    return [
        Stub(f"{_MODULE}:_create_workspace", _with_fallback, "its choice depends on the host's links"),
        *[Stub(f"{over_pcie}.__init__", _only_its_module, "it maps the memory of other GPUs")] * recent,
    ]


def ask_as_compiled(config: Any) -> None:
    """Make the workspace that torch.compile's pass would, to fuse the all-reduce with the norm after it."""
    passes, group = config.compilation_config.pass_config, sys.modules["vllm.distributed"].get_tp_group()
    if group.world_size > 1 and passes.fuse_allreduce_rms and passes.flashinfer_max_size(group.world_size):
        model, tokens = config.model_config, config.scheduler_config.max_num_batched_tokens
        if (module := importlib.import_module(_MODULE)).fi_ar_available:
            sizes = group.world_size, group.rank_in_group, tokens, model.get_hidden_size()
            module.get_fi_ar_workspace(*sizes, model.dtype, group.cpu_group)
