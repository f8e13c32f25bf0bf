"""Stands in for DeepEP, which needs other GPUs. It gives tensors of the sizes that the busiest rank could get."""

import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dgprecompile.core.stubs import Nothing
from dgprecompile.host.library import package_folder


class Config:
    def __init__(self, num_sms: int = 20, *args: Any, **options: Any) -> None:
        self.num_sms = num_sms

    get_nvl_buffer_size_hint = get_rdma_buffer_size_hint = Nothing()


class EventOverlap:
    event, current_stream_wait = None, Nothing()


class Buffer:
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
        experts, step = len(num_tokens_per_expert) // self.group_size, options.get("expert_alignment", 1)
        rows = -(-topk_idx.numel() // (experts * step)) * step
        return x, topk_idx, topk_weights, [rows] * experts, (len(topk_idx),), EventOverlap()

    def combine(self, x: Any, handle: tuple[int], **options: Any) -> tuple[Any, ...]:
        return x.new_empty(handle[0], x.shape[-1]), None, EventOverlap()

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


def install(words: Sequence[str]) -> None:
    """Install the fake `deep_ep`, only where the server will have DeepEP, since engines choose by what they find.

    Prefill context parallelism may turn it on.
    """
    if package_folder("deep_ep") or any(re.search("deepep|prefill-(cp|context)", word) for word in words):
        module = sys.modules["deep_ep"] = ModuleType("deep_ep")
        vars(module).update(
            __spec__=ModuleSpec("deep_ep", None), Buffer=Buffer, Config=Config, EventOverlap=EventOverlap
        )
