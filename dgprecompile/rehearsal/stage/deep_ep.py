"""Stands in for DeepEP, and for NIXL's and Mooncake's versions of its low-latency mode, which all need other GPUs.

It gives tensors of the sizes that the busiest rank could get.
"""

import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from dgprecompile.core.imports import AfterImport
from dgprecompile.core.stubs import Nothing
from dgprecompile.host.library import package_folder


class Config:
    def __init__(self, num_sms: int = 20, *args: Any, **options: Any) -> None:
        self.num_sms = num_sms

    get_nvl_buffer_size_hint = get_rdma_buffer_size_hint = Nothing()


class EventOverlap:
    event, current_stream_wait = None, Nothing()


def _rows_each(pairs: int, experts: int, alignment: int) -> int:
    """The rows of each expert, when token-expert pairs are spread evenly."""
    return -(-pairs // (experts * alignment)) * alignment


class _LowLatency:
    group_size: int

    def low_latency_dispatch(
        self, x: Any, topk_idx: Any, capacity: int, num_experts: int, use_fp8: bool = True, **options: Any
    ) -> tuple[Any, ...]:
        import torch

        experts, rows, hidden = num_experts // self.group_size, capacity * self.group_size, x.shape[-1]
        received = x.new_empty(experts, rows, hidden, dtype=torch.float8_e4m3fn if use_fp8 else x.dtype)
        if use_fp8:
            block, dtype = (512, torch.int32) if options.get("use_ue8m0") else (128, torch.float32)
            received = received, x.new_empty(experts, -(-hidden // block), rows, dtype=dtype).mT
        elif options.get("use_nvfp4"):  # the experts are the last axis, and the scales come in tiles
            scales = x.new_empty(experts, -(-rows // 128), hidden // 64, 32, 4, 4, dtype=torch.float8_e4m3fn)
            packed = x.new_empty(experts, rows, hidden // 2, dtype=torch.uint8)
            received = packed.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)
        return received, x.new_zeros(experts, dtype=torch.int32), (), EventOverlap(), Nothing()

    def low_latency_combine(
        self, x: Any, topk_idx: Any, *args: Any, out: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        return x.new_empty(len(topk_idx), x.shape[-1]) if out is None else out, EventOverlap(), Nothing()


class Buffer(_LowLatency):
    num_sms = 20
    capture = EventOverlap
    get_dispatch_config = get_combine_config = staticmethod(lambda ranks: Config())
    get_low_latency_rdma_size_hint = clean_low_latency_buffer = destroy = Nothing()

    def __init__(self, group: Any, *args: Any, low_latency_mode: bool = False, **options: Any) -> None:
        self.group, self.group_size, self.rank = group, group.size(), group.rank()
        self.low_latency_mode = low_latency_mode

    @classmethod
    def set_num_sms(cls, count: int) -> None:
        cls.num_sms = count

    def get_dispatch_layout(self, topk_idx: Any, num_experts: int, **options: Any) -> tuple[Any, ...]:
        return None, None, topk_idx.new_empty(num_experts), None, EventOverlap()

    def dispatch(
        self, x: Any, *, topk_idx: Any, topk_weights: Any, num_tokens_per_expert: Any, **options: Any
    ) -> tuple[Any, ...]:
        """Fake a dispatch with the peers' tokens spread evenly: as many token-expert pairs come in as go out."""
        experts = len(num_tokens_per_expert) // self.group_size
        rows = _rows_each(topk_idx.numel(), experts, options.get("expert_alignment", 1))
        return x, topk_idx, topk_weights, [rows] * experts, (len(topk_idx),), EventOverlap()

    def combine(self, x: Any, handle: tuple[int], **options: Any) -> tuple[Any, ...]:
        return x.new_empty(handle[0], x.shape[-1]), None, EventOverlap()


class ElasticBuffer:
    """DeepEP v2."""

    num_bytes, destroy = 0, Nothing()

    def __init__(self, group: Any, *args: Any, num_max_tokens_per_rank: int, **options: Any) -> None:
        self._ranks, self.num_max_tokens_per_rank = group.size(), num_max_tokens_per_rank

    def get_theoretical_num_sms(self, *args: Any, **options: Any) -> int:
        return Buffer.num_sms

    def dispatch(
        self, x: Any, *, topk_idx: Any, topk_weights: Any, num_experts: int, **options: Any
    ) -> tuple[Any, ...]:
        """Fake a dispatch. Unless it may wait for the peers' counts, it makes room for all that they could send."""
        import torch

        (sent, top_k), experts = topk_idx.shape, num_experts // self._ranks
        alignment, expands = options.get("expert_alignment") or 1, options.get("do_expand")
        each = _rows_each(sent * top_k, experts, alignment)
        tokens, pairs = sent, each * experts
        if options.get("do_cpu_sync") is False:
            tokens = (options.get("num_max_tokens_per_rank") or self.num_max_tokens_per_rank) * self._ranks
            pairs = _rows_each(tokens * min(top_k, experts) + (alignment - 1) * experts, 1, alignment)
        rows = pairs if expands else tokens
        data, scales = x if isinstance(x, tuple) else (x, None)
        received = data.new_empty(rows, data.shape[1])
        if scales is not None:
            strides = (1, -(-rows // 4) * 4) if options.get("use_tma_aligned_col_major_sf") else (scales.shape[1], 1)
            received = received, scales.new_empty_strided((rows, scales.shape[1]), strides)
        counts = {"dtype": torch.int32, "device": data.device}
        handle = SimpleNamespace(
            sent=sent,
            expert_alignment=alignment,
            num_recv_tokens_per_expert_list=[each] * experts if options.get("do_cpu_sync") is not False else [],
            psum_num_recv_tokens_per_expert=torch.arange(1, experts + 1, **counts) * each,
            psum_num_recv_tokens_per_scaleup_rank=torch.full((self._ranks,), sent, **counts),
        )
        if expands:  # a row for each pair, sorted by expert
            return received, None, topk_weights.new_empty(rows), handle, EventOverlap()
        return received, topk_idx.new_empty(rows, top_k), topk_weights.new_empty(rows, top_k), handle, EventOverlap()

    def combine(self, x: Any, handle: Any, **options: Any) -> tuple[Any, ...]:
        return x.new_empty(handle.sent, x.shape[-1]), None, EventOverlap()


class NixlBuffer(_LowLatency):
    """NIXL's buffer, which learns of its peers after it is made."""

    get_rdma_size_hint = connect_ranks = set_tcp_store_group = clean_buffer = Nothing()
    query_mask_buffer = update_mask_buffer = Nothing()
    dispatch, combine = _LowLatency.low_latency_dispatch, _LowLatency.low_latency_combine

    def __init__(self, group: Any = None, *args: Any, **options: Any) -> None:
        self.group_size = 1 if group is None else group.size()

    def update_memory_buffers(self, num_ranks: int, **options: Any) -> None:
        self.group_size = num_ranks


class MooncakeBuffer(NixlBuffer):
    """Mooncake's buffer. SGLang makes it for a group, and vLLM as it does NIXL's."""

    get_ep_buffer_size_hint = Nothing()

    @classmethod
    def create_elastic(cls, **options: Any) -> "MooncakeBuffer":
        return cls()

    def dispatch(  # type: ignore[override]
        self,
        x: Any,
        topk_idx: Any,
        active_ranks: Any = None,
        num_max_dispatch_tokens_per_rank: int = 0,
        num_experts: int = 0,
        *args: Any,
        **options: Any,
    ) -> tuple[Any, ...]:
        return self.low_latency_dispatch(x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, **options)


def _add_module(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None), __path__=[])


def _keep_stores_in_memory(distributed: Any) -> None:
    class Store(distributed.HashStore):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__()

    distributed.TCPStore = Store


def install(words: Sequence[str]) -> None:
    """Install the fake of each library, only where the server will have it, since engines choose by what they find.

    Prefill context parallelism may turn DeepEP on.
    """
    command = " ".join(words)
    if package_folder("deep_ep") or re.search("deepep|prefill-(cp|context)", command):
        buffers = {"Buffer": Buffer, "ElasticBuffer": ElasticBuffer, "EPHandle": SimpleNamespace}
        _add_module("deep_ep", **buffers, Config=Config, EventOverlap=EventOverlap)
        os.environ["EP_DISABLE_GIN"] = "1"  # or vLLM would ask NCCL about the network cards
    if re.search(r"[ =]nixl(_ep)?\b", command):
        _add_module("nixl_ep", Buffer=NixlBuffer)
        AfterImport(["torch.distributed"], _keep_stores_in_memory)  # the ranks would meet at a port
    if re.search(r"[ =]mooncake(_ep)?\b", command):
        for name in ("mooncake", "mooncake.ep", "mooncake.mooncake_ep_buffer"):
            _add_module(name, Buffer=MooncakeBuffer)
