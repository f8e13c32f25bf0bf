"""The sparse-attention indexer: N is its number of heads, and K the size of one."""

from __future__ import annotations

from typing import Any

from ..calls import FP8, Call, Dtype, Operand, Target, align, row_major
from ..shapes import Shape
from .base import Kind

# The context's length is no part of any kernel, so a short one serves: whole tiles, in every build.
CONTEXT = 768


def _mx_scales(shape: Shape, target: Target) -> bool:
    """On Blackwell vLLM passes packed exponents with queries and keys, and a request index per row."""
    return bool(shape.style) and target.major == 10


def _logits_dtype(shape: Shape) -> str:
    return "bfloat16" if shape.style == "vllm-bf16" else "float32"


def _queries(shape: Shape, rows: tuple[int, ...], target: Target) -> Operand | tuple[Operand, Operand | None]:
    q = row_major(FP8, *rows, shape.n, shape.k)
    if not shape.style:
        return q
    return q, row_major("int32", *rows, shape.n) if _mx_scales(shape, target) else None


def _weights(shape: Shape, rows: int, target: Target) -> Operand:
    return row_major(_logits_dtype(shape) if _mx_scales(shape, target) else "float32", rows, shape.n)


def _schedule_slots(shape: Shape, target: Target) -> int:
    """Hopper pairs its SMs for four speculative tokens, and schedules each pair as one."""
    paired = target.major == 9 and shape.groups == 4
    return (shape.num_sms or target.num_sms) // (2 if paired else 1)


def _indices(shape: Shape, m: int, target: Target) -> dict[str, Any]:
    return {"indices": row_major("int32", m)} if _mx_scales(shape, target) else {}


class Logits(Kind):
    """Prefill. M counts query tokens."""

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        key_scales = row_major("int32" if _mx_scales(shape, target) else "float32", CONTEXT)
        keys = row_major(FP8, CONTEXT, shape.k), key_scales
        bounds = row_major("int32", m)
        args = (_queries(shape, (m,), target), keys, _weights(shape, m, target), bounds, bounds)
        # The result has whole tiles of rows and, unless it is given a width, one more tile of keys.
        rows = align(m, max(1, 128 // shape.n))
        if not shape.style:
            return Call("fp8_mqa_logits", args, {"clean_logits": False}, rows * (CONTEXT + 256) * 4)
        options = {"max_seqlen_k": CONTEXT, "logits_dtype": Dtype(_logits_dtype(shape))}
        return Call("fp8_fp4_mqa_logits", args, options, rows * CONTEXT * 4)


class Paged(Kind):
    """Decode. `groups` is the number of tokens that each request verifies."""

    grouped = True

    def counts_requests(self, shape: Shape) -> bool:
        return True


class PagedLogits(Paged):
    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        page = shape.page or 64
        args = (
            _queries(shape, (m, shape.groups), target),
            row_major("uint8", CONTEXT // page, page, 1, shape.k + 4),
            _weights(shape, m * shape.groups, target),
            row_major("int32", m, shape.groups),
            row_major("int32", m, CONTEXT // page),
            row_major("int32", _schedule_slots(shape, target) + 1, 2),
            CONTEXT,
        )
        result = m * shape.groups * CONTEXT * 4
        if not shape.style:
            return Call("fp8_paged_mqa_logits", args, {"clean_logits": False}, result)
        options = {"logits_dtype": Dtype(_logits_dtype(shape)), **_indices(shape, m, target)}
        return Call("fp8_fp4_paged_mqa_logits", args, options, result)


class PagedMetadata(Paged):
    """The schedule that `PagedLogits` follows. Hopper has a kernel for each bucket of batch sizes."""

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        slots = _schedule_slots(shape, target)
        args = (row_major("int32", m, shape.groups), shape.page or 64, slots)
        return Call("get_paged_mqa_logits_metadata", args, _indices(shape, m, target), (slots + 1) * 8)
